//! One action, from its decision to its outcome. Only a permit acts: it exists only once its ALLOW is on disk, and is
//! used once.

use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{Outcome, OutcomeStatus};
use countersign_protocol::{Action, Code, Label, Period, PolicyDecision, Problem, State, Timestamp, Verdict};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::follow::RETRY;
use crate::transport::is_passing;
use crate::{Mark, Supervisor};

/// Following the stream takes a connection, which an action that is over by then does without.
const FOLLOW_AFTER: Duration = Duration::from_millis(20);

/// How long one wait for people lasts, and for how long the gateway may be away meanwhile.
const POLL: Duration = Duration::from_secs(10);
const OUTAGE: Duration = Duration::from_secs(3600);

/// A clock can be set, and a machine can sleep, so a budget is looked at this often.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// How long the end of a request waits for a gateway that is lost.
const WHILE_LOST: Duration = Duration::from_secs(1);

const OUT_OF_TIME: &str = "its time budget has run out";

/// What a request came to. `A` is what was checked, for a caller that takes its action from the permit.
pub enum Gated<A = ()> {
    Allowed(Permit<A>),
    /// It waits for a person.
    Waiting(Ticket<A>),
    /// A BLOCK, a DEFER, or the repeat of an earlier request, which is never a second permit.
    Refused(Box<PolicyDecision>),
}

/// A request that waits for a person.
pub struct Ticket<A = ()>(Box<Open>, A);

/// The right to carry out one action, once.
pub struct Permit<A = ()>(Box<Open>, A, Option<Mark>);

/// An action under way.
pub struct Running<A = ()> {
    open: Box<Open>,
    action: A,
    began: Instant,
    deadline: Timestamp,
    told: watch::Receiver<Option<String>>,
    /// The supervisor's count of missed messages, when the action was last known to be allowed.
    checked_at: u64,
}

/// A request whose end is not on the record.
struct Open {
    supervisor: Arc<Supervisor>,
    decision: PolicyDecision,
    has_begun: bool,
    /// While there is one, dropping this withdraws the request.
    unsettled: Option<watch::Receiver<()>>,
}

impl<A> Gated<A> {
    pub(crate) fn new(supervisor: &Arc<Supervisor>, decision: PolicyDecision, mark: Option<Mark>, action: A) -> Self {
        if decision.repeat || matches!(decision.decision, Verdict::Block | Verdict::Defer) {
            return Self::Refused(decision.into());
        }
        let (supervisor, unsettled) = (supervisor.clone(), supervisor.hold_open());
        let open = Box::new(Open { supervisor, decision, has_begun: false, unsettled });
        match open.decision.decision {
            Verdict::Allow => Self::Allowed(Permit(open, action, mark)),
            _ => Self::Waiting(Ticket(open, action)),
        }
    }

    /// The present decision.
    pub fn decision(&self) -> &PolicyDecision {
        match self {
            Self::Allowed(Permit(open, ..)) | Self::Waiting(Ticket(open, _)) => &open.decision,
            Self::Refused(decision) => decision,
        }
    }
}

impl<A> Ticket<A> {
    /// The ESCALATE.
    pub fn decision(&self) -> &PolicyDecision {
        &self.0.decision
    }

    /// Waits up to `patience` for the people's answer.
    pub async fn wait(self, patience: Duration) -> Result<Gated<A>, Problem> {
        let decision = self.0.supervisor.transport.status(self.0.id(), patience).await?.decision;
        Ok(self.into_gated(decision))
    }

    /// Waits for the people's answer however long that takes, and through a restart of the gateway.
    pub async fn decided(self) -> Result<Gated<A>, Problem> {
        let (supervisor, mut heard_at) = (self.0.supervisor.clone(), Instant::now());
        loop {
            match supervisor.transport.status(self.0.id(), POLL).await {
                Ok(status) if status.state != State::Escalating => return Ok(self.into_gated(status.decision)),
                Ok(_) => heard_at = Instant::now(),
                Err(problem) if is_passing(&problem) && heard_at.elapsed() < OUTAGE => sleep(RETRY).await,
                Err(problem) => return Err(problem),
            }
            supervisor.keep_alive().await;
        }
    }

