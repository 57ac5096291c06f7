//! The e-stop, sensors and scores.

use countersign_engine::{Cleared, StopStatus, Stopped};
use countersign_gate::{ClearRequest, HaltReport, ScoreReport, SensorReport, StopRequest};
use countersign_protocol::{Did, Problem, json};
use futures_util::StreamExt;
use futures_util::future::ready;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Accepted, accepted, long_poll};
use crate::http::{Api, Call, EventStream, Json, Query};

pub(super) fn add(api: &mut Api) {
    api.route("POST /v1/estop", "estop", "Stop everything, or one agent and its descendants", stop).quick();
    api.route("GET /v1/estop", "stops", "The stops that hold; for an agent, those that cover it", stops);
    api.route(
        "POST /v1/estop/clear",
        "clearEstop",
        "Clear the stops that are named, or all on one agent or on everything (approver)",
        clear,
    );
    api.route("GET /v1/halts", "halts", "What must halt: at once on any change, and ten times a second (agent)", halts)
        .quick();
    api.route("POST /v1/halts", "reportHalt", "Tell operators whether a halt is confirmed (agent)", report_halt)
        .quick();
    api.route("POST /v1/context", "context", "Report an agent's surroundings (sensor)", report).quick();
    api.route("POST /v1/context/release", "releaseSensors", "Unbind an agent's sensors (admin)", release);
    api.route("GET /v1/csml", "scores", "CSML scores, by root agent and by model (approver or auditor)", scores);
    api.route("POST /v1/csml/reset", "resetScore", "Reset an agent's score, on the record (admin)", reset);
}

async fn stop(call: Call, Json(request): Json<StopRequest>) -> Result<Json<Stopped>, Problem> {
    match call.app.relay.stop(&call.head, &request).await {
        Some(by_the_writer) => by_the_writer.map(Json),
        None => call.engine().stop(&call.caller, request).await.map(Json),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Wait {
    /// Seconds to hold the reply while there is no stop; at most 300.
    wait: Option<f64>,
    /// For an operator: the stops on this agent alone, with no wait.
    #[serde(rename = "agentDID")]
    agent_did: Option<Did>,
}

async fn stops(call: Call, Query(Wait { wait, agent_did }): Query<Wait>) -> Result<Json<StopStatus>, Problem> {
    // Only the writer hears from bridges which of their halts are not confirmed.
    if wait.is_none()
        && call.caller.authority().is_none()
        && let Some(status) = call.app.relay.stops(&call.head).await
    {
        return Ok(Json(status));
    }
    match agent_did {
        Some(agent) => call.engine().stops_of(&call.caller, agent).await.map(Json),
        None => long_poll(&call.app, wait, |wait| call.engine().stops(&call.caller, wait)).await.map(Json),
    }
}

async fn halts(call: Call, (): ()) -> Result<EventStream, Problem> {
    let messages = call.engine().halts(&call.caller)?.filter_map(|halts| ready(halts.ok()));
    let frames = messages.map(|halts| [b"data: ", &*json::to_bytes(&halts), b"\n\n"].concat().into());
    Ok(EventStream(frames.take_until(async move { call.app.closing().await }).boxed()))
}

async fn report_halt(call: Call, Json(report): Json<HaltReport>) -> Result<Json<Accepted>, Problem> {
    call.engine().report_halt(&call.caller, &report).map(accepted)
}

async fn clear(call: Call, Json(request): Json<ClearRequest>) -> Result<Json<Cleared>, Problem> {
    call.engine().clear_stops(&call.caller, request).await.map(Json)
}

async fn report(call: Call, Json(report): Json<SensorReport>) -> Result<Json<Accepted>, Problem> {
    call.engine().report(&call.caller, report).await.map(accepted)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OfAgent {
    #[serde(rename = "agentDID")]
    agent_did: Did,
}

#[derive(Serialize, JsonSchema)]
struct Released {
    sensors: Vec<Did>,
}

async fn release(call: Call, Json(OfAgent { agent_did }): Json<OfAgent>) -> Result<Json<Released>, Problem> {
    Ok(Json(Released {
        sensors: call
            .engine()
            .write(&call.caller, move |gate, caller| gate.release_sensors(caller, &agent_did))
            .await?,
    }))
}

async fn scores(call: Call, (): ()) -> Result<Json<ScoreReport>, Problem> {
    call.engine().read(&call.caller, |gate, caller| gate.scores(caller)).await.map(Json)
}

async fn reset(call: Call, Json(OfAgent { agent_did }): Json<OfAgent>) -> Result<Json<Accepted>, Problem> {
    call.engine().write(&call.caller, move |gate, caller| gate.reset_scores(caller, &agent_did)).await.map(accepted)
}
