//! A decision as the ledger holds it, and its fold.

use std::ops::Not;
use std::sync::Arc;

use countersign_protocol::cbor::Raw;
use countersign_protocol::{
    Digest, ExecutionBudget, Id, Input, Label, Period, PolicyDecision, Rationale, State, Tier, Timestamp, Verdict,
};
use serde::{Deserialize, Serialize};

use super::{Course, Judgement, MAX_SKEW};
use crate::approvals::{Approval, ApprovalStatus};
use crate::assessment::{RULE_PREFIX, fingerprint};
use crate::csml::Sample;
use crate::fact::{Fact, Origin};
use crate::memory::Memo;
use crate::policy::{Panel, Policy, Profile, Tool};
use crate::refusal::Reason;
use crate::requests::ALLOW_LIFETIME;
use crate::sensors::Sensed;
use crate::state::push_bounded;
use crate::{Assessment, Gate, Hints, Refusal, Submission};

/// How many of a tree's latest allowed requests a stop can name one by one.
const NAMED_ROLLBACKS: usize = 256;

/// The detail of an event that decides a request. With the policy on the record, it is enough to derive the decision
/// again; and it is all that the fold needs, so the state does not depend on how a later version would decide.
// The fields stand in canonical order, which spares the encoder a sort.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decided {
    /// The name, then any topic and action, with line breaks between.
    pub(crate) tool: Arc<str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) hints: Option<Arc<Hints>>,
    /// The classes that begin a forbidden sequence.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) begins: Vec<Label>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) masked: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) prompt: Option<Label>,
    /// It counts towards the agent's score.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) scored: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sensed: Option<Sensed>,
    /// The request's own timestamp.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sent_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) backend: Option<Label>,
    /// `requestedAction` and `contextSnapshot`.
    pub(crate) request: Raw,
    /// With an approved ALLOW: the reasons that its approvers saw.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) accepted: Vec<std::borrow::Cow<'static, str>>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) physical: bool,
    #[serde(rename = "budget_ms")]
    pub(crate) budget_ms: u64,
    /// The approval whose lease or standing grant allowed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) covered_by: Option<Id>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) overspeed: Option<f64>,
    pub(crate) rationale: Rationale,
    pub(crate) request_id: Label,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) approval_id: Option<Id>,
    pub(crate) decision_id: Id,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) escalation: Option<Box<Escalation>>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) stop_action: bool,
    /// The reading that its conditions were evaluated on, if another came meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sensed_before: Option<Box<Sensed>>,
    #[serde(rename = "retryAfter_ms", default, skip_serializing_if = "Option::is_none")]
    pub(crate) retry_after_ms: Option<u64>,
}

/// What approvers are asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Escalation {
    pub(crate) reasons: Vec<Reason>,
    pub(crate) panel: Panel,
    pub(crate) leasable: bool,
    pub(crate) expires_at: Timestamp,
    /// What a vote signs: SHA-256 of the canonical CBOR of `[approvalId, tokenRef, requestId, request]`.
    pub(crate) digest: Digest,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ModelSwitch {
    pub(super) from: Label,
    pub(super) to: Label,
}

impl Decided {
    /// What `policy` masks in this tool's parameters and results, beyond the usual secrets.
    pub fn masked_members(&self, policy: &Policy) -> Vec<String> {
        policy.profile(Tool::from_key(&self.tool)).mask.clone()
    }

    /// The decision as its agent is told it, but for its evidence.
    pub(crate) fn to_decision(&self, decision: Verdict, tier: Tier, timestamp: Timestamp) -> PolicyDecision {
        PolicyDecision {
            schema: PolicyDecision::SCHEMA.into(),
            decision_id: self.decision_id,
            request_id: self.request_id.clone(),
            timestamp,
            decision,
            tier,
            rationale: self.rationale.clone(),
            execution_budget: ExecutionBudget { max_duration_ms: self.budget_ms, interruptible: !self.stop_action },
            evidence: None,
            approval_id: self.approval_id,
            retry_after_ms: self.retry_after_ms,
            repeat: false,
            physical: self.physical,
        }
    }

