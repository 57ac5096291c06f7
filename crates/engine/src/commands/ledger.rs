//! Reading and verifying the ledger, and the gate's own state of health.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use countersign_gate::policy::Policy;
use countersign_gate::{Caller, Condition};
use countersign_ledger::{Filter, Page, Verification};
use countersign_protocol::{Problem, Role};

use crate::engine::{Done, ledger_down, unavailable};
use crate::sequencer::{Admission, Lane};
use crate::{Engine, Share, Stats};

/// A sequencer that takes longer than this over a look is reported as stalled.
const HEALTH_PATIENCE: Duration = Duration::from_secs(2);

/// How the engine stands.
#[derive(Clone, Debug)]
pub struct Health {
    /// Why the ledger cannot be written, or by a standby followed, if it cannot.
    pub outage: Option<String>,
    pub condition: Condition,
    /// Requests waiting for their place in the order.
    pub queued: usize,
    pub stats: Stats,
}

impl Engine {
    /// One page of events, for an auditor.
    pub async fn query(&self, caller: &Caller, filter: Filter) -> Result<Page, Problem> {
        self.admit_auditor(caller).await?;
        self.events(filter).await
    }

    /// Refuses anyone but an auditor, and everyone while this gateway may be behind the ledger.
    pub async fn admit_auditor(&self, caller: &Caller) -> Result<(), Problem> {
        caller.require(&[Role::Auditor])?;
        self.require_current(Lane::Operators).await
    }

    /// Refuses unless [`ledger_size`](Self::ledger_size) covers all that any gateway has acknowledged.
    async fn require_current(&self, lane: Lane) -> Result<(), Problem> {
        if self.is_shared() { self.run(lane, |_| Ok(())).await } else { Ok(()) }
    }

    /// A checkpoint for anyone who asks. One that is behind would look like a rollback.
    pub async fn latest_checkpoint(&self) -> Result<String, Problem> {
        self.require_current(Lane::Strangers).await.map(|()| self.checkpoint())
    }

    /// One page of events, for whoever embeds the engine: it checks no role.
    pub async fn events(&self, mut filter: Filter) -> Result<Page, Problem> {
        // SQLite can show a commit a moment before the sequencer has seen it succeed.
        let Some(last) = self.ledger_size().checked_sub(1) else { return Ok(Page::default()) };
        filter.to = Some(filter.to.map_or(last, |to| to.min(last)));
        let shared = self.shared.clone();
        Share::own().compute(move || shared.reader.query(&filter).map_err(unavailable)).await
    }

    /// The number of events on disk.
    pub fn ledger_size(&self) -> u64 {
        self.shared.durable.borrow().size()
    }

    /// Returns once more than `size` events are on disk.
    pub async fn ledger_grows_past(&self, size: u64) {
        let _ = self.shared.durable.subscribe().wait_for(|chain| chain.size() > size).await;
    }

    /// A signed checkpoint over every event on disk.
    pub fn checkpoint(&self) -> String {
        let tree = self.shared.durable.borrow().tree().clone();
        self.shared.signer.sign(&tree)
    }

    /// Verifies the events from `from` to `to`, inclusive, and records that it did. A break makes the gate defer.
    pub async fn verify(&self, caller: &Arc<Caller>, from: u64, to: Option<u64>) -> Result<Verification, Problem> {
        self.admit_auditor(caller).await?;
        let _alone = self.shared.verifying.acquire().await.map_err(unavailable)?;
        let whole = self.shared.signer.open(&self.checkpoint()).map_err(unavailable)?;
        let end = to.map_or(whole.size(), |to| whole.size().min(to.saturating_add(1)));
        if from >= end {
            return Err(Problem::invalid(
                "from",
                format!("it must not be after `to`, nor after the last event, {}", whole.size().saturating_sub(1)),
            ));
        }
        let (shared, checkpoint) = (self.shared.clone(), (end == whole.size()).then_some(whole));
        let verification = Share::own()
            .compute(move || {
                let verification = shared.reader.verify(from..end, checkpoint.as_slice(), drop).map_err(unavailable)?;
                // A chain that has lost its end is sound as far as it goes.
                let lost = shared.options.folder.lost_events(&shared.reader).map_err(unavailable)?;
                Ok(verification.unless_broken(lost))
            })
            .await?;
        let (events, broken) = (verification.events, verification.broken_at.zip(verification.reason.clone()));
        // What was found holds even if it cannot be recorded just now.
        let noted = self.write(caller, move |gate, caller| {
            gate.note_verification(Some(caller), from, events, broken);
            Ok(())
        });
        let _ = noted.await;
        Ok(verification)
    }

    /// Puts a policy in force, on the record. Returns whether it differs from the one before.
    ///
    /// A standby keeps it for when it takes over, unless the writer has loaded another by then.
    pub async fn load_policy(&self, policy: Arc<Policy>) -> Result<bool, Problem> {
        let own = policy.clone();
        let load = self.run(Lane::Operators, |turn| match (&turn.outage, turn.shared.tenure()) {
            (None, _) => Ok(turn.gate.load_policy(own)),
            (Some(_), Some(_)) => Err(ledger_down()),
            (Some(_), None) => {
                turn.shared.policy_read_at.store(turn.gate.condition().events, Ordering::SeqCst);
                Ok(own.digest() != turn.shared.policy.read().digest())
            }
        });
        let changed = load.await?;
        *self.shared.policy.write() = policy;
        Ok(changed)
    }

    /// How the engine stands.
    pub async fn health(&self) -> Result<Health, Problem> {
        let look = self.submit(Admission::urgent(Lane::Strangers), |turn| {
            let stands_by = turn.is_current && turn.shared.tenure().is_none();
            (turn.outage.as_ref().filter(|_| !stands_by).map(|outage| outage.cause.clone()), turn.gate.condition())
        });
        let patience = HEALTH_PATIENCE.saturating_sub(self.shared.progress.busy_for());
        let done = tokio::time::timeout(patience, look).await.unwrap_or_else(|_| {
            Ok(Done { value: (Some("the ledger's store has stalled".into()), Condition::default()), committed: true })
        })?;
        let (outage, condition) = done.value;
        let outage = outage.or((!done.committed).then(|| "a commit has just failed".into()));
        Ok(Health { outage, condition, queued: self.shared.queue.depth(), stats: self.shared.stats.lock().clone() })
    }
}
