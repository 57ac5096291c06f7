//! Asking the gate, and following a request.

use countersign_engine::Share;
use countersign_gate::{Clearance, Hints, Outcome, RequestStatus, Submission};
use countersign_protocol::{Code, Did, Label, Period, PolicyDecision, Problem, SintRequest, State, Verdict, json};
use hyper::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{long_poll, trace};
use crate::http::{Api, Body, Call, Json, Operation, Output, Query, Response, respond};

pub(super) fn add(api: &mut Api) {
    api.route("POST /v1/intercept", "intercept", "Decide a request (agent)", intercept).quick();
    api.route("POST /v1/calls", "call", "Decide a request, with what its bridge knows of the tool (agent)", hinted)
        .quick();
    api.route("POST /v1/intercept/batch", "interceptBatch", "Decide several requests, in order (agent)", batch);
    api.route(
        "POST /v1/requests/{requestId}/recheck",
        "recheck",
        "Whether a running action may go on; motion that may not is rolled back (its agent)",
        recheck,
    )
    .quick();
    api.route("POST /v1/observe", "observe", "Record what the gate would say; nothing is granted (agent)", observe);
    api.route("POST /v1/check", "check", "What the gate would say; nothing is recorded or granted", check);
    api.route("GET /v1/requests/{requestId}", "request", "A request's state and present decision", status);
    api.route(
        "POST /v1/requests/{requestId}/outcome",
        "outcome",
        "Report how an allowed action ended (its agent)",
        outcome,
    )
    .quick();
    api.route(
        "POST /v1/requests/{requestId}/cancel",
        "cancel",
        "Withdraw a waiting or running request (its agent)",
        cancel,
    )
    .quick();
}

async fn intercept(call: Call, body: Body<SintRequest>) -> Result<Json<PolicyDecision>, Problem> {
    decide(&call, prepare(&call, body).await?).await
}

/// A request from a bridge.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Hinted {
    request: SintRequest,
    /// They can only tighten, unless the token has `extensions.trustedBridge`.
    #[serde(default)]
    hints: Hints,
}

async fn hinted(call: Call, Json(Hinted { request, hints }): Json<Hinted>) -> Result<Json<PolicyDecision>, Problem> {
    let hints = hints.admit(call.caller.require_agent()?, &call.engine().policy())?;
    decide(&call, call.engine().prepare_fairly(&call.caller, request, Some(hints.into())).await?).await
}

async fn decide(call: &Call, submission: Submission) -> Result<Json<PolicyDecision>, Problem> {
    if let Some(span) = call.span() {
        span.text("countersign.tool", &submission.assessment().request().requested_action.tool_name);
    }
    let decision = call.engine().decide(&call.caller, vec![submission]).await?.pop();
    decision.unwrap_or_else(|| Err(no_answer())).inspect(|decision| trace(call, decision)).map(Json)
}

/// What the gate would have said. It permits nothing: its budget is zero, and nobody is asked.
#[derive(Serialize, JsonSchema)]
struct Observation {
    /// Always true.
    observed: bool,
    #[serde(flatten)]
    decision: PolicyDecision,
}

async fn observe(call: Call, body: Body<SintRequest>) -> Result<Json<Observation>, Problem> {
    let decision = call.engine().observe(&call.caller, prepare(&call, body).await?).await?;
    Ok(Json(Observation { observed: true, decision }))
}

async fn prepare(call: &Call, Body(bytes, ..): Body<SintRequest>) -> Result<Submission, Problem> {
    call.caller.require_agent()?;
    call.engine().prepare_fairly(&call.caller, SintRequest::parse(&bytes, call.app.limits.nesting)?, None).await
}

/// The answer to one request of a batch.
#[derive(Serialize, JsonSchema)]
struct BatchItem {
    /// The status that it would have had alone.
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    decision: Option<PolicyDecision>,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<Problem>,
}

struct MultiStatus(Vec<BatchItem>);

