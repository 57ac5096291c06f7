//! What a job has in hand while it holds the order.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use countersign_gate::{Gate, Notice, event_types};
use countersign_ledger::{Batch, Chain, Entry, Record};
use countersign_protocol::{Digest, Evidence, Id, Timestamp, retention};

use super::Sharing;
use crate::Sealed;
use crate::engine::Shared;
use crate::secrets::Parts;

/// A commit takes no further work after this much, so that a stop or a bystander never waits for more.
const MAX_WORK: Duration = Duration::from_millis(8);
const MAX_BYTES: usize = 1 << 20;

/// Work that runs in the order, and is answered after the commit.
pub(crate) trait Job: Send {
    fn run(&mut self, turn: &mut Turn);
    fn reply(self: Box<Self>, committed: bool);
}

/// A time during which this gateway cannot write the ledger.
pub(crate) struct Outage {
    pub(crate) since: Timestamp,
    pub(crate) cause: String,
    pub(crate) deferred: u64,
    pub(crate) stop_actions: u64,
}

impl Outage {
    pub(super) fn new(since: Timestamp, cause: String) -> Self {
        Self { since, cause, deferred: 0, stop_actions: 0 }
    }
}

/// What the next commit will write, and what is to be made known after it.
#[derive(Default)]
pub(super) struct Pending {
    pub(super) chain: Chain,
    pub(super) batch: Batch,
    pub(super) notices: Vec<Notice>,
    /// The latched stops that the gate has been given.
    pub(super) stops: Vec<Id>,
    /// When its first job started, and how much its jobs have given it to write.
    pub(super) started: Option<Instant>,
    pub(super) bytes: usize,
}

impl Pending {
    pub(super) fn is_empty(&self) -> bool {
        self.batch.is_empty() && self.stops.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES || self.started.is_some_and(|started| started.elapsed() >= MAX_WORK)
    }
}

pub(crate) struct Turn<'a> {
    pub(crate) gate: &'a mut Gate,
    pub(crate) shared: &'a Shared,
    /// While there is one, a job must record nothing.
    pub(crate) outage: Option<&'a mut Outage>,
    /// False when other gateways may have recorded what the gate does not know, so that it can answer nothing.
    pub(crate) is_current: bool,
    pub(crate) parts: &'a mut Parts,
    pub(super) sharing: Option<&'a Sharing>,
    pub(super) pending: &'a mut Pending,
}

impl Turn<'_> {
    /// The hash of the last event.
    pub(crate) fn head(&mut self) -> Digest {
        self.link();
        self.pending.chain.head()
    }

    /// The place of an event that this job has recorded.
    pub(crate) fn evidence(&mut self, sequence_number: u64) -> Option<Evidence> {
        self.link();
        self.pending
            .batch
            .records
            .iter()
            .rfind(|record| record.sequence_number == sequence_number)
            .map(Record::evidence)
    }

    /// Whether a job that has many steps should leave the rest for the next commit.
    pub(crate) fn is_over(&mut self) -> bool {
        self.link();
        self.pending.is_full()
    }

    /// Keeps a secret with the events of this commit, after any that they have spent. A large one must be staged.
    pub(crate) fn keep_sealed(&mut self, Sealed { name, bytes, .. }: Sealed) {
        self.link();
        self.pending.bytes += bytes.len();
        self.pending.batch.secrets.push((name, Some(bytes.to_vec())));
    }

    /// Drops the details of these events, in the commit that holds the record of it.
    pub(crate) fn drop_details(&mut self, record: u64, events: Vec<u64>) {
        self.pending.batch.pruned.extend(events.into_iter().map(|event| (event, retention::tombstone(record))));
    }

    /// Whether a latched stop that the ledger does not have yet binds every gateway all the same.
    pub(crate) fn binds_all(&self, stop: Id) -> bool {
        // One that has left the latch has been recorded.
        let is_latched = || self.shared.latch.stops().iter().any(|latched| latched.stop_id == stop);
        self.sharing.is_none_or(|sharing| sharing.has_posted(stop) || !is_latched())
    }

    /// Gives the gate the stops that took effect since the last job.
    pub(super) fn apply_latch(&mut self) {
        for stop in self.shared.latch.stops() {
            if !self.pending.stops.contains(&stop.stop_id) {
                self.gate.stop(&stop);
                self.pending.stops.push(stop.stop_id);
            }
        }
    }

    /// Chains the events that the gate has recorded.
    pub(super) fn link(&mut self) {
        let Pending { chain, batch, notices, bytes, .. } = &mut *self.pending;
        for draft in self.gate.drafts() {
            let (event, agent) = (draft.event_type, &*draft.agent_did);
            let is_routine = event.starts_with("ACTION_")
                || event.starts_with("INTENT")
                || event == event_types::CSML_UPDATE
                || event == event_types::STATE_CARRIED
                || event == event_types::REFUSALS_COUNTED;
            if is_routine || (event.starts_with("POLICY_") && event != event_types::POLICY_LOADED) {
                tracing::debug!(seq = chain.size(), agent, "{event}");
            } else {
                tracing::info!(seq = chain.size(), agent, "{event}");
            }
            *bytes += draft.detail.len();
            batch.records.push(chain.append(Entry {
                event_id: draft.event_id,
                session_id: &draft.session_id,
                timestamp: draft.timestamp,
                event_type: event,
                agent_did: agent,
                token_ref: draft.token_ref,
                tier: draft.tier,
                detail: draft.detail,
            }));
        }
        for notice in self.gate.notices() {
            match &notice {
                Notice::ApprovalClosed(id, _) => batch.secrets.push((id.to_string(), None)),
                Notice::SecretSpent(name) => batch.secrets.push((name.clone(), None)),
                Notice::Changed(_) | Notice::Halted(..) => _ = self.shared.halts.fetch_add(1, Ordering::SeqCst),
                Notice::Credential(..) | Notice::Safeguard(_) => {}
            }
            notices.push(notice);
        }
    }
}