    /// A later decision on the same request: a BLOCK.
    pub(crate) fn overturned(&self, decision_id: Id, refusal: Refusal) -> Self {
        let (rationale, scored) = (refusal.into_grounds().rationale, false);
        Self {
            decision_id,
            rationale,
            scored,
            budget_ms: 0,
            escalation: None,
            sensed: None,
            sensed_before: None,
            ..self.clone()
        }
    }
}

impl Fact {
    pub(crate) fn of_decision(verdict: Verdict, decided: Decided) -> Self {
        match verdict {
            Verdict::Allow => Self::Allowed(decided),
            Verdict::Block => Self::Blocked(decided),
            Verdict::Escalate => Self::Escalated(decided),
            Verdict::Defer => Self::Deferred(decided),
        }
    }
}

impl Course {
    pub(crate) fn rationale(&self) -> Rationale {
        match self {
            Self::Allow(rule, _) => Rationale { matched_rule: (*rule).into(), ..Rationale::default() },
            Self::Refuse(refusal) => refusal.clone().into_grounds().rationale,
            Self::Escalate { reasons, .. } => {
                let gravest = reasons.iter().rev().max_by_key(|reason| reason.tier).map_or("", |reason| &reason.code);
                let messages: Vec<_> = reasons.iter().map(|reason| reason.message.as_str()).collect();
                let matched_rule = gravest.strip_prefix(RULE_PREFIX).unwrap_or(gravest).to_owned().into();
                Rationale { matched_rule, escalation_reason: Some(messages.join("; ")), ..Rationale::default() }
            }
        }
    }
}

impl Gate {
    /// The record of a judgement.
    pub(crate) fn ruling(&mut self, submission: &Submission, judgement: Judgement) -> Decided {
        let Submission { assessment, request_id, recorded, masked, .. } = submission;
        let context = assessment.request.context_snapshot.as_ref();
        let present = judgement.sensed.as_ref().map(Sensed::context);
        let sensed_before = assessment.evaluation.sensed.as_ref().filter(|used| Some(used.context()) != present);
        let sensed_before = sensed_before.cloned().map(Box::new);
        let mut decided = Decided {
            tool: assessment.profile.key.clone(),
            hints: assessment.hints.clone(),
            begins: Vec::new(),
            masked: *masked,
            prompt: context.and_then(|context| context.prompt_id.clone()),
            scored: false,
            sensed: judgement.sensed,
            sent_at: assessment.request.timestamp,
            backend: context.and_then(|context| context.model_backend.clone()),
            request: recorded.clone(),
            physical: assessment.is_physical(),
            budget_ms: self.budget_ms(assessment, &judgement.course),
            accepted: Vec::new(),
            covered_by: None,
            overspeed: None,
            rationale: judgement.course.rationale(),
            request_id: request_id.clone(),
            approval_id: None,
            decision_id: self.fresh_id(),
            escalation: None,
            stop_action: false,
            sensed_before,
            retry_after_ms: None,
        };
        match judgement.course {
            Course::Allow(_, covered_by) => {
                (decided.stop_action, decided.scored) = (assessment.is_stop(), !assessment.is_stop());
                (decided.covered_by, decided.begins) = (covered_by, assessment.profile.begins.clone());
            }
            Course::Refuse(refusal) => {
                let grounds = refusal.into_grounds();
                (decided.scored, decided.overspeed) = (grounds.scored, grounds.overspeed);
                decided.retry_after_ms = grounds.retry_after.map(Period::as_millis);
            }
            Course::Escalate { reasons, panel, leasable } => {
                let (id, tuning) = (submission.approval_id.unwrap_or_else(|| self.fresh_id()), &self.state.tuning);
                let urgent = decided.physical && judgement.tier == Tier::T3;
                let timeout = panel.timeout.unwrap_or(if urgent {
                    tuning.physical_approval_timeout
                } else {
                    tuning.approval_timeout
                });
                let digest = Digest::of_value(&(id, assessment.authority.token.token_id, request_id, recorded));
                decided.approval_id = Some(id);
                decided.escalation =
                    Some(Box::new(Escalation { reasons, panel, leasable, expires_at: self.now + timeout, digest }));
            }
        }
        decided
    }

