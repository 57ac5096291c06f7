//! Following the ledger as server-sent events. An event's id is its sequence number, so a feed resumes across restarts.

use std::time::Duration;

use bytes::Bytes;
use countersign_engine::Share;
use countersign_ledger::{Filter, Order};
use countersign_protocol::{Code, Id, LedgerEvent, Problem, json};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use crate::http::{Call, EventStream};

const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// A follower that has caught up rests this long, so that a busy ledger is read in pages and not commit by commit.
const REST: Duration = Duration::from_millis(20);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Item<'a> {
    #[serde(flatten)]
    event: &'a LedgerEvent,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval_id: Option<Id>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OfApproval {
    approval_id: Id,
}

/// The events that `filter` selects: after `Last-Event-ID`, else from its `from`, else from now.
pub(super) fn follow(call: Call, filter: Filter) -> Result<EventStream, Problem> {
    let last =
        call.head.headers.get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.trim().parse::<u64>().ok()));
    let last = last
        .map(|last| last.ok_or_else(|| Problem::at(Code::Malformed, "Last-Event-ID", "expected a sequence number")))
        .transpose()?;
    let from = last.map(|last| last.saturating_add(1)).or(filter.from).unwrap_or_else(|| call.engine().ledger_size());
    let filter = Filter { limit: Some(Filter::MAX_LIMIT), order: Order::Asc, ..filter };
    let pages = stream::unfold((call, filter, from), async |(call, filter, mut from)| {
        let bytes = tokio::select! {
            bytes = next(&call, &filter, &mut from) => bytes?,
            () = call.app.closing() => return None,
        };
        Some((bytes, (call, filter, from)))
    });
    Ok(EventStream(stream::iter([Bytes::from_static(b"retry: 1000\n\n")]).chain(pages).boxed()))
}

/// The next events, or a comment if there are none for a while. `None` ends the feed.
async fn next(call: &Call, filter: &Filter, from: &mut u64) -> Option<Bytes> {
    let (engine, deadline) = (call.engine(), Instant::now() + KEEP_ALIVE);
    while Instant::now() < deadline && timeout_at(deadline, engine.ledger_grows_past(*from)).await.is_ok() {
        // An operator who is removed stops hearing.
        call.app.authenticate(&call.head.headers).ok()?;
        let last = (engine.ledger_size() - 1).min(filter.to.unwrap_or(u64::MAX));
        let page = engine
            .events(Filter { from: Some(*from), to: Some(last), ..filter.clone() })
            .await
            .ok()
            .filter(|_| *from <= last)?;
        *from = page.next.unwrap_or(last + 1);
        if page.next.is_none() {
            sleep(REST).await;
        }
        if !page.events.is_empty() {
            return Share::own().compute(move || Ok(page.events.iter().flat_map(frame).collect())).await.ok();
        }
    }
    Some(Bytes::from_static(b": still here\n\n"))
}

fn frame(event: &LedgerEvent) -> Vec<u8> {
    let item = Item { event, approval_id: event.detail.decode().ok().map(|detail: OfApproval| detail.approval_id) };
    let head =
        format!("id: {}\nevent: {}\ndata: ", event.header.sequence_number, event.header.event_type.escape_default());
    [head.as_bytes(), &json::to_bytes(&item), b"\n\n"].concat()
}
