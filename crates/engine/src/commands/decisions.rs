//! Asking the gate, and following a request to its end.

use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{
    Answer, Assessment, Caller, Decided, Gate, Hints, Outcome, RequestStatus, SensorReport, Standing, Submission,
};
use countersign_ledger::Record;
use countersign_protocol::{Did, Label, PolicyDecision, Problem, SintRequest, State, cbor, json};
use tokio::time::{Instant, sleep};

use crate::engine::unavailable;
use crate::keys::fresh_id;
use crate::watchers::News;
use crate::workers::dispose;
use crate::{Engine, Share};

/// A budget that runs out sends no news, so those who wait on a running request look this often.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Whoever waits on a running request is told of a stop from the latch, if the gate has not answered by now.
const LATCH_PATIENCE: Duration = Duration::from_millis(50);

/// Larger parameters are not freed on whichever thread has them last.
const DISPOSE_BYTES: usize = 64 << 10;

impl Engine {
    /// The checks that need no state. For a large request this is the slow part, and it runs on the calling thread.
    pub fn prepare(
        &self,
        caller: &Caller,
        request: SintRequest,
        hints: Option<Arc<Hints>>,
    ) -> Result<Submission, Problem> {
        request.check_limits()?;
        let assessment = Assessment::new(self.policy(), caller.require_agent()?.clone(), request, hints)?;
        Ok(self.submission(assessment))
    }

    /// The same, on the threads of the caller's tree if it could take long.
    pub async fn prepare_fairly(
        &self,
        caller: &Arc<Caller>,
        request: SintRequest,
        hints: Option<Arc<Hints>>,
    ) -> Result<Submission, Problem> {
        if Assessment::is_quick(&self.policy(), caller.require_agent()?, &request) {
            return self.prepare(caller, request, hints);
        }
        let (engine, own) = (self.clone(), caller.clone());
        Share::heavy(caller).compute(move || engine.prepare(&own, request, hints)).await
    }

    /// Decides requests, in their order. The decisions are on disk when this returns.
    pub async fn decide(
        &self,
        caller: &Arc<Caller>,
        submissions: Vec<Submission>,
    ) -> Result<Vec<Result<PolicyDecision, Problem>>, Problem> {
        let answered = self.ask(caller, submissions).await?;
        let has_repeat = answered.iter().any(|(_, answer)| matches!(answer, Ok(Answer::Known(_))));
        let tell = |engine: &Self| answered.into_iter().map(|(one, answer)| engine.decision(&one, answer?)).collect();
        if !has_repeat {
            return Ok(tell(self));
        }
        // A repeat is answered from its event, which can be large.
        let engine = self.clone();
        Share::light(Some(caller)).compute(move || Ok(tell(&engine))).await
    }

    /// What the gate would say; it records nothing. An operator names a token or agent, or gets the policy's view alone.
    pub async fn check(&self, caller: &Arc<Caller>, request: SintRequest) -> Result<PolicyDecision, Problem> {
        self.check_with_hints(caller, request, None).await
    }

    /// The same, with what a bridge knows of the request.
    pub async fn check_with_hints(
        &self,
        caller: &Arc<Caller>,
        request: SintRequest,
        hints: Option<Arc<Hints>>,
    ) -> Result<PolicyDecision, Problem> {
        request.check_limits()?;
        let (engine, share) = (self.clone(), Share::heavy(caller));
        let authority = match caller.authority() {
            Some(own) => own.clone(),
            None => {
                caller.require_overseer()?;
                if request.token_ref.is_none() && request.agent_did.is_none() {
                    return share
                        .compute(move || {
                            Gate::trial_with_hints(engine.policy(), request, hints, engine.now(), fresh_id())
                        })
                        .await;
                }
                let (id, agent) = (request.token_id(), request.agent_did.clone());
                self.read(caller, move |gate, _| gate.authority_named(id, agent.as_ref())).await?
            }
        };
        let assess = move || Ok(engine.submission(Assessment::new(engine.policy(), authority, request, hints)?));
        self.examine(caller, share.compute(assess).await?, |turn, one| Ok(turn.gate.check(one.into_assessment()))).await
    }