    /// A judgement as a decision with no event behind it.
    pub(super) fn unrecorded(
        &self,
        assessment: &Assessment,
        request_id: Label,
        id: Id,
        judgement: Judgement,
    ) -> PolicyDecision {
        let max_duration_ms = self.budget_ms(assessment, &judgement.course);
        let budget = ExecutionBudget { max_duration_ms, interruptible: !assessment.is_stop() };
        PolicyDecision { physical: assessment.is_physical(), ..judgement.unrecorded(request_id, id, self.now, budget) }
    }

    fn budget_ms(&self, assessment: &Assessment, course: &Course) -> u64 {
        let (false, Ok(expiry)) = (matches!(course, Course::Refuse(_)), self.check_alive(&assessment.authority)) else {
            return 0;
        };
        let asked = assessment
            .action()
            .estimated_physical_impact
            .as_ref()
            .and_then(|impact| u64::try_from(impact.duration_ms?).ok());
        let approved = matches!(course, Course::Allow("human_approved", _));
        let to_claim = assessment.hints.as_ref().and_then(|hints| hints.claim_within).filter(|_| approved);
        let longest = assessment.profile.max_duration.as_millis() + to_claim.map_or(0, Period::as_millis);
        let longest = longest.min(expiry.since(self.now).as_millis());
        // A command that waited is not sent; its sender has this long to send it afresh.
        let to_resend =
            if approved && crate::ros::is_stream(&assessment.profile.key) { ALLOW_LIFETIME.as_millis() } else { 0 };
        asked.filter(|&asked| asked > 0).map_or(longest, |asked| asked.saturating_add(to_resend).min(longest))
    }

    pub(crate) fn fold_allowed(&mut self, origin: Origin, decided: Decided) {
        let Some(token) = origin.token else { return };
        let from = if decided.approval_id.is_some() {
            State::Escalating.step(Input::Approved)
        } else {
            evaluated(Input::Allow)
        };
        let observes = origin.tier == Tier::T0 && !decided.physical;
        let onwards: &[Input] =
            if observes { &[Input::PlanReady] } else { &[Input::PlanReady, Input::SensorsNominal, Input::Armed] };
        self.settle(origin, &decided, from.and_then(|state| state.run(onwards)), Some(ApprovalStatus::Approved));
        if decided.stop_action {
            return;
        }
        if decided.physical {
            self.list_action(token, origin, &decided);
        }
        let mut link = Some(token);
        while let Some(holding) = link.map(|link| self.state.holding_mut(link)) {
            holding.uses += 1;
            if let Some(limit) = holding.token.extensions.rate_limit {
                holding.calls.add(limit, origin.at);
            }
            link = holding.parent;
        }
        let holding = self.state.holding_mut(token);
        holding.last_allowed = Some(origin.seq);
        let (agent, tree, window) = (holding.agent, holding.tree, self.state.tuning.novelty_window.into());
        push_bounded(&mut self.state.agent_mut(agent).familiar, Profile::fingerprint(&decided.tool), window);
        let tree = self.state.tree_mut(tree);
        tree.first_steps.extend(decided.begins.into_iter().map(|class| (class, origin.at)));
        push_bounded(&mut tree.allowed, (decided.request_id, token), NAMED_ROLLBACKS);
    }

    pub(crate) fn fold_refused(&mut self, origin: Origin, decided: Decided) {
        let state = if decided.approval_id.is_some() {
            State::Escalating.run(&[Input::Approved, Input::Abort])
        } else {
            evaluated(Input::Block)
        };
        self.settle(origin, &decided, state, Some(ApprovalStatus::Approved));
    }

    pub(crate) fn fold_escalated(&mut self, origin: Origin, decided: Decided) {
        self.settle(origin, &decided, evaluated(Input::Escalate), None);
        if let Some(approval) = Approval::new(origin, decided) {
            let tree = self.state.holding(approval.token).tree;
            self.state.tree_mut(tree).waiting += 1;
            self.state.approvals.insert(approval.id, approval);
        }
    }

