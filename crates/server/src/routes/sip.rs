//! SIP: intents, the registry of capabilities, and the questions that people answer.

use countersign_broker::{
    Decline, Descriptor, Discovered, Discovery, HumanAnswer, Import, Imported, Intent, QuestionView, Reply,
};
use countersign_protocol::sip::{Binding, Capability, IntentEnvelope, OperationClass};
use countersign_protocol::{Code, Did, Label, Problem, Role, json};
use countersign_traces::Span;
use hyper::StatusCode;
use hyper::header::RETRY_AFTER;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Accepted, accepted, long_poll};
use crate::http::{Api, Body, Call, Created, Json, Open, Operation, Output, Query, Response, respond};

pub(super) fn add(api: &mut Api) {
    api.route("POST /sip/intents", "submitIntent", "Plan an intent and run it (agent)", submit);
    api.route("GET /sip/intents/{intentId}", "intent", "An intent that has run or waits, with its answer", fetch);
    api.route("POST /sip/intents/{intentId}/cancel", "cancelIntent", "Withdraw an intent (its agent)", cancel);
    api.route("GET /sip/capabilities", "capabilities", "Every capability, in order of registration", list);
    api.route(
        "POST /sip/capabilities",
        "registerCapability",
        "Register a capability, or an array of them (admin)",
        register,
    );
    api.route(
        "POST /sip/capabilities/import",
        "importCapabilities",
        "Register an OpenAPI document or MCP server (admin)",
        import,
    );
    api.route("POST /sip/capabilities/discover", "discoverCapabilities", "Search the capabilities", discover);
    api.route("GET /sip/capabilities/{capabilityId}", "capability", "One capability", show);
    api.route("DELETE /sip/capabilities/{capabilityId}", "removeCapability", "Remove a capability (admin)", remove);
    api.route("GET /capabilities", "capabilitySummaries", "Every capability, in brief", summaries);
    api.route("GET /healthz", "sipHealthz", "SIP's health check", health);
    api.route("GET /health", "sipHealth", "SIP's health check", health);
    api.route(
        "GET /sip/questions",
        "questions",
        "The questions that wait for a person, oldest first (approver)",
        questions,
    );
    api.route("GET /sip/questions/{questionId}", "question", "One question that waits (approver)", question);
    api.route("POST /sip/questions/{questionId}/answer", "answerQuestion", "Answer a question (approver)", answer);
    api.route("POST /sip/questions/{questionId}/decline", "declineQuestion", "Decline to answer (approver)", decline);
}

/// A reply, or an envelope whose shape is wrong.
enum Replied {
    Intent(Box<Reply>),
    Unreadable(&'static str, Vec<Problem>),
}

/// A problem that has the reference broker's `error` too.
#[derive(Serialize, JsonSchema)]
struct Unreadable {
    /// `malformed_request` or `invalid_envelope`.
    error: &'static str,
    #[serde(flatten)]
    problem: Problem,
    faults: Vec<Problem>,
}

impl Output for Replied {
    fn into_response(self) -> Response {
        match self {
            Self::Intent(reply) => {
                let status = StatusCode::from_u16(reply.status).unwrap_or(StatusCode::OK);
                let mut response = respond(status, "application/json", json::to_bytes(&reply));
                response
                    .headers_mut()
                    .extend((status == StatusCode::TOO_MANY_REQUESTS).then(|| (RETRY_AFTER, 1.into())));
                response
            }
            Self::Unreadable(error, faults) => {
                let detail = faults.iter().map(|fault| &*fault.detail).collect::<Vec<_>>().join("; ");
                let field = faults.first().and_then(|fault| fault.field.clone());
                let body =
                    Unreadable { error, problem: Problem { field, ..Problem::new(Code::Invalid, detail) }, faults };
                respond(StatusCode::UNPROCESSABLE_ENTITY, "application/problem+json", json::to_bytes(&body))
            }
        }
    }

