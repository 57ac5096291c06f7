import assert from "node:assert/strict";
import { test } from "node:test";
import { ASKS, Gateway, PASSPHRASE, audit, dialog, eventually, go, press, see } from "./support.js";

const isStopped = async (gateway) => (await gateway.call("/v1/estop")).stopped;

test("one click stops everything, from every page and from under a dialog", async (t) => {
  const gateway = await Gateway.start(t, ASKS);
  const [agent, page] = [await gateway.agent("coder"), await gateway.open()];
  await see(page, "Running");
  for (const path of ["approvals", "activity", "story/1", "tokens", "grants", "account", "operators"]) {
    await go(page, path);
    if (path === "operators") await press(page, "Add an operator");
    await press(page, "Stop all");
    await see(page, "EVERYTHING IS STOPPED");
    assert.match(await page.title(), /^STOPPED/);
    assert.equal((await agent.ask("files.read")).rationale.matchedRule, "estop");
    await gateway.call("/v1/estop/clear", {});
    await see(page, "No e-stop holds");
  }
  await page.keyboard.press("Alt+Shift+S");
  await eventually(() => isStopped(gateway));
});

test("a stop needs no passphrase, but clearing it does", async (t) => {
  const gateway = await Gateway.start(t);
  gateway.run("operator", "enrol", "--passphrase-stdin");
  const page = await gateway.open();
  await see(page, "Running");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await press(page, "Clear…");
  await audit(page, "stopped");
  await press(page, "Clear the stop");
  await page.getByLabel("Passphrase for admin").fill(PASSPHRASE);
  assert.ok(await isStopped(gateway));
  await press(dialog(page), "Confirm");
  await see(page, "No e-stop holds");
  assert.ok(!(await isStopped(gateway)));
});

test("a stop that comes while the dialog is open is not cleared, and every stop is shown", async (t) => {
  const gateway = await Gateway.start(t);
  await gateway.call("/v1/estop", { reason: "smoke" });
  const page = await gateway.open();
  await press(page, "Clear…");
  await gateway.call("/v1/estop", { reason: "a child in the cell" });
  await press(page, "Clear the stop");
  await see(page, "Another stop still holds");
  await see(page, "a child in the cell");

  await gateway.call("/v1/estop", { reason: "flood" });
  await see(page, "2 stops hold");
  await press(page, "Clear…");
  assert.match(await dialog(page).innerText(), /a child in the cell[^]*flood/);
});

test("a halt that is not confirmed is shown, and nothing says that everything has stopped", async (t) => {
  const gateway = await Gateway.start(t);
  const [agent, page] = [await gateway.agent("arm"), await gateway.open()];
  const report = (confirmed) => gateway.call("/v1/halts", { what: "<b>the gripper</b>", confirmed }, agent.credential);
  await report(false);
  await press(page, "Stop all");
  await see(page, "EVERYTHING IS TOLD TO STOP");
  await see(page, "NOT CONFIRMED");
  await press(page, "Clear…");
  await see(page, "<b>the gripper</b>");
  await report(true);
  await see(page, "EVERYTHING IS STOPPED");
});

test("a lost connection shows, a stop pressed meanwhile is not lost, and a restart needs no new sign-in", async (t) => {
  const gateway = await Gateway.start(t, ASKS);
  const agent = await gateway.agent("coder");
  await agent.ask("before");
  const page = await gateway.open();
  await see(page, "asks to use before");
  await gateway.stop();
  await see(page, "Connection lost");
  await audit(page, "lost");
  await gateway.serve();
  await agent.ask("after");
  await see(page, "after · coder");
  await see(page, "2 waiting");

  await gateway.stop();
  await press(page, "Stop all");
  await see(page, "The stop has NOT reached the gateway");
  await gateway.serve();
  await see(page, "EVERYTHING IS STOPPED");
  await see(page, "Withdrawn");
  assert.ok(await isStopped(gateway));
});

test("a gateway that hangs without closing the connection shows as lost too", async (t) => {
  const gateway = await Gateway.start(t);
  const page = await gateway.open();
  await see(page, "Running");
  gateway.process.kill("SIGSTOP");
  await see(page, "Connection lost");
  gateway.process.kill("SIGCONT");
  await see(page, "No e-stop holds");
});