    /// Withdraws the request.
    pub async fn cancel(mut self) -> Result<State, Problem> {
        self.0.end(None).await
    }

    fn into_gated(self, decision: PolicyDecision) -> Gated<A> {
        let Self(mut open, action) = self;
        open.unsettled = None;
        open.supervisor.gated(decision, None, action)
    }
}

impl<A> Permit<A> {
    /// The ALLOW.
    pub fn decision(&self) -> &PolicyDecision {
        &self.0.decision
    }

    /// Uses the permit, unless a stop, a revocation or the end of its budget has come first. The error says which.
    pub async fn begin(self) -> Result<Running<A>, String> {
        self.begin_lasting(None).await
    }

    /// The same, for a velocity that will hold for `lasting` from now, however long ago it was allowed.
    pub async fn begin_lasting(self, lasting: Option<Period>) -> Result<Running<A>, String> {
        let Self(open, action, mark) = self;
        let (supervisor, budget) = (open.supervisor.clone(), open.decision.execution_budget);
        // It listens first, so that no word can fall between the look and the start.
        let (checked_at, told) =
            (*supervisor.missed.borrow(), supervisor.listen(open.id().clone(), open.decision.physical));
        let deadline = match mark.filter(|mark| supervisor.is_fresh(*mark)) {
            _ if !budget.interruptible => Timestamp::MAX,
            Some(mark) => mark.at + Period::millis(budget.max_duration_ms),
            None => {
                let now = supervisor.transport.now();
                let clearance = supervisor.transport.recheck(open.id(), lasting).await.map_err(|fault| fault.detail)?;
                clearance.objection.map_or(Ok(now + Period::millis(clearance.budget_ms)), Err)?
            }
        };
        if supervisor.transport.now() > deadline {
            return Err(OUT_OF_TIME.into());
        }
        let mut running = Running { open, action, began: Instant::now(), deadline, told, checked_at };
        running.objection().map_or(Ok(()), Err)?;
        running.open.has_begun = true;
        Ok(running)
    }
}

impl<A: AsRef<Action>> Running<A> {
    /// What was checked, and so what is to be done.
    pub fn action(&self) -> &Action {
        self.action.as_ref()
    }
}

impl<A> Running<A> {
    /// The ALLOW.
    pub fn decision(&self) -> &PolicyDecision {
        &self.open.decision
    }

    /// What is left of its time budget.
    pub fn time_left(&self) -> Duration {
        self.deadline.since(self.open.supervisor.transport.now()).into()
    }

    /// Why the action must halt, if the gateway has said so by now.
    pub fn objection(&self) -> Option<String> {
        self.told.borrow().clone().filter(|_| self.decision().execution_budget.interruptible)
    }

    /// Returns, with the reason, when the action must be halted: the gateway has ended it, its budget has run out, or
    /// the gateway can no longer be heard. Nothing is lost if this is dropped and called again.
    pub async fn halted(&mut self) -> String {
        let Self { open, began, deadline, told, checked_at, .. } = self;
        if !open.decision.execution_budget.interruptible {
            return std::future::pending().await;
        }
        tokio::select! {
            biased;
            Ok(why) = async { told.wait_for(Option::is_some).await.map(|why| why.clone()) } => why.unwrap_or_default(),
            why = open.runs_out(*began, *deadline) => why,
            why = open.fails_recheck(checked_at) => why,
        }
    }