    fn describe(operation: &mut Operation) {
        let (reply, problem) = (operation.schema::<Reply>(), operation.schema::<Problem>());
        for (status, meaning) in [
            ("200", "Answered, planned, cancelled, or in need of clarification."),
            ("202", "It waits for a person, or is still running."),
            ("400", "It breaks a rule of SIP, or its parameters make no call."),
            ("403", "Denied or halted."),
            ("429", "Deferred."),
            ("502", "The responder failed."),
            ("504", "The responder ran out of time."),
        ] {
            operation.reply(status, meaning, "application/json", reply.clone());
            let content = operation
                .members
                .get_mut("responses")
                .and_then(|all| all.get_mut(status)?.get_mut("content")?.as_object_mut());
            if let Some(content) = content.filter(|_| status.starts_with('4')) {
                content.insert("application/problem+json".into(), serde_json::json!({ "schema": problem }));
            }
        }
    }
}

impl From<Reply> for Replied {
    fn from(reply: Reply) -> Self {
        Self::Intent(reply.into())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Mode {
    /// With false, the intent ends at its plan, which authorises nothing.
    execute: Option<bool>,
}

/// An envelope, with the query that says what to do with it.
struct Submitted(Body<IntentEnvelope>, Mode);

impl crate::http::Input for Submitted {
    const HAS_BODY: bool = true;

    fn read(open: &Open, body: bytes::Bytes) -> Result<Self, Problem> {
        let mode = open.query()?;
        Ok(Self(Body::read(open, body)?, mode))
    }

    fn describe(operation: &mut Operation) {
        Body::<IntentEnvelope>::describe(operation);
        operation.query::<Mode>();
    }
}

async fn submit(call: Call, Submitted(Body(bytes, ..), mode): Submitted) -> Result<Replied, Problem> {
    call.caller.require_agent()?;
    let (app, span) = (&call.app, call.span());
    let mut intent = match json::value(&bytes, app.limits.nesting).map(Intent::read) {
        Ok(Ok(intent)) => intent,
        Ok(Err(faults)) => return Ok(Replied::Unreadable("invalid_envelope", faults)),
        Err(fault) => return Ok(Replied::Unreadable("malformed_request", vec![fault])),
    };
    if let Some((trace_id, span_id)) = span.map(Span::ids) {
        intent.join_trace(trace_id, span_id);
    }
    let reply = app.broker.submit(&call.caller, intent, mode.execute.unwrap_or(true)).await?;
    if let Some((span, decision)) = span.zip(reply.decision()) {
        span.decided(decision);
    }
    Ok(reply.into())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Poll {
    /// Seconds to hold the reply until the intent has an answer or has failed; at most 300.
    wait: Option<f64>,
    /// For an operator, if several agents have used the id.
    #[serde(rename = "agentDID")]
    agent_did: Option<Did>,
}

async fn fetch(call: Call, Query(poll): Query<Poll>) -> Result<Replied, Problem> {
    let id: String = call.parameter()?;
    let look = |wait| call.app.broker.fetch(&call.caller, id.clone(), poll.agent_did.clone(), wait);
    long_poll(&call.app, poll.wait, look).await.map(Replied::from)
}

async fn cancel(call: Call, (): ()) -> Result<Replied, Problem> {
    call.app.broker.cancel(&call.caller, call.parameter()?).await.map(Replied::from)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Detail {
    /// For an auditor: with the endpoints, less their credentials, and the operation class as it was registered.
    #[serde(default)]
    whole: bool,
}

async fn list(call: Call, Query(detail): Query<Detail>) -> Result<Json<Vec<Descriptor>>, Problem> {
    call.app.broker.capabilities(&call.caller, detail.whole).await.map(Json)
}

async fn show(call: Call, Query(detail): Query<Detail>) -> Result<Json<Descriptor>, Problem> {
    call.app.broker.capability(&call.caller, &call.parameter()?, detail.whole).await.map(Json)
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct CapabilitySummary {
    capability_id: Label,
    name: String,
    operation_class: OperationClass,
    supported_bindings: Vec<Binding>,
}

async fn summaries(call: Call, (): ()) -> Result<Json<Vec<CapabilitySummary>>, Problem> {
    let all = json::to_bytes(&call.app.broker.capabilities(&call.caller, false).await?);
    serde_json::from_slice(&all).map(Json).map_err(|error| Problem::new(Code::Unavailable, error.to_string()))
}

/// One, or an array of them.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

async fn register(
    call: Call,
    Body(bytes, ..): Body<OneOrMany<Capability>>,
) -> Result<Created<OneOrMany<Descriptor>>, Problem> {
    call.caller.require(&[Role::Admin])?;
    let nesting = call.app.limits.nesting;
    let read = |written: Value| Ok((written.is_array(), countersign_broker::descriptors(written)?));
    let (is_array, all) = json::value(&bytes, nesting).and_then(read)?;
    let mut registered = call.app.broker.register(&call.caller, all).await?;
    Ok(Created(registered.pop_if(|_| !is_array).map_or(OneOrMany::Many(registered), OneOrMany::One)))
}

async fn import(call: Call, Json(import): Json<Import>) -> Result<Created<Imported>, Problem> {
    call.app.broker.import(&call.caller, import).await.map(Created)
}

async fn remove(call: Call, (): ()) -> Result<Json<Accepted>, Problem> {
    call.app.broker.unregister(&call.caller, call.parameter()?).await.map(accepted)
}

async fn discover(call: Call, Json(search): Json<Discovery>) -> Result<Json<Discovered>, Problem> {
    call.app.broker.discover(&call.caller, search).await.map(Json)
}

#[derive(Serialize, JsonSchema)]
struct SipHealth {
    status: &'static str,
    version: &'static str,
    /// How many are registered.
    capabilities: usize,
}

async fn health(open: Open, (): ()) -> Result<Json<SipHealth>, Problem> {
    if open.engine().health().await?.outage.is_some() {
        return Err(Problem::new(Code::Unavailable, "the ledger cannot be written"));
    }
    Ok(Json(SipHealth {
        status: "ok",
        version: env!("CARGO_PKG_VERSION"),
        capabilities: open.app.broker.capability_count(),
    }))
}

#[derive(Serialize, JsonSchema)]
struct Questions {
    questions: Vec<QuestionView>,
}

async fn questions(call: Call, (): ()) -> Result<Json<Questions>, Problem> {
    Ok(Json(Questions { questions: call.app.broker.questions(&call.caller).await? }))
}

async fn question(call: Call, (): ()) -> Result<Json<QuestionView>, Problem> {
    call.app.broker.question(&call.caller, call.parameter()?).await.map(Json)
}

async fn answer(call: Call, Json(answer): Json<HumanAnswer>) -> Result<Json<Accepted>, Problem> {
    call.app.broker.answer(&call.caller, call.parameter()?, answer).await.map(accepted)
}

async fn decline(call: Call, Json(decline): Json<Decline>) -> Result<Json<Accepted>, Problem> {
    call.app.broker.decline(&call.caller, call.parameter()?, decline).await.map(accepted)
}
