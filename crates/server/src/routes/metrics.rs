//! Metrics in Prometheus's text format. No label comes from an agent, so none needs escaping and their number is fixed.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering;

use countersign_engine::{Health, Stats};
use countersign_protocol::Problem;

use crate::http::{Api, Call, Text};

pub(super) fn add(api: &mut Api) {
    api.route("GET /v1/metrics", "metrics", "Prometheus metrics (approver or auditor)", metrics);
}

async fn metrics(call: Call, (): ()) -> Result<Text, Problem> {
    call.caller.require_overseer()?;
    let Health { outage, condition, queued, stats } = call.engine().health().await?;
    let mut page = Page::default();
    let decisions =
        stats.decisions().map(|(verdict, tier, count)| (format!("{{decision=\"{verdict}\",tier=\"{tier}\"}}"), count));
    page.family("decisions_total", "counter", "Decisions, by verdict and tier.", decisions);
    page.counter(
        "unauthenticated_total",
        "Requests with a missing or unknown credential.",
        call.app.unauthenticated.load(Ordering::Relaxed),
    );
    let connections = &call.app.connections;
    page.gauge("connections", "Open connections.", connections.open());
    page.counter(
        "connections_evicted_total",
        "Connections that were closed to make room.",
        connections.evicted.load(Ordering::Relaxed),
    );
    page.counter("commit_failures_total", "Commits that the store refused.", stats.failed_commits);

    let buckets = Stats::COMMIT_BOUNDS
        .iter()
        .map(f64::to_string)
        .zip(stats.commits_within)
        .chain([("+Inf".into(), stats.commits)]);
    let buckets = buckets.map(|(bound, count)| (format!("_bucket{{le=\"{bound}\"}}"), count as f64));
    let totals = [("_sum".into(), stats.commit_time.as_secs_f64()), ("_count".into(), stats.commits as f64)];
    page.family("commit_seconds", "histogram", "Time to write and sync one group of events.", buckets.chain(totals));

    page.gauge("ledger_events", "Events in the ledger.", call.engine().ledger_size());
    page.gauge(
        "ledger_writable",
        "0 while the ledger cannot be written, or by a standby followed.",
        u8::from(outage.is_none()),
    );
    let is_writer = call.engine().duty().borrow().tenure().is_some();
    page.gauge("writer", "1 on the gateway that writes the ledger, 0 on a standby.", u8::from(is_writer));
    page.gauge("ledger_broken", "1 while a break waits to be acknowledged.", u8::from(condition.broken_at.is_some()));
    page.gauge(
        "clock_behind",
        "1 while the clock is more than 60 s behind the ledger.",
        u8::from(condition.clock_behind),
    );
    page.gauge("pending_approvals", "Requests that wait for a person.", condition.pending_approvals);
    page.gauge("estops", "Stops that hold.", condition.stops);
    page.gauge("tokens", "Tokens ever issued.", condition.tokens);
    page.gauge("queued_requests", "Requests waiting for their place in the order.", queued);
    Ok(Text(page.0))
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample has what follows the family's name, and its value.
    fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        let _ = writeln!(self.0, "# HELP countersign_{name} {help}\n# TYPE countersign_{name} {kind}");
        for (suffix, value) in samples {
            let _ = writeln!(self.0, "countersign_{name}{suffix} {value}");
        }
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, "counter", help, [(String::new(), value)]);
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help, [(String::new(), value)]);
    }
}