    pub(crate) fn fold_denied(&mut self, origin: Origin, decided: Decided) {
        self.settle(origin, &decided, State::Escalating.step(Input::Denied), Some(ApprovalStatus::Denied));
    }

    pub(crate) fn fold_timed_out(&mut self, origin: Origin, decided: Decided) {
        self.settle(origin, &decided, State::Escalating.step(Input::TimedOut), Some(ApprovalStatus::Expired));
    }

    pub(crate) fn fold_withdrawn(&mut self, origin: Origin, decided: Decided) {
        let stopped = origin.token.is_some_and(|token| self.state.holding(token).stopped_by.is_some());
        self.settle(
            origin,
            &decided,
            State::Escalating.step(if stopped { Input::EStop } else { Input::Abort }),
            Some(ApprovalStatus::Withdrawn),
        );
    }

    /// What every decision does: it is remembered and scored, and it ends the approval that led to it.
    fn settle(&mut self, origin: Origin, decided: &Decided, state: Option<State>, closes: Option<ApprovalStatus>) {
        let Some(token) = origin.token else { return };
        let state = state.unwrap_or(State::Failed);
        let deadline = match &decided.escalation {
            Some(escalation) => escalation.expires_at,
            None => origin.at + Period::millis(decided.budget_ms),
        };
        let forget_at = deadline.max(decided.sent_at.unwrap_or_default().min(origin.at + MAX_SKEW)) + MAX_SKEW;
        let memo = Memo {
            token,
            seq: origin.seq,
            tier: origin.tier,
            state,
            stop_action: decided.stop_action,
            reported: false,
            deadline,
            forget_at,
        };
        self.remember(fingerprint(&decided.request_id), memo);
        if let Some((id, status)) = decided.approval_id.zip(closes) {
            self.close_approval(id, status);
        }
        if decided.backend.is_some() {
            let agent = self.state.holding(token).agent;
            self.state.agent_mut(agent).backend.clone_from(&decided.backend);
        }
        let refused_by_person = matches!(closes, Some(ApprovalStatus::Denied | ApprovalStatus::Expired));
        if let Some((score, tuning)) = self.score_of(token).filter(|_| decided.scored || refused_by_person) {
            let blocked = state == State::Failed && !refused_by_person;
            score.observe(
                origin,
                Sample {
                    prompt: decided.prompt.as_ref(),
                    streamed: crate::ros::is_stream(&decided.tool),
                    blocked,
                    overspeed: decided.overspeed,
                    refused_by_person,
                },
                tuning,
            );
        }
    }
}

impl Judgement {
    fn unrecorded(
        self,
        request_id: Label,
        decision_id: Id,
        timestamp: Timestamp,
        execution_budget: ExecutionBudget,
    ) -> PolicyDecision {
        let (decision, rationale) = (self.verdict(), self.course.rationale());
        let retry_after =
            if let Course::Refuse(refusal) = self.course { refusal.into_grounds().retry_after } else { None };
        PolicyDecision {
            schema: PolicyDecision::SCHEMA.into(),
            decision_id,
            request_id,
            timestamp,
            decision,
            tier: self.tier,
            rationale,
            execution_budget,
            evidence: None,
            approval_id: None,
            retry_after_ms: retry_after.map(Period::as_millis),
            repeat: false,
            physical: false,
        }
    }
}

impl Submission {
    /// A DEFER for a request that never reached the gate.
    pub fn defer(&self, refusal: Refusal, id: Id, now: Timestamp) -> PolicyDecision {
        let budget = ExecutionBudget { max_duration_ms: 0, interruptible: true };
        Judgement::refuse(&self.assessment, refusal).unrecorded(self.request_id.clone(), id, now, budget)
    }
}

/// The state that the policy's verdict leads a new request to.
fn evaluated(verdict: Input) -> Option<State> {
    State::Idle.run(&[Input::Request, Input::TokenValid, verdict])
}