    /// The same, for an action whose far side never says that it has halted. If it is physical, operators are told so.
    pub async fn halted_unconfirmed(&mut self, what: &str) -> String {
        let why = self.halted().await;
        if self.decision().physical {
            let (supervisor, what) = (self.open.supervisor.clone(), format!("{what} (request {})", self.open.id()));
            tokio::spawn(async move { supervisor.report_halt(&what, false).await });
        }
        why
    }

    /// Records how the action ended, and returns the request's state.
    pub async fn finish(mut self, outcome: Outcome) -> Result<State, Problem> {
        self.open.end(Some(outcome)).await
    }

    /// Records that the action was given up before its end, with its effect unknown.
    pub async fn cancel(mut self) -> Result<State, Problem> {
        self.open.end(None).await
    }

    /// Withdraws a request whose action was not started after all.
    pub fn abandon(mut self) {
        self.open.has_begun = false;
    }

    /// Leaves the request with no outcome, as a command is that the next of its stream has replaced.
    pub fn detach(mut self) {
        self.open.unsettled = None;
    }
}

impl Open {
    fn id(&self) -> &Label {
        &self.decision.request_id
    }

    /// Records an outcome, or else a withdrawal.
    async fn end(&mut self, outcome: Option<Outcome>) -> Result<State, Problem> {
        let (transport, id) = (self.supervisor.transport.clone(), self.id().clone());
        let call = async move {
            match outcome {
                Some(outcome) => transport.finish(&id, outcome).await,
                None => transport.cancel(&id).await,
            }
        };
        let lost = self.supervisor.condition.borrow().lost.clone();
        let state = match lost {
            None => call.await,
            // The call goes on, but whoever is to be told of the halt does not wait for it.
            Some(why) => {
                let answer = timeout(WHILE_LOST, tokio::spawn(call)).await.ok().and_then(Result::ok);
                answer.unwrap_or_else(|| Err(Problem::new(Code::Unavailable, why)))
            }
        };
        self.unsettled = None;
        state
    }

    async fn runs_out(&self, began: Instant, deadline: Timestamp) -> String {
        sleep_until(began + FOLLOW_AFTER).await;
        self.supervisor.start_following();
        loop {
            let (now, silence_ends) =
                (self.supervisor.transport.now(), self.supervisor.silence_ends(began, self.decision.physical));
            if now > deadline {
                return OUT_OF_TIME.into();
            }
            if Instant::now() >= silence_ends {
                return self.supervisor.loss();
            }
            let left = Duration::from(deadline.since(now)).min(LOOK_AGAIN) + Duration::from_millis(1);
            sleep_until(silence_ends.min(Instant::now() + left)).await;
        }
    }

    /// Asks the gate whenever the stream may have missed the action's end.
    async fn fails_recheck(&self, checked_at: &mut u64) -> String {
        let mut missed = self.supervisor.missed.subscribe();
        loop {
            let count = missed.wait_for(|count| count != checked_at).await.map(|count| *count).unwrap_or_default();
            match self.supervisor.transport.recheck(self.id(), None).await.map(|clearance| clearance.objection) {
                Ok(None) => *checked_at = count,
                Ok(Some(why)) => return why,
                Err(problem) if is_passing(&problem) && !self.decision.physical => sleep(RETRY).await,
                Err(problem) => return problem.detail,
            }
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.supervisor.stop_listening(self.id());
        // A destructor may run after the runtime has gone.
        let Some((unsettled, runtime)) = self.unsettled.take().zip(tokio::runtime::Handle::try_current().ok()) else {
            return;
        };
        let (transport, id) = (self.supervisor.transport.clone(), self.id().clone());
        let never_moved = self.decision.physical && !self.has_begun;
        runtime.spawn(async move {
            // Without an outcome, operators would be told that it may still be moving.
            if transport.cancel(&id).await.is_ok() && never_moved {
                let message = Some("it was never started".into());
                let _ = transport.finish(&id, Outcome { status: OutcomeStatus::Failed, message, result: None }).await;
            }
            drop(unsettled);
        });
    }
}
