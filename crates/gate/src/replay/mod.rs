//! Deriving recorded decisions again, under the policy on the record or under another.
//!
//! The state is always the fold of what really happened. So each decision is judged alone: one that would have gone
//! otherwise does not change the history that later ones meet.

mod findings;
mod gaps;
mod hidden;

use std::sync::Arc;

use countersign_protocol::{EventHeader, Tier, Verdict, retention};

pub use findings::{Change, Replayed, Ruling, Unknown};

use self::findings::Findings;
use self::gaps::Gaps;
use crate::decide::Judgement;
use crate::fact::{Fact, Origin};
use crate::policy::{Policy, Tool};
use crate::{Assessment, Decided, Gate, event_types};

/// What a decision after the last yes says when its approvers were asked something else.
const CHANGED_MEANWHILE: &str = "circumstances_changed";

/// A gate that follows a ledger from its first event, and decides each request again before it folds the answer.
pub struct Replay {
    gate: Gate,
    other: Option<Arc<Policy>>,
    /// The other policy scores agents otherwise, so the scores on the record do not apply.
    rescores: bool,
    /// An approval and what it granted. The decision that follows them was made before they were folded.
    unfolded: Vec<(Origin, Fact)>,
    gaps: Gaps,
    findings: Findings,
}

impl Replay {
    /// With `other`, that policy stands in for each one on the record.
    pub fn new(other: Option<Arc<Policy>>) -> Self {
        let (gaps, findings) = Default::default();
        Self { gate: Gate::detached(), other, rescores: false, unfolded: Vec::new(), gaps, findings }
    }

    /// Takes the next event. If it is a decision and `examine` is set, it is derived again.
    pub fn push(&mut self, header: &EventHeader<&str>, detail: &[u8], examine: bool) -> Result<(), String> {
        let (origin, expected) = (self.gate.origin_of(header), self.gate.state.size + self.unfolded.len() as u64);
        if origin.seq != expected {
            return Err(format!("event {} stands where event {expected} belongs", origin.seq));
        }
        (self.gate.now, self.gate.wall) = (origin.at, origin.at);
        if retention::pruned_by(detail).is_some() {
            if examine && event_types::DECISIONS.contains(&header.event_type) {
                self.findings.count_unknown(Unknown::Pruned);
            }
            self.fold_unfolded()?;
            self.gaps.note_pruned(&mut self.gate, header.event_type, origin);
            self.gate.advance(origin);
            return Ok(());
        }
        let fact = Fact::decode(header.event_type, detail)
            .map_err(|error| format!("event {} cannot be read: {error}", origin.seq))?;
        let is_granted = matches!(fact, Fact::LeaseGranted(_) | Fact::GrantMade(_)) && !self.unfolded.is_empty();
        if is_granted || matches!(fact, Fact::Approved(_)) {
            self.unfolded.push((origin, fact));
            return Ok(());
        }
        self.rescore(origin);
        if let Some((verdict, decided)) = fact.decision().filter(|_| examine) {
            let was = Ruling { decision: verdict, tier: origin.tier, rule: decided.rationale.matched_rule.to_string() };
            match self.derive(origin, decided, &was) {
                Ok(now) => self.findings.count(origin.seq, &decided.tool, was, now),
                Err(unknown) => self.findings.count_unknown(unknown),
            }
        }
        self.fold_unfolded()?;
        self.fold(origin, fact)
    }

    /// What was found.
    pub fn finish(self) -> Replayed {
        self.findings.finish()
    }

