//! MCP: the configured servers, what wrappers ask, and the reviews of changed tools.

use countersign_gate::{Choice, Review};
use countersign_mcp::{Answer, Listing, Question, Screened};
use countersign_protocol::json::Object;
use countersign_protocol::{Code, PolicyDecision, Problem};
use hyper::StatusCode;
use hyper::header::{ALLOW, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::http::{Api, Body, Call, EventStream, Json, Operation, Output, Response, respond};

pub(super) fn add(api: &mut Api) {
    api.route("POST /mcp", "mcp", "Every configured MCP server as one (agent)", post);
    api.route("GET /mcp", "mcpStream", "An MCP session's stream (agent)", get);
    api.route("DELETE /mcp", "mcpEnd", "End an MCP session (agent)", delete);
    api.route("POST /mcp/{server}", "mcpServer", "One configured MCP server (agent)", post);
    api.route("GET /mcp/{server}", "mcpServerStream", "An MCP session's stream (agent)", get);
    api.route("DELETE /mcp/{server}", "mcpServerEnd", "End an MCP session (agent)", delete);
    api.route("POST /v1/mcp/calls", "mcpCall", "Decide a request that a wrapper has received (agent)", decide);
    api.route("POST /v1/mcp/lists", "mcpList", "Screen a wrapped server's list, and pin its tools (agent)", screen);
    api.route("GET /v1/reviews", "reviews", "Changes to servers' tools that are held (approver)", reviews);
    api.route("POST /v1/reviews/{reviewId}/resolve", "resolveReview", "Accept or reject them (approver)", resolve);
}

async fn post(call: Call, Body(bytes, ..): Body<Object>) -> Result<Answer, Problem> {
    let (app, caller, server, headers) =
        (call.app.clone(), call.caller.clone(), server(&call), call.head.headers.clone());
    // A call can wait for a person, and must not hold a share of the budget for large bodies meanwhile.
    drop(call);
    app.mcp.post(&caller, server.as_deref(), &headers, bytes).await
}

async fn get(call: Call, (): ()) -> Result<Answer, Problem> {
    call.app.mcp.get(&call.caller, server(&call).as_deref(), &call.head.headers)
}

async fn delete(call: Call, (): ()) -> Result<Answer, Problem> {
    call.app.mcp.delete(&call.caller, server(&call).as_deref(), &call.head.headers)
}

fn server(call: &Call) -> Option<String> {
    call.parameter().ok().filter(|name: &String| !name.is_empty())
}

impl Output for Answer {
    fn into_response(self) -> Response {
        let (mut response, header) = match self {
            Self::Accepted => (respond(StatusCode::ACCEPTED, "text/plain", ""), None),
            Self::Events(events) => (EventStream(events).into_response(), Some(("x-accel-buffering", "no".into()))),
            Self::Json(status, body, session) => (
                respond(StatusCode::from_u16(status).unwrap_or_default(), "application/json", body),
                session.map(|id| ("mcp-session-id", id.to_string())),
            ),
        };
        if let Some((name, Ok(value))) = header.map(|(name, value)| (name, HeaderValue::try_from(value))) {
            response.headers_mut().insert(name, value);
        }
        if response.status() == StatusCode::METHOD_NOT_ALLOWED {
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
        }
        response
    }

    fn describe(operation: &mut Operation) {
        let any = json!({ "schema": {} });
        let content = json!({ "application/json": any, "text/event-stream": any, "application/problem+json": any });
        let reply = json!({ "description": "As MCP's Streamable HTTP transport specifies.", "content": content });
        let replies =
            json!({ "200": reply, "202": { "description": "Taken." }, "400": reply, "404": reply, "405": reply });
        operation.members.insert("responses".into(), replies);
    }
}

async fn decide(call: Call, Json(question): Json<Question>) -> Result<Json<PolicyDecision>, Problem> {
    call.app
        .mcp
        .checkpoint
        .decide(&call.caller, question)
        .await
        .inspect(|decision| super::trace(&call, decision))
        .map(Json)
}

/// Each item is read by itself, so that one bad definition does not hide the rest.
async fn screen(call: Call, Body(bytes, ..): Body<Listing>) -> Result<Json<Screened>, Problem> {
    call.caller.require_agent()?;
    let malformed = |error| Problem::new(Code::Malformed, format!("expected a server's list: {error}"));
    let listing = serde_json::from_slice(&bytes).map_err(malformed)?;
    call.app.mcp.checkpoint.list(&call.caller, listing).await.map(Json)
}

#[derive(Serialize, JsonSchema)]
struct Reviews {
    reviews: Vec<Review>,
}

async fn reviews(call: Call, (): ()) -> Result<Json<Reviews>, Problem> {
    Ok(Json(Reviews { reviews: call.engine().read(&call.caller, |gate, caller| gate.reviews(caller)).await? }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Resolution {
    decision: Choice,
    reason: Option<String>,
}

async fn resolve(call: Call, Json(Resolution { decision, reason }): Json<Resolution>) -> Result<Json<Review>, Problem> {
    let id = call.parameter()?;
    let resolve = move |gate: &mut countersign_gate::Gate, caller: &_| {
        gate.resolve_review(caller, id, decision, reason.as_deref())
    };
    call.engine().write(&call.caller, resolve).await.map(Json)
}
