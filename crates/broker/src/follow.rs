//! Fetching, awaiting and cancelling an intent. Every reply about an intent that ran is made here, from what is on disk.

use std::sync::Arc;
use std::time::Duration;

use countersign_engine::{Engine, Share};
use countersign_gate::{Caller, Decided, Ending, IntentKey, Kept, Progress, Stage};
use countersign_protocol::{Did, PolicyDecision, Problem, cbor};
use tokio::time::{Instant, timeout_at};

use crate::answer::Ended;
use crate::broker::unavailable;
use crate::reply::Standing;
use crate::swarm::Voices;
use crate::{Broker, Reply, store};

/// A question that expires rings no bell, so those who wait look this often.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// How long a cancellation waits for a call to be wound up.
const WINDING_UP: Duration = Duration::from_secs(10);

/// What ends a wait, besides the intent's end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Until {
    Ended,
    PersonNeeded,
}

impl Broker {
    /// An intent that has run or waited in the last 24 hours, waiting up to `wait` for it to end.
    pub async fn fetch(
        &self,
        caller: &Arc<Caller>,
        id: String,
        agent: Option<Did>,
        wait: Duration,
    ) -> Result<Reply, Problem> {
        let key = self.engine.read(caller, move |gate, caller| gate.find_intent(caller, &id, agent.as_ref())).await?;
        self.follow(caller, key, Until::Ended, wait).await
    }

    /// Withdraws the caller's own intent, and says how it ended.
    pub async fn cancel(&self, caller: &Arc<Caller>, id: String) -> Result<Reply, Problem> {
        let key = self.engine.write(caller, move |gate, caller| gate.cancel_intent(caller, &id)).await?;
        self.bell(key).notify_waiters();
        self.follow(caller, key, Until::Ended, WINDING_UP).await
    }

    pub(crate) async fn follow(
        &self,
        caller: &Arc<Caller>,
        key: IntentKey,
        until: Until,
        wait: Duration,
    ) -> Result<Reply, Problem> {
        let deadline = Instant::now() + wait;
        loop {
            let step = self.bell(key).notified();
            let progress = self.engine.read(caller, move |gate, _| gate.progress(key)).await?;
            let waits_elsewhere = self.waiting.lock().contains(&key);
            let is_due = match &progress {
                Progress::Ended(_) => true,
                Progress::Open { intent, awaits_approval } => {
                    until == Until::PersonNeeded
                        && (*awaits_approval || waits_elsewhere || matches!(intent.stage, Stage::Asked(_)))
                }
            };
            if is_due || Instant::now() >= deadline {
                let engine = self.engine.clone();
                return Share::heavy(caller).compute(move || describe(&engine, key, progress, waits_elsewhere)).await;
            }
            let _ = timeout_at(deadline.min(Instant::now() + LOOK_AGAIN), step).await;
        }
    }
}

fn describe(engine: &Engine, key: IntentKey, progress: Progress, waits_elsewhere: bool) -> Result<Reply, Problem> {
    let mut reply: Reply = store::open(engine, &key.secret(Kept::Plan))?;
    if reply.procurement.is_some() {
        reply.room = store::find(engine, &key.secret(Kept::Room))?.as_ref().map(Voices::view);
    }
    let seq = match progress {
        Progress::Ended(seq) => seq,
        Progress::Open { intent, awaits_approval } => {
            let standing = match intent.stage {
                Stage::Asked(posed) => {
                    reply.question_id = Some(posed.question_id);
                    Standing::AwaitingAnswer
                }
                _ if awaits_approval => Standing::AwaitingApproval,
                _ if waits_elsewhere => Standing::AwaitingElsewhere,
                _ => Standing::Running,
            };
            return Ok(reply.decided(standing, decision(engine, intent.decision)?));
        }
    };
    let event = engine.event(seq)?;
    let (header, mut ending): (_, Ending) =
        (event.members().map_err(unavailable)?, cbor::decode(&event.detail).map_err(unavailable)?);
    let mut reply = reply.with_decision(decision(engine, ending.decision)?);
    let (standing, notes) = match (ending.fault.take(), store::find(engine, &key.secret(Kept::Answer))?) {
        (Some(mut fault), said) => {
            if let Some(Ended::Said(said)) = said {
                fault.message = format!("{}; it said: {said}", fault.message);
            }
            let fault = reply.error.insert(fault);
            (Standing::Failed(fault.code), Some(fault.message.clone()))
        }
        (None, Some(Ended::Answered(answer))) => {
            let outcome = engine.event(ending.outcome.unwrap_or(seq))?.evidence();
            reply.response = Some(answer.envelope(engine, ending, &header, outcome, reply.decision.as_ref())?);
            (Standing::Answered, None)
        }
        (None, _) => return Err(unavailable("the intent's answer is missing from the store")),
    };
    Ok(reply.settled(standing, notes, header.timestamp, Some(event.evidence())))
}

fn decision(engine: &Engine, seq: u64) -> Result<PolicyDecision, Problem> {
    let event = engine.event(seq)?;
    event.members().and_then(|header| Decided::read(&header, &event.detail, event.evidence())).map_err(unavailable)
}
