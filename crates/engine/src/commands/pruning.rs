//! Pruning: old events are read beside the order, and dropped within it, a few thousand to a commit.

use std::ops::ControlFlow;
use std::sync::Arc;

use countersign_gate::{Aged, Caller, Episode, Pruned, Retention, Sweep, event_types};
use countersign_ledger::{Filter, Reader, StoreError, StoredEvent};
use countersign_protocol::{Digest, Id, Problem, Tier, Timestamp, cbor, retention};
use foldhash::HashMap;
use serde::Deserialize;

use crate::engine::unavailable;
use crate::sequencer::Lane;
use crate::{Engine, Share};

/// How many details one commit drops, give or take an episode. Requests wait for that commit.
const EVENTS_AT_ONCE: usize = 2048;

/// Sorts the old events into episodes.
struct Ager {
    retention: Retention,
    now: Timestamp,
    /// `None` once every old event has been read.
    next: Option<u64>,
    unfinished: HashMap<Thread, Episode>,
}

#[derive(PartialEq, Eq, Hash)]
enum Thread {
    Approval(Id),
    /// By token and intent id.
    Intent(Option<Id>, String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ties {
    approval_id: Option<Id>,
    intent_id: Option<String>,
}

impl Engine {
    /// Drops the details that are past their retention and under no hold. With no caller it is the schedule that asks.
    pub async fn prune(&self, caller: Option<&Arc<Caller>>, dry_run: bool) -> Result<Pruned, Problem> {
        let own = caller.cloned();
        self.run(caller.map_or(Lane::Operators, |caller| Lane::of(caller)), move |turn| {
            turn.gate.may_prune(own.as_deref())
        })
        .await?;
        // A verification reads out of order, and must not meet half of an episode.
        let _alone = self.shared.verifying.acquire().await.map_err(unavailable)?;
        let retention = self.shared.options.retention;
        let mut ager = Ager { retention, now: self.now(), next: Some(0), unfinished: HashMap::default() };
        let mut sweep = Sweep::new(retention, dry_run);
        while let Some(from) = ager.next {
            let (shared, caller) = (self.shared.clone(), caller.cloned());
            let episodes;
            (episodes, ager) =
                Share::own().compute(move || Ok((ager.read(&shared.reader, from).map_err(unavailable)?, ager))).await?;
            let pruned = self.record(Lane::Operators, move |turn| {
                if let Some((record, events)) = turn.gate.prune(caller.as_deref(), &mut sweep, episodes)? {
                    turn.drop_details(record, events);
                }
                Ok(sweep)
            });
            sweep = pruned.await?;
        }
        Ok(sweep.found)
    }
}

impl Ager {
    /// The next episodes that are over.
    fn read(&mut self, reader: &Reader, from: u64) -> Result<Vec<Episode>, StoreError> {
        let shortest = Tier::ALL.map(|tier| self.retention.of(tier)).into_iter().min().unwrap_or_default();
        let filter = Filter { from: Some(from), until: Some(self.now - shortest), ..Filter::default() };
        let (mut episodes, mut count) = (Vec::new(), 0);
        let flow = reader.search(&filter, |event| {
            if count >= EVENTS_AT_ONCE {
                return ControlFlow::Break(event.sequence_number);
            }
            episodes.extend(self.take(event).inspect(|episode| count += episode.events.len()));
            ControlFlow::Continue(())
        })?;
        self.next = flow.break_value();
        Ok(episodes)
    }

    /// Returns the episode that this event ends.
    fn take(&mut self, event: StoredEvent) -> Option<Episode> {
        use event_types::*;
        let header = retention::pruned_by(event.detail).is_none().then(|| event.members().ok())??;
        let (kind, token) = (header.event_type, header.token_ref.parse().ok());
        let (is_prunable, ends_intent) =
            (retention::is_prunable(kind), matches!(kind, INTENT_ANSWERED | INTENT_FAILED));
        // What was tampered with is evidence.
        let is_sound = || Digest::of(event.header) == event.hash && Digest::of(event.detail) == header.detail_hash;
        let ties: Ties = ((is_prunable || ends_intent) && is_sound()).then(|| cbor::decode(event.detail).ok())??;
        let aged =
            Aged { sequence_number: event.sequence_number, timestamp: header.timestamp, tier: header.tier, token };
        let intent = ties.intent_id.filter(|_| !matches!(kind, INTENT_PLANNED | INTENT_REFUSED));
        let (thread, ends) = match (intent, ties.approval_id) {
            (Some(id), _) => (Thread::Intent(token, id), ends_intent),
            (None, Some(id)) => (Thread::Approval(id), !matches!(kind, POLICY_ESCALATE | HUMAN_VOTED | HUMAN_APPROVED)),
            (None, None) => {
                let is_due = aged.timestamp + self.retention.of(aged.tier) <= self.now;
                return (is_prunable && is_due).then(|| Episode { events: vec![aged], approval: None });
            }
        };
        let mut episode = self.unfinished.remove(&thread).unwrap_or_default();
        episode.events.extend(is_prunable.then_some(aged));
        if !ends {
            self.unfinished.insert(thread, episode);
            return None;
        }
        Some(Episode { approval: if let Thread::Approval(id) = thread { Some(id) } else { None }, ..episode })
    }
}