async fn batch(call: Call, Body(bytes, ..): Body<Vec<SintRequest>>) -> Result<MultiStatus, Problem> {
    let (app, caller) = (call.app.clone(), call.caller.clone());
    caller.require_agent()?;
    let prepared = Share::heavy(&call.caller).compute(move || {
        let prepare = |item: &RawValue| {
            app.engine.prepare(&caller, SintRequest::parse(item.get().as_bytes(), app.limits.nesting)?, None)
        };
        Ok(items(&bytes, app.limits.batch)?.into_iter().map(prepare).collect::<Vec<Result<Submission, Problem>>>())
    });
    let mut submissions = Vec::new();
    let faults: Vec<_> =
        prepared.await?.into_iter().map(|prepared| prepared.map(|submission| submissions.push(submission))).collect();
    let mut decisions = call.engine().decide(&call.caller, submissions).await?.into_iter();
    let answers = faults.into_iter().map(|fault| {
        match fault.and_then(|()| decisions.next().unwrap_or_else(|| Err(no_answer()))) {
            Ok(decision) => BatchItem { status: 200, decision: Some(decision), problem: None },
            Err(problem) => BatchItem { status: problem.status, decision: None, problem: Some(problem) },
        }
    });
    let answers: Vec<_> = answers.collect();
    if let Some(span) = call.span() {
        let decisions = answers.iter().filter_map(|item| item.decision.as_ref());
        span.count("countersign.batch.size", answers.len());
        span.count("countersign.batch.allowed", decisions.filter(|one| one.decision == Verdict::Allow).count());
    }
    Ok(MultiStatus(answers))
}

fn items(bytes: &[u8], limit: usize) -> Result<Vec<&RawValue>, Problem> {
    let items: Vec<&RawValue> = serde_json::from_slice(json::without_bom(bytes))
        .map_err(|error| Problem::new(Code::Malformed, format!("expected a JSON array of requests: {error}")))?;
    if items.len() > limit {
        return Err(Problem::new(
            Code::TooLarge,
            format!("{} requests are over the limit of {limit} in a batch; split it", items.len()),
        ));
    }
    Ok(items)
}

fn no_answer() -> Problem {
    Problem::new(Code::Unavailable, "the gate gave no answer")
}

impl Output for MultiStatus {
    fn into_response(self) -> Response {
        respond(StatusCode::MULTI_STATUS, "application/json", json::to_bytes(&self.0))
    }

    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<Vec<BatchItem>>();
        operation.reply("207", "An answer for each request, in order.", "application/json", schema);
    }
}

async fn check(call: Call, Json(request): Json<SintRequest>) -> Result<Json<PolicyDecision>, Problem> {
    call.app.mcp.checkpoint.check(&call.caller, request).await.map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Poll {
    /// Seconds to hold the reply while the state is `while`; at most 300.
    wait: Option<f64>,
    /// ESCALATING by default. With ACTING or OBSERVING, the reply comes when the action must halt.
    #[serde(rename = "while")]
    while_in: Option<State>,
    /// For an operator, if several agents have used the id.
    #[serde(rename = "agentDID")]
    agent_did: Option<Did>,
}

async fn status(call: Call, Query(poll): Query<Poll>) -> Result<Json<RequestStatus>, Problem> {
    let (id, from): (Label, _) = (call.parameter()?, poll.while_in.unwrap_or(State::Escalating));
    long_poll(&call.app, poll.wait, |wait| call.engine().status(&call.caller, &id, poll.agent_did.as_ref(), from, wait))
        .await
        .inspect(|status| trace(&call, &status.decision))
        .map(Json)
}

#[derive(Serialize, JsonSchema)]
struct NewState {
    state: State,
}

async fn outcome(call: Call, Json(outcome): Json<Outcome>) -> Result<Json<NewState>, Problem> {
    Ok(Json(NewState { state: call.engine().finish(&call.caller, call.parameter()?, outcome).await? }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Remaining {
    /// How long its velocity will still hold. By default, for the rest of its `duration_ms`.
    remaining_ms: Option<u64>,
}

async fn recheck(call: Call, Json(Remaining { remaining_ms }): Json<Remaining>) -> Result<Json<Clearance>, Problem> {
    call.engine().recheck(&call.caller, call.parameter()?, remaining_ms.map(Period::millis)).await.map(Json)
}

async fn cancel(call: Call, (): ()) -> Result<Json<NewState>, Problem> {
    Ok(Json(NewState { state: call.engine().cancel(&call.caller, call.parameter()?).await? }))
}
