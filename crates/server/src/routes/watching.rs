//! Views for a person who watches. Each costs the gate the same however busy it is.

use std::time::Duration;

use bytes::Bytes;
use countersign_engine::{Briefing, DecisionTally, Overview, Share};
use countersign_gate::QueueEntry;
use countersign_ledger::Filter;
use countersign_protocol::{Problem, Timestamp, json};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::http::{Api, Call, EventStream, Json, Operation, Output, Query, Response};

/// An overview is sent at least this often, so that silence means a lost connection.
const PULSE: Duration = Duration::from_secs(1);

/// And at most this often.
const REST: Duration = Duration::from_millis(200);

const DEFAULT_QUEUE: usize = 100;
const MAX_QUEUE: usize = 5000;
const JSON_LINES: &str = "application/jsonl";

pub(super) fn add(api: &mut Api) {
    api.route("GET /v1/overview", "overview", "Stops, waiting requests and the ledger's state (operator)", overview);
    api.route(
        "GET /v1/overview/events",
        "overviewEvents",
        "The overview, as it changes and at least once a second (operator)",
        follow,
    );
    api.route(
        "GET /v1/approvals/queue",
        "approvalQueue",
        "A line for each request that waits, the soonest to expire first (approver)",
        queue,
    );
    api.route(
        "GET /v1/approvals/{approvalId}/briefing",
        "approvalBriefing",
        "One request that waits, with its lineage, its motion and who may vote (approver)",
        briefing,
    );
    api.route("GET /v1/ledger/tally", "tally", "The latest 5,000 decisions by time, verdict and tier (auditor)", tally);
    api.route("GET /v1/ledger/export", "exportLedger", "Every event so far, as JSON Lines (auditor)", export);
}

async fn overview(call: Call, (): ()) -> Result<Json<Overview>, Problem> {
    call.engine().overview(&call.caller).await.map(Json)
}

async fn follow(call: Call, (): ()) -> Result<EventStream, Problem> {
    let first = call.engine().overview(&call.caller).await?;
    let later = stream::unfold((call, first.events), async |(call, size)| {
        let overview = tokio::select! {
            overview = next(&call, size) => overview?,
            () = call.app.closing() => return None,
        };
        let size = overview.events;
        Some((overview, (call, size)))
    });
    let frame = |overview| [b"data: ".as_slice(), &json::to_bytes(&overview), b"\n\n"].concat().into();
    Ok(EventStream(stream::iter([first]).chain(later).map(frame).boxed()))
}

async fn next(call: &Call, size: u64) -> Option<Overview> {
    sleep(REST).await;
    let _ = timeout(PULSE - REST, call.engine().ledger_grows_past(size)).await;
    // A browser that has signed out stops hearing.
    let caller = call.app.authenticate(&call.head.headers).ok()?;
    call.engine().overview(&caller).await.ok()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Length {
    /// 100 by default, and at most 5,000.
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct Queue {
    /// How many wait in all.
    total: usize,
    approvals: Vec<QueueEntry>,
}

async fn queue(call: Call, Query(Length { limit }): Query<Length>) -> Result<Json<Queue>, Problem> {
    let limit = limit.unwrap_or(DEFAULT_QUEUE).min(MAX_QUEUE);
    let (total, approvals) = call.engine().read(&call.caller, move |gate, caller| gate.queue(caller, limit)).await?;
    Ok(Json(Queue { total, approvals }))
}

async fn briefing(call: Call, (): ()) -> Result<Json<Briefing>, Problem> {
    call.engine().briefing(&call.caller, call.parameter()?).await.map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Selection {
    #[serde(rename = "agentDID")]
    agent_did: Option<String>,
    token_ref: Option<String>,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

async fn tally(call: Call, Query(selection): Query<Selection>) -> Result<Json<DecisionTally>, Problem> {
    let Selection { agent_did, token_ref, since, until } = selection;
    call.engine()
        .tally(&call.caller, Filter { agent_did, token_ref, since, until, ..Filter::default() })
        .await
        .map(Json)
}

struct JsonLines(BoxStream<'static, Bytes>);

async fn export(call: Call, (): ()) -> Result<JsonLines, Problem> {
    call.engine().admit_auditor(&call.caller).await?;
    let to = call.engine().ledger_size().checked_sub(1);
    let pages = stream::unfold((call, Some(0)), move |(call, from)| async move {
        let filter = Filter { from: Some(from?), to, limit: Some(Filter::MAX_LIMIT), ..Filter::default() };
        let (lines, next) = match lines(&call, filter).await {
            Ok(page) => page,
            // The status has been sent. A line that is no event keeps a cut export from verifying.
            Err(problem) => (json::to_bytes(&problem), None),
        };
        Some((lines.into(), (call, next)))
    });
    Ok(JsonLines(pages.boxed()))
}

async fn lines(call: &Call, filter: Filter) -> Result<(Vec<u8>, Option<u64>), Problem> {
    let caller = call.app.authenticate(&call.head.headers)?;
    let page = call.engine().query(&caller, filter).await?;
    Share::own()
        .compute(move || {
            let mut lines = Vec::new();
            for event in &page.events {
                lines.extend(json::to_bytes(event));
                lines.push(b'\n');
            }
            Ok((lines, page.next))
        })
        .await
}

impl Output for JsonLines {
    fn into_response(self) -> Response {
        let mut response = EventStream(self.0).into_response();
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(JSON_LINES));
        response
    }

    fn describe(operation: &mut Operation) {
        operation.reply("200", "An event on each line.", JSON_LINES, serde_json::json!({}));
    }
}
