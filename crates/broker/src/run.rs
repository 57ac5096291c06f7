//! Carrying an accepted intent to its end: the wait for approval, the call, any fallback, and the record.
//!
//! The ledger says that a call has started before it leaves. So after a crash an intent either has not started and
//! still runs once, or has and is never sent again.

use std::sync::Arc;
use std::time::Duration;

use countersign_engine::{Gated, Permit, Running, Sealed, Share};
use countersign_gate::{
    Caller, Conclusion, Effect, FaultCode, IntentFault, IntentKey, Kept, OpenContract, OpenIntent, Posed, Progress,
    Reckoning, Stage,
};
use countersign_protocol::sip::{Binding, Endpoint, Family};
use countersign_protocol::{Code, Digest, Label, Problem, Verdict};
use tokio::time::{Instant, sleep};

use crate::answer::{Answer, Ended};
use crate::bindings::{self, Call, Miss};
use crate::broker::fresh_id;
use crate::matching::{Choice, Matches};
use crate::policy::Rights;
use crate::store::Original;
use crate::submit::running;
use crate::swarm::Venture;
use crate::{Broker, Intent, Reply, store};

/// How long to leave a ledger that is down, or a queue that is full, before trying again.
const PAUSE: Duration = Duration::from_millis(250);

/// An approval ends by itself long before this; the wait is then simply taken up again.
const PATIENCE: Duration = Duration::from_secs(3600);

pub(crate) struct Run {
    broker: Broker,
    caller: Arc<Caller>,
    key: IntentKey,
    intent: Arc<Intent>,
    choice: Choice,
    tool: Option<Digest>,
    tried: Vec<(Label, Binding)>,
    /// Of the time budget. Waiting for people does not count.
    spent: Duration,
}

/// An attempt that did not fail.
enum Step {
    /// With the event of its ALLOW.
    Answered(Box<Answer>, u64),
    /// The gate's state has the rest of the wait.
    Asked,
}

impl Run {
    pub(crate) fn new(
        broker: Broker,
        caller: Arc<Caller>,
        key: IntentKey,
        intent: Arc<Intent>,
        choice: Choice,
        tool: Option<Digest>,
    ) -> Self {
        Self { broker, caller, key, intent, choice, tool, tried: Vec::new(), spent: Duration::ZERO }
    }

    /// Deals with an intent that an earlier process left open, and the contract that it had sent.
    pub(crate) async fn recover(broker: Broker, caller: Arc<Caller>, open: OpenIntent, contract: Option<OpenContract>) {
        let interrupted =
            |effect, why: &str| Miss::new(FaultCode::Interrupted, effect, format!("the gateway stopped {why}"));
        let miss = match open.stage {
            Stage::Asked(_) => return,
            _ if contract.is_some() || (open.stage == Stage::Accepted && open.plan.swarm.is_some()) => {
                let Err(problem) = Venture::resume(&broker, &caller, &open, contract.clone()).await else { return };
                let effect = if contract.is_some() { Effect::Unknown } else { Effect::DidNotHappen };
                contract.into_iter().for_each(|open| drop(tokio::spawn(broker.clone().wind_up(caller.clone(), open))));
                interrupted(effect, &format!("before it had an answer, and now {problem}"))
            }
            Stage::Started => interrupted(Effect::Unknown, "while the call was under way"),
            Stage::FallingBack => interrupted(Effect::DidNotHappen, "before it had tried the fallback"),
            Stage::Accepted => match Self::resume(&broker, &caller, &open).await {
                Ok((run, gated)) => return run.carry(gated).await,
                Err(problem) => interrupted(Effect::DidNotHappen, &format!("before it ran, and now {problem}")),
            },
        };
        let entry = broker.registry.index.read().get(&open.plan.capability_id).cloned();
        let is_room = open.plan.swarm.as_ref().is_some_and(|swarm| swarm.room_id.is_some());
        let reads = is_room || entry.is_some_and(|entry| entry.capability().operation_class.family() == Family::Read);
        broker.fail(&caller, open.key, miss.explained(reads)).await;
    }

    async fn resume(broker: &Broker, caller: &Arc<Caller>, open: &OpenIntent) -> Result<(Self, Gated), Problem> {
        let Original { envelope: intent, tool, .. } = store::original(&broker.engine, open.key)?;
        let entry = broker.registry.index.read().get(&open.plan.capability_id).cloned();
        let entry = entry.filter(|entry| entry.registered.definition == open.plan.definition);
        let entry = entry.ok_or_else(|| Problem::new(Code::Conflict, "its capability is changed or removed"))?;
        let gated = persist(|| broker.engine.resume_intent(caller, open, intent.parameters.clone())).await?;
        let choice = Choice { entry, binding: open.plan.binding };
        let run = Self::new(broker.clone(), caller.clone(), open.key, intent.into(), choice, tool);
        Ok((Self { tried: open.tried.clone(), ..run }, gated))
    }

