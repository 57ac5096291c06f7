// The e-stop, and the strip that says how the gate stands. The strip's height never changes, so nothing under it moves.

import { explain, hasCode, post, send } from "./api.js";
import { fill, h } from "./dom.js";
import { live, pause, watch } from "./live.js";
import { ask } from "./parts/dialog.js";
import { agentName, clock, count } from "./parts/format.js";
import { button, field, note, toast } from "./parts/widgets.js";
import { guarded } from "./proof.js";
import { holds, me, operatorName } from "./session.js";

const PATIENCE_MS = 2000;
const RETRY_MS = 300;

/** How many stops have been pressed and not heard. */
let unheard = 0;
let shown = "";

const words = h("p", { role: "alert" });
const actions = h("div");
export const statusStrip = h("div", { class: "status" }, words, actions);

export function stopButton() {
  addEventListener("keydown", (event) => {
    if (event.altKey && event.shiftKey && event.code === "KeyS" && !event.repeat) {
      event.preventDefault();
      stop();
    }
  });
  watch(draw);
  const attributes = {
    class: "estop",
    "aria-keyshortcuts": "Alt+Shift+S",
    title: "Stop every agent now (Alt+Shift+S)",
  };
  return h("button", { ...attributes, click: () => stop() }, "Stop all");
}

/**
 * Stops everything or one agent, asking nothing. It keeps trying until the gateway hears.
 * @param {string} [agentDID]
 */
export async function stop(agentDID) {
  const body = { reason: `pressed in the console by ${me.name}`, agentDID };
  for (let failures = 0; ; failures += 1) {
    try {
      await send("POST", "/v1/estop", { body, signal: AbortSignal.timeout(PATIENCE_MS) });
    } catch (error) {
      if (hasCode(error, "unreachable", "unavailable", "too_many")) {
        unheard += Number(failures === 0);
        draw();
        await pause(RETRY_MS);
        continue;
      }
      toast(`Nothing was stopped. ${explain(error)}`, "bad");
    }
    unheard -= Number(failures > 0);
    return draw();
  }
}

/** Whether a stop is still trying to reach the gateway. */
export const isStopping = () => unheard > 0;

function draw() {
  const [state, headline, detail] = standing();
  const { stops = [], unconfirmed = [] } = (live.connection === "connected" && live.overview) || {};
  const [canClear, hasMore] = [stops.length > 0 && holds("approver"), stops.length > 1 || unconfirmed.length > 0];
  const next = JSON.stringify([state, headline, detail, canClear, hasMore]);
  if (next === shown) return;
  shown = next;
  document.body.dataset.state = state;
  fill(words, h("strong", {}, headline), " ", h("span", {}, detail));
  fill(actions, canClear ? button("Clear…", clear) : hasMore && button("Details…", showDetails));
}

/** @returns {[string, string, string]} */
function standing() {
  const { connection, overview } = live;
  if (unheard) return ["stopped", "The stop has NOT reached the gateway.", "Still trying. Use the machine's own stop."];
  if (connection === "lost")
    return ["lost", "Connection lost. Reconnecting…", "This page is stale, and cannot stop anything."];
  if (!overview) return ["connecting", "Connecting…", ""];
  const { stops, unconfirmed } = overview;
  const doubt = unconfirmed.length
    ? `NOT CONFIRMED: ${count(unconfirmed.length, "halt")}. It may still be moving.`
    : "";
  const fault = [doubt, trouble(overview)].filter(Boolean).join(" ");
  const total = stops.find(({ agentDID }) => !agentDID);
  if (total) {
    const others = stops.length > 1 ? `${count(stops.length, "stop")} hold, one ` : "";
    const headline = doubt ? "EVERYTHING IS TOLD TO STOP" : "EVERYTHING IS STOPPED";
    return ["stopped", headline, fault || `${others}since ${clock(total.at)}: ${total.reason}`];
  }
  if (stops.length) {
    const agents = [...new Set(stops.map(({ agentDID }) => agentDID ?? ""))];
    const who = agents.length > 1 ? count(agents.length, "agent") : agentName(agents[0]);
    return ["partly-stopped", `${doubt ? "TOLD TO STOP" : "STOPPED"}: ${who}`, fault || "Other agents are running."];
  }
  if (trouble(overview)) return ["troubled", "Every request is being deferred.", fault];
  return doubt ? ["troubled", "Running", doubt] : ["running", "Running", "No e-stop holds."];
}

/** @param {Overview} overview */
function trouble({ outage, brokenAt, clockBehind }) {
  if (outage) return `The ledger cannot be written: ${outage}`;
  if (brokenAt !== null) return `The ledger is broken at event ${brokenAt}. See Activity.`;
  return clockBehind ? "The clock is behind the ledger. See Activity." : "";
}

/** @param {Stop} stop */
function stopLabel({ agentDID, by, at, reason }) {
  return h(
    "span",
    {},
    h("strong", {}, agentDID ? agentName(agentDID) : "Everything"),
    " ",
    h("small", {}, `Stopped by ${agentName(operatorName(by))} at ${clock(at)}: `, reason),
  );
}

function unconfirmedHalts() {
  return (live.overview?.unconfirmed ?? []).map(({ agentDID, what, since }) =>
    h("p", {}, h("strong", {}, "Not confirmed: "), `${agentName(agentDID)}, told to halt at ${clock(since)}: `, what),
  );
}

function unlistedStops() {
  const unlisted = live.overview?.unlisted ?? 0;
  return unlisted > 0 && note(`Agents have made ${count(unlisted, "more stop")}, shown as these are cleared.`);
}

function showDetails() {
  const stops = (live.overview?.stops ?? []).map((stop) => h("p", {}, stopLabel(stop)));
  return ask({
    title: "Stops and halts",
    body: [unconfirmedHalts(), stops, unlistedStops()],
    submit: "Close",
    async action() {},
  });
}

/** It names the stops that it shows, so one that comes while it is open stays. */
function clear() {
  const stops = live.overview?.stops ?? [];
  const choice = (/** @type {Stop} */ stop, /** @type {number} */ index) =>
    h(
      "label",
      { class: "choice" },
      h("input", { type: "checkbox", name: `stop-${index}`, checked: stops.length === 1 }),
      stopLabel(stop),
    );
  return ask({
    title: "Let agents run again?",
    body: [
      note("Check that it is safe first. Requests and leases that the stop ended do not come back."),
      unconfirmedHalts(),
      stops.map(choice),
      unlistedStops(),
      field("Why is it safe?", { name: "reason" }, "Optional. It goes into the ledger."),
    ],
    submit: "Clear the stop",
    async action(values) {
      const stopIds = stops.filter((_, index) => values[`stop-${index}`]).map(({ stopId }) => stopId);
      if (!stopIds.length) throw new Error("Choose a stop to clear.");
      await guarded(async (bearer) => {
        const { stopped } = await post("/v1/estop/clear", { stopIds, reason: values.reason || null }, bearer);
        if (stopped) toast("Another stop still holds.");
      });
    },
  });
}