    fn derive(&self, origin: Origin, decided: &Decided, was: &Ruling) -> Result<Ruling, Unknown> {
        let gate = &self.gate;
        // After the last yes nothing can be deferred, so there the same causes give a BLOCK.
        let could_not_decide =
            was.decision == Verdict::Defer || (was.decision == Verdict::Block && decided.approval_id.is_some());
        if could_not_decide && ["overload", "clock_behind"].contains(&&*was.rule) {
            return Err(Unknown::Circumstance);
        }
        let authority = origin.token.map(|token| gate.directory.authority(token).clone());
        let assessed =
            authority.and_then(|authority| Assessment::of_record(gate.policy.clone(), authority, decided).ok());
        let Some(mut assessment) = assessed else { return Ok(Ruling::refusal("no_such_request")) };
        if decided.masked && hidden::matters(gate, &assessment) {
            return Err(Unknown::Masked);
        }
        if self.gaps.matter(gate, &assessment, was, self.rescores) {
            return Err(Unknown::Pruned);
        }
        // A stop action is allowed without a look at the sensors, so their reading is not on its record.
        if decided.stop_action
            && !assessment.is_stop()
            && !gate.state.tree(assessment.authority.tree).sensors.is_empty()
        {
            return Err(Unknown::Circumstance);
        }
        let sensed = decided.sensed.clone();
        let for_conditions = || decided.sensed_before.as_deref().or(decided.sensed.as_ref()).cloned();
        let Some(id) = decided.approval_id.filter(|_| was.decision != Verdict::Escalate) else {
            let limits = gate.lease_limits(&assessment);
            gate.complete_given(&mut assessment, limits, for_conditions);
            return Ok(Ruling::of(&gate.judge_given(&assessment, || sensed)));
        };
        let Some(approval) = gate.state.approvals.get(&id) else { return Ok(Ruling::refusal("no_such_approval")) };
        gate.complete_given(&mut assessment, &approval.limits(), for_conditions);
        let judgement = gate.judge_approved(approval, &assessment, sensed).0;
        let decision = if judgement.verdict() == Verdict::Allow { Verdict::Allow } else { Verdict::Block };
        let now = Ruling { decision, ..Ruling::of(&judgement) };
        // Another policy would have put another question, which shows as a change to the escalation itself.
        let was_asked_otherwise = self.other.is_some() && [&now.rule, &was.rule].contains(&&CHANGED_MEANWHILE.into());
        Ok(if was_asked_otherwise { was.clone() } else { now })
    }

    fn fold_unfolded(&mut self) -> Result<(), String> {
        std::mem::take(&mut self.unfolded).into_iter().try_for_each(|(origin, fact)| self.fold(origin, fact))
    }

    fn fold(&mut self, origin: Origin, mut fact: Fact) -> Result<(), String> {
        self.gate.advance(origin);
        let mut policy = None;
        match &mut fact {
            Fact::PolicyLoaded(loaded) => {
                let recorded = || Policy::new(loaded.policy.clone()).map(Arc::new);
                let in_force = self.other.clone().map_or_else(recorded, Ok);
                let in_force =
                    in_force.map_err(|error| format!("the policy of event {} fails: {error}", origin.seq))?;
                self.rescores |= in_force.config().csml != loaded.policy.csml;
                loaded.policy = in_force.config().clone();
                // How full the memory of request ids was depends on when it was swept, which is not on the record.
                loaded.policy.gate.remembered_requests = usize::MAX;
                policy = Some(in_force);
            }
            Fact::Allowed(decided) if !decided.stop_action => {
                decided.begins.clone_from(&self.gate.policy.profile(Tool::from_key(&decided.tool)).begins);
                self.gaps.note_allowed(&self.gate, origin);
            }
            Fact::StateCarried(carried) => self.gaps.note_carried(&self.gate, origin, carried),
            Fact::ScoreUpdated(update) if self.rescores && update.reset_by.is_none() => return Ok(()),
            _ => {}
        }
        fact.fold(&mut self.gate, origin);
        self.gate.policy = policy.unwrap_or_else(|| self.gate.policy.clone());
        self.rescore(origin);
        self.gate.notices.clear();
        self.gate.take_journal();
        Ok(())
    }

    fn rescore(&mut self, origin: Origin) {
        if let Some((score, tuning)) =
            origin.token.filter(|_| self.rescores).and_then(|token| self.gate.score_of(token))
        {
            score.bring_up_to(origin.at, tuning);
        }
    }
}

impl Ruling {
    fn of(judgement: &Judgement) -> Self {
        let rule = judgement.course.rationale().matched_rule.into_owned();
        Self { decision: judgement.verdict(), tier: judgement.tier, rule }
    }

    /// For a record that no gate could have written.
    fn refusal(rule: &str) -> Self {
        Self { decision: Verdict::Block, tier: Tier::T0, rule: rule.into() }
    }
}

impl Fact {
    /// The gate's answer to a request, if this is one.
    pub(crate) fn decision(&self) -> Option<(Verdict, &Decided)> {
        match self {
            Self::Allowed(decided) => Some((Verdict::Allow, decided)),
            Self::Blocked(decided) => Some((Verdict::Block, decided)),
            Self::Escalated(decided) => Some((Verdict::Escalate, decided)),
            Self::Deferred(decided) => Some((Verdict::Defer, decided)),
            Self::Observed(observed) => Some((observed.verdict, &observed.decided)),
            _ => None,
        }
    }
}
