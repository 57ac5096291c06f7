//! The halts that bridges pursue and have not had confirmed. They live in memory, and bridges repeat them.

use std::sync::Arc;

use countersign_gate::{Authority, HaltReport, Stop, Unconfirmed};
use countersign_protocol::{Period, Timestamp, text};
use foldhash::HashMap;
use parking_lot::Mutex;

const MAX_PER_TREE: usize = 256;
const MAX_BYTES: usize = 512;

/// A report that is not repeated is shown this long, and in any case while a stop covers its token.
const STANDS: Period = Period::seconds(60);

#[derive(Default)]
pub(crate) struct HaltReports(Mutex<HashMap<usize, Vec<Report>>>);

struct Report {
    by: Arc<Authority>,
    halt: Unconfirmed,
    repeated_at: Timestamp,
}

impl HaltReports {
    pub(crate) fn take(&self, by: &Arc<Authority>, report: &HaltReport, now: Timestamp) {
        let (what, mut trees) = (text::excerpt(&report.what, MAX_BYTES).into_owned(), self.0.lock());
        let reports = trees.entry(by.tree()).or_default();
        let earlier = reports.extract_if(.., |other| other.by.index() == by.index() && other.halt.what == what).next();
        if !report.confirmed {
            let since = earlier.map_or(now, |earlier| earlier.halt.since);
            let halt = Unconfirmed { agent_did: by.token().agent_did.clone(), what, tool: None, since };
            reports.drain(..(reports.len() + 1).saturating_sub(MAX_PER_TREE));
            reports.push(Report { by: by.clone(), halt, repeated_at: now });
        }
    }

    /// Adds to `known` those that a caller may see, oldest first: all for an operator. `stops` are those that hold.
    pub(crate) fn add_to(
        &self,
        known: &mut Vec<Unconfirmed>,
        own: Option<&Arc<Authority>>,
        stops: &[Stop],
        now: Timestamp,
    ) {
        let trees = self.0.lock();
        let reports: Vec<_> = match own {
            Some(own) => {
                trees.get(&own.tree()).into_iter().flatten().filter(|it| it.by.index() == own.index()).collect()
            }
            None => trees.values().flatten().collect(),
        };
        let stands = |it: &&Report| now <= it.repeated_at + STANDS || stops.iter().any(|stop| stop.covers(&it.by));
        known.extend(reports.into_iter().filter(stands).take(Unconfirmed::MAX_LISTED).map(|it| it.halt.clone()));
        known.sort_by(|one, other| (&one.what, &one.agent_did).cmp(&(&other.what, &other.agent_did)));
        known.dedup_by(|one, other| (&one.what, &one.agent_did) == (&other.what, &other.agent_did));
        known.sort_by_key(|halt| halt.since);
    }

    /// Whoever lets a token run again has taken its halts as done. One that is still pursued is soon reported again.
    pub(crate) fn forget(&self, lifted: &[Stop], remaining: &[Stop]) {
        let covers = |stops: &[Stop], report: &Report| stops.iter().any(|stop| stop.covers(&report.by));
        self.0.lock().retain(|_, reports| {
            reports.retain(|report| !covers(lifted, report) || covers(remaining, report));
            !reports.is_empty()
        });
    }
}