    pub(crate) async fn carry(mut self, mut gated: Gated) {
        let broker = self.broker.clone();
        loop {
            let permit = broker.permit(&self.caller, self.key, &self.intent, gated).await;
            // A gateway that is stopping waits for this, so that the outcome of a call gets recorded.
            let _under_way = broker.calls.read().await;
            let miss = match async { self.attempt(permit?).await }.await {
                Ok(Step::Asked) => return broker.bell(self.key).notify_waiters(),
                Ok(Step::Answered(answer, decision)) => match self.deliver(*answer, decision).await {
                    Ok(()) => return,
                    Err(problem) => Miss::lost(problem),
                },
                Err(miss) => miss.explained(self.reads()),
            };
            match self.fall_back(&miss).await {
                Some(next) => gated = next,
                None => return broker.fail(&self.caller, self.key, miss).await,
            }
        }
    }

    async fn attempt(&mut self, permit: Permit) -> Result<Step, Miss> {
        let (engine, key, binding) = (&self.broker.engine, self.key, self.choice.binding);
        let decision = permit.decision().evidence.map_or(0, |evidence| evidence.sequence_number);
        let running = self.broker.begin(&self.intent, permit).await?;
        // A credential that has gone means a changed capability, which the gate puts better.
        let endpoint = self.choice.entry.endpoint(engine, binding);
        let timeout = endpoint.as_ref().map(|endpoint| bindings::timeout(binding, endpoint)).unwrap_or_default();
        let question = (binding == Binding::Human).then(|| Posed {
            question_id: fresh_id(),
            asked_at: engine.now(),
            expires_at: engine.now() + timeout,
        });
        engine
            .write(&self.caller, move |gate, caller| gate.start_intent(caller, key, question))
            .await
            .map_err(not_started)?;
        if question.is_some() {
            return Ok(Step::Asked);
        }
        let started = Instant::now();
        let allowed = self.intent.time_left(self.spent).map_or(timeout.into(), |left| left.min(timeout.into()));
        let answer = self.call(running, &endpoint.map_err(not_started)?, allowed).await;
        self.spent += started.elapsed();
        answer.map(|answer| Step::Answered(answer.into(), decision))
    }

    /// Makes the call, until it ends, its time runs out or its authority is withdrawn.
    async fn call(&self, mut running: Running, endpoint: &Endpoint, allowed: Duration) -> Result<Answer, Miss> {
        let (parameters, deadline) = (running.action().parameters.clone(), Instant::now() + allowed);
        let (Self { broker, caller, intent, choice, .. }, tool) = (self, self.tool);
        let (execution, withdrawal) = (&choice.entry.capability().execution, Default::default());
        let call =
            Call { broker, caller, intent, choice, endpoint, tool, parameters: &parameters, deadline, withdrawal };
        let halted = running.halted_unconfirmed(choice.entry.id());
        call.finish(if execution.idempotent { execution.max_retries } else { 0 }, halted).await
    }

    async fn deliver(&self, answer: Answer, decision: u64) -> Result<(), Problem> {
        let (engine, name) = (self.broker.engine.clone(), self.key.secret(Kept::Answer));
        let (conclusion, sealed) =
            Share::heavy(&self.caller).compute(move || answer.conclude(&engine, name, decision)).await?;
        self.broker.conclude(&self.caller, self.key, conclusion, vec![sealed]).await;
        Ok(())
    }

    /// Puts the next responder to the gate, if the intent allows one and this failure can have done no harm.
    async fn fall_back(&mut self, miss: &Miss) -> Option<Gated> {
        if !miss.allows_fallback(&self.intent, self.reads(), self.spent) {
            return None;
        }
        self.tried.push((self.choice.entry.id().clone(), self.choice.binding));
        let (broker, caller, intent) = (&self.broker, &self.caller, &self.intent);
        let rights = Rights::of(caller.authority()?, intent);
        let matches = Matches::find(&broker.registry.index.read(), intent, &rights);
        let next = matches.choices().find(|choice| {
            !self.tried.contains(&(choice.entry.id().clone(), choice.binding))
                && choice.runs()
                && choice.missing(intent).is_empty()
                && rights.check_use(choice.entry.capability()).is_ok()
        })?;
        let prepared = broker
            .prepare(caller, intent, &next, None, Reply::to(intent, matches.candidates), running(intent))
            .await
            .ok()?;
        let tool = prepared.tool;
        let request = broker.request(caller, intent, self.key, prepared, true).ok()?;
        broker.conclude(caller, self.key, Conclusion::FallingBack(miss.fault.clone()), Vec::new()).await;
        let (_, gated) = request.await.ok()?.ok()?;
        (self.choice, self.tool) = (next, tool);
        Some(gated)
    }

