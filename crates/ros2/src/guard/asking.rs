//! Asking the gate. Nothing is held for a person: an escalation is refused at once, and passes if sent again approved.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use countersign_bridge::{Gated, Permit, Running, Ticket};
use countersign_gate::{Effect, RequestStatus};
use countersign_protocol::{Code, Digest, Period, PolicyDecision, Problem, Verdict};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::Guard;
use crate::operation::{Kind, Operation};

/// After a person's no, the same is not put to them again for this long.
const REFUSAL_STANDS: Duration = Duration::from_secs(10);

/// An escalation that nobody has sent again for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// The gate can allow a moment before word comes that a stop was cleared.
const WORD_IS_DUE: Duration = Duration::from_millis(250);

/// Escalations, by the digest of their slot.
pub(super) type Waiting = HashMap<Digest, Escalated>;

pub(super) struct Escalated {
    ticket: Ticket,
    essence: Digest,
    seen_at: Instant,
    refused_at: Option<Instant>,
}

/// Why an operation did not go to the robot, with the remedy.
pub(crate) struct Refusal {
    pub(crate) message: String,
    /// The same operation may pass if it is sent again.
    #[cfg_attr(not(feature = "dds"), expect(dead_code, reason = "rosbridge clients try again by themselves"))]
    pub(crate) passing: bool,
    /// A stream that it falls in must halt.
    pub(crate) halts: bool,
}

impl Refusal {
    pub(super) fn passing(message: impl Into<String>) -> Self {
        Self { message: message.into(), passing: true, halts: true }
    }

    pub(crate) fn lasting(message: impl Into<String>) -> Self {
        Self { message: message.into(), passing: false, halts: true }
    }
}

impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self::lasting(message)
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::passing(problem.detail)
    }
}

impl Guard {
    pub(super) async fn ask(self: &Arc<Self>, operation: &Operation) -> Result<Running, Refusal> {
        if let Some(why) = &self.condition.borrow().gateway_lost {
            return Err(Refusal::passing(why));
        }
        let (request, slot) = (self.request(operation), Digest::of(operation.slot().as_bytes()));
        // The robot may have moved since the person looked, and then the gate is asked afresh.
        if operation.kind != Kind::Stop
            && let Some(approved) = self.follow_up(operation, &request, slot).await?
            && let Ok(running) = self.use_permit(operation, approved).await
        {
            return Ok(running);
        }
        match self.supervisor.ask(|| self.gateway.post("/v1/intercept", &request)).await? {
            Gated::Allowed(permit) => self.use_permit(operation, permit).await.map_err(Refusal::passing),
            Gated::Refused(decision) => Err(self.explain(operation, &decision)),
            Gated::Waiting(ticket) => {
                let (refusal, essence) =
                    (self.explain(operation, ticket.decision()), Digest::of(operation.essence().as_bytes()));
                let mut waiting = self.waiting.lock();
                waiting.retain(|_, other| other.seen_at.elapsed() < FORGET_AFTER);
                waiting.insert(slot, Escalated { ticket, essence, seen_at: Instant::now(), refused_at: None });
                Err(refusal)
            }
        }
    }

    pub(super) async fn would_allow(&self, operation: &Operation) -> bool {
        self.check(&self.request(operation)).await.is_ok_and(|decision| decision.decision == Verdict::Allow)
    }

    async fn use_permit(&self, operation: &Operation, permit: Permit) -> Result<Running, String> {
        let mut condition = self.condition.subscribe();
        let unbarred = condition.wait_for(|now| operation.kind == Kind::Stop || now.objection().is_none());
        drop(timeout(WORD_IS_DUE, unbarred).await);
        permit.begin_lasting(self.duration(operation).map(|lasting| Period::millis(lasting.as_millis() as u64))).await
    }

    /// Deals with an earlier escalation in the same slot. `None` means that the gate is to be asked afresh.
    async fn follow_up(
        self: &Arc<Self>,
        operation: &Operation,
        request: &Value,
        slot: Digest,
    ) -> Result<Option<Permit>, Refusal> {
        let request_of = |escalated: &Escalated| escalated.ticket.decision().request_id.clone();
        let Some(earlier) = self.waiting.lock().get(&slot).map(request_of) else { return Ok(None) };
        let RequestStatus { decision, effect, .. } = match self.supervisor.status(&earlier).await {
            Err(problem) if problem.code == Code::NotFound => {
                self.waiting.lock().remove(&slot);
                return Ok(None);
            }
            status => status?,
        };
        // Unrecorded, so a stream that waits neither fills the ledger nor asks a second time.
        let needs_person = self.check(request).await?.decision == Verdict::Escalate;
        let escalated = {
            let mut waiting = self.waiting.lock();
            let Some(escalated) = waiting.get_mut(&slot).filter(|now| request_of(now) == earlier) else {
                return Ok(None);
            };
            escalated.seen_at = Instant::now();
            let stands = decision.decision == Verdict::Escalate
                || (effect == Some(Effect::DidNotHappen)
                    && escalated.refused_at.get_or_insert_with(Instant::now).elapsed() < REFUSAL_STANDS);
            if stands {
                return if needs_person { Err(self.explain(operation, &decision)) } else { Ok(None) };
            }
            waiting.remove(&slot)
        };
        let Some(Escalated { ticket, essence, .. }) = escalated else { return Ok(None) };
        let is_wanted = needs_person && essence == Digest::of(operation.essence().as_bytes());
        Ok(match ticket.wait(Duration::ZERO).await? {
            Gated::Allowed(permit) if is_wanted => Some(permit),
            _ => None,
        })
    }

    async fn check(&self, request: &Value) -> Result<PolicyDecision, Problem> {
        self.gateway.post("/v1/check", request).await
    }

    fn request(&self, operation: &Operation) -> Value {
        operation.request(self.duration(operation))
    }

    fn duration(&self, operation: &Operation) -> Option<Duration> {
        match operation.kind {
            Kind::Velocity(_) | Kind::Stop => Some(self.settings.velocity_lasts(&operation.name)),
            Kind::Message | Kind::Pose | Kind::Subscription | Kind::Call | Kind::Goal => None,
        }
    }

    fn explain(&self, operation: &Operation, decision: &PolicyDecision) -> Refusal {
        let grounds = decision.rationale.explanation();
        match (decision.decision, decision.approval_id) {
            (Verdict::Escalate, Some(approval)) => {
                let lease = if matches!(operation.kind, Kind::Velocity(_)) { " --lease 1m" } else { "" };
                let setup = self.senses.lacking().map(|lacking| format!(". {lacking}")).unwrap_or_default();
                Refusal::passing(format!(
                    "waiting for a person, and not sent: {grounds}. Send it again once it is approved, in the console or \
                     with `countersign approvals approve {approval}{lease}`{setup}"
                ))
            }
            (Verdict::Defer, _) => {
                let fault = self.senses.fault().map(|fault| format!(" ({fault})")).unwrap_or_default();
                Refusal::passing(format!("not now: {grounds}{fault}"))
            }
            _ => Refusal::lasting(format!("blocked: {grounds}")),
        }
    }
}