    /// A request's state and present decision, waiting up to `wait` for it to leave the state `from`.
    pub async fn status(
        &self,
        caller: &Arc<Caller>,
        id: &Label,
        agent: Option<&Did>,
        from: State,
        wait: Duration,
    ) -> Result<RequestStatus, Problem> {
        let deadline = Instant::now() + wait;
        let look = async || {
            let (id, agent) = (id.clone(), agent.cloned());
            let standing =
                self.read_queued(caller, move |gate, caller| gate.standing(caller, &id, agent.as_ref())).await?;
            Ok::<_, Problem>((self.describe(&standing, None)?, standing.authority()))
        };
        let watched = match caller.authority() {
            None if !wait.is_zero() => Some(look().await?.1),
            own => own.cloned(),
        };
        let (mut news, mut status) = (self.shared.watchers.subscribe(watched.as_ref()), look().await?.0);
        while status.state == from && Instant::now() < deadline {
            let approval = status.decision.approval_id.filter(|_| from == State::Escalating);
            let until = if approval.is_some() { deadline } else { deadline.min(Instant::now() + LOOK_AGAIN) };
            let matters = |news: &News| match news {
                News::ApprovalClosed(closed) => Some(*closed) == approval,
                News::Halted(halted) => halted.request_id == *id,
                News::Stop(_) | News::Changed => true,
            };
            news.wait_for(until, matters).await;
            let is_stoppable = from.is_running() && status.decision.execution_budget.interruptible;
            let latched = async {
                loop {
                    sleep(LATCH_PATIENCE).await;
                    if let Some(stop) = watched.as_ref().and_then(|token| self.shared.latch.covering(token)) {
                        return stop;
                    }
                }
            };
            status = tokio::select! {
                biased;
                seen = look() => seen?.0,
                stop = latched, if is_stoppable => status.stopped_by(&stop),
            };
        }
        Ok(status)
    }

    /// Withdraws the caller's own request, waiting or running, and returns its state.
    pub async fn cancel(&self, caller: &Arc<Caller>, id: Label) -> Result<State, Problem> {
        self.write(caller, move |gate, caller| gate.cancel(caller, &id)).await
    }

    /// Records the outcome of the caller's own request, and returns its state.
    pub async fn finish(&self, caller: &Arc<Caller>, id: Label, mut outcome: Outcome) -> Result<State, Problem> {
        let mut result = None;
        if outcome.result.is_some() {
            let own_id = id.clone();
            let standing = self.read(caller, move |gate, caller| gate.standing(caller, &own_id, None)).await?;
            let is_large = outcome.result.as_ref().is_some_and(|result| json::is_large_value(result, DISPOSE_BYTES));
            let (engine, share) =
                (self.clone(), if is_large { Share::heavy(caller) } else { Share::light(Some(caller)) });
            // The decision's event can be large too, and reading it blocks.
            (result, outcome) = share
                .compute(move || {
                    let decided: Decided = cbor::decode(&engine.event_of(&standing)?.detail).map_err(unavailable)?;
                    let masked = decided.masked_members(&engine.policy());
                    Ok((outcome.recorded_result(&masked, &|secret| engine.shared.keys.mask(secret)), outcome))
                })
                .await?;
        }
        self.write(caller, move |gate, caller| gate.finish(caller, &id, &outcome, result)).await
    }

    /// Takes a sensor's reading. Running motion is checked against it, and rolled back if it may not go on.
    pub async fn report(&self, caller: &Arc<Caller>, report: SensorReport) -> Result<(), Problem> {
        self.write(caller, move |gate, caller| gate.report(caller, &report)).await
    }

    pub(crate) fn submission(&self, mut assessment: Assessment) -> Submission {
        if json::is_larger_than(&assessment.request().requested_action.parameters, DISPOSE_BYTES) {
            assessment.dispose_with(dispose);
        }
        assessment.submit(&|secret| self.shared.keys.mask(secret), || fresh_id().into())
    }

    pub(crate) fn decision(&self, submission: &Submission, answer: Answer) -> Result<PolicyDecision, Problem> {
        match answer {
            Answer::Decided(decision, _) => Ok(decision),
            Answer::Known(standing) => self.describe(&standing, Some(submission)).map(|status| status.decision),
        }
    }

    fn describe(&self, standing: &Standing, repeat: Option<&Submission>) -> Result<RequestStatus, Problem> {
        let record = self.event_of(standing)?;
        standing.status(&record.members().map_err(unavailable)?, &record.detail, record.evidence(), repeat)
    }

    pub(crate) fn event_of(&self, standing: &Standing) -> Result<Record, Problem> {
        self.event(standing.decided_at())
    }
}