    fn reads(&self) -> bool {
        self.choice.entry.capability().operation_class.family() == Family::Read
    }
}

impl Broker {
    /// Waits for people, if the gate wants them.
    pub(crate) async fn permit(
        &self,
        caller: &Arc<Caller>,
        key: IntentKey,
        intent: &Intent,
        mut gated: Gated,
    ) -> Result<Permit, Miss> {
        loop {
            gated = match gated {
                Gated::Allowed(permit) => return Ok(permit),
                Gated::Refused(decision) => {
                    let code = if decision.decision == Verdict::Defer { FaultCode::Halted } else { FaultCode::Denied };
                    return Err(Miss::new(code, Effect::DidNotHappen, decision.rationale.explanation()));
                }
                Gated::Waiting(ticket) => {
                    self.bell(key).notify_waiters();
                    match ticket.wait(PATIENCE).await {
                        Ok(gated) => gated,
                        Err(_) => persist(|| self.ticket_again(caller, key, intent)).await.map_err(not_started)?,
                    }
                }
            }
        }
    }

    /// Uses a permit, unless the intent's delegation has run out while it waited.
    pub(crate) async fn begin(&self, intent: &Intent, permit: Permit) -> Result<Running, Miss> {
        let expiry = intent.envelope.provenance.iter().try_for_each(|own| own.check_expiry(self.engine.now()));
        expiry.map_err(|why| Miss::new(FaultCode::Denied, Effect::DidNotHappen, why))?;
        permit.begin().await.map_err(|why| Miss::new(FaultCode::Halted, Effect::DidNotHappen, why))
    }

    pub(crate) async fn fail(&self, caller: &Arc<Caller>, key: IntentKey, miss: Miss) {
        let (conclusion, secrets) = self.failure(key, miss);
        self.conclude(caller, key, conclusion, secrets).await;
    }

    /// Parts a failure into what the ledger holds and what is kept for its sender.
    pub(crate) fn failure(&self, key: IntentKey, Miss { fault, said, .. }: Miss) -> (Conclusion, Vec<Sealed>) {
        let sealed = said.and_then(|said| store::seal(&self.engine, key.secret(Kept::Answer), &Ended::Said(said)).ok());
        (Conclusion::Failed(fault), sealed.into_iter().collect())
    }

    /// Records the end of an attempt, with what came of its responders. It tells nobody who waits.
    pub(crate) async fn record_end(
        &self,
        caller: &Arc<Caller>,
        key: IntentKey,
        reckoning: Reckoning,
        conclusion: Conclusion,
        secrets: Vec<Sealed>,
    ) {
        let record = || {
            let (reckoning, conclusion) = (reckoning.clone(), conclusion.clone());
            self.engine.write_keeping(caller, secrets.clone(), move |gate, caller| {
                gate.reckon(caller, key, reckoning).and_then(|()| gate.conclude_intent(caller, key, conclusion))
            })
        };
        // The one refusal is that the intent has already ended.
        let _ =
            persist(record).await.inspect_err(|problem| tracing::debug!(%problem, "an intent's end was not recorded"));
    }

    async fn conclude(&self, caller: &Arc<Caller>, key: IntentKey, conclusion: Conclusion, secrets: Vec<Sealed>) {
        self.record_end(caller, key, Reckoning::default(), conclusion, secrets).await;
        self.bell(key).notify_waiters();
    }

    /// A wait that a full queue or a failed commit has broken is no reason to give up an approval.
    async fn ticket_again(&self, caller: &Arc<Caller>, key: IntentKey, intent: &Intent) -> Result<Gated, Problem> {
        sleep(PAUSE).await;
        match self.engine.read(caller, move |gate, _| gate.progress(key)).await? {
            Progress::Open { intent: open, .. } if open.stage == Stage::Accepted => {
                self.engine.resume_intent(caller, &open, intent.parameters.clone()).await
            }
            _ => Err(Problem::new(Code::Conflict, "the intent no longer waits")),
        }
    }
}

/// Repeats a step in the order for as long as the gateway is too busy for it, or its ledger is down.
pub(crate) async fn persist<T, F: Future<Output = Result<T, Problem>>>(step: impl Fn() -> F) -> Result<T, Problem> {
    loop {
        match step().await {
            Err(problem) if matches!(problem.code, Code::TooMany | Code::Unavailable) => sleep(PAUSE).await,
            outcome => return outcome,
        }
    }
}

pub(crate) fn not_started(problem: Problem) -> Miss {
    let code = if problem.code == Code::Conflict { FaultCode::Halted } else { FaultCode::Interrupted };
    IntentFault::new(code, Effect::DidNotHappen, format!("it was not run: {problem}")).into()
}
