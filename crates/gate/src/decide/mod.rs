//! Deciding a request: the stateful step, which runs in one order.

mod judgement;
mod observe;
mod record;
mod throttle;

use countersign_protocol::{Period, PolicyDecision, Problem, Timestamp, Verdict};

pub(crate) use judgement::{Course, Judgement, SEQUENCE_PREFIX, Weighing};
pub(crate) use observe::Observed;
pub use record::Decided;
pub(crate) use record::{Escalation, ModelSwitch};
pub(crate) use throttle::{RefusalsCounted, Throttle};

use crate::fact::Fact;
use crate::gate::About;
use crate::{Assessment, Caller, Gate, Refusal, Standing, Submission};

/// How far a request's timestamp may be from the gateway's clock.
pub(crate) const MAX_SKEW: Period = Period::seconds(60);

/// What came of asking.
#[expect(
    clippy::large_enum_variant,
    reason = "the large one is the common one, and boxing it would cost every decision"
)]
pub enum Answer {
    /// A new decision, with the sequence number of its event if it has one of its own.
    Decided(PolicyDecision, Option<u64>),
    /// The request id is known, and nothing was recorded.
    Known(Standing),
}

impl Gate {
    /// Decides a request and records the decision.
    pub fn decide(&mut self, caller: &Caller, submission: &mut Submission) -> Result<Answer, Problem> {
        self.complete(&mut submission.assessment);
        let assessment = &submission.assessment;
        let token = assessment.authority.index;
        if let Some(standing) = self.standing_by_fingerprint(token, submission.id_fingerprint) {
            return Ok(Answer::Known(standing));
        }
        self.check_timestamp(assessment.request.timestamp)?;
        let judgement = self.judge(assessment);
        let about = About::token(token, judgement.tier).by(Some(caller));
        let (verdict, tier, ends) = (judgement.verdict(), judgement.tier, judgement.ends);
        let decided = self.ruling(submission, judgement);
        let decision = decided.to_decision(verdict, tier, self.now);
        if matches!(verdict, Verdict::Block | Verdict::Defer)
            && !self.may_record_refusal(token, verdict == Verdict::Defer, decided.scored)
        {
            return Ok(Answer::Decided(decision, None));
        }
        if let Some(cover) = ends {
            self.end_cover(about, cover, "the request needs a person for a reason that its approver did not see");
        }
        self.note_model_switch(about, token, &decided);
        let seq = self.record(about, Fact::of_decision(verdict, decided));
        self.keep_motion(seq, assessment, Vec::new());
        self.report_score(self.state.holding(token).score);
        Ok(Answer::Decided(decision, Some(seq)))
    }

    /// What the gate would say. It records nothing and grants nothing.
    pub fn check(&mut self, mut assessment: Assessment) -> PolicyDecision {
        self.complete(&mut assessment);
        let judgement = self.judge(&assessment);
        let id = self.fresh_id();
        self.unrecorded(&assessment, assessment.request.request_id.clone().unwrap_or_else(|| id.into()), id, judgement)
    }

    /// Whether deciding a request now would put it to a person. It must have no [costly inputs](Self::costly_inputs).
    pub fn would_escalate(&self, submission: &mut Submission) -> bool {
        self.complete(&mut submission.assessment);
        self.judge(&submission.assessment).verdict() == Verdict::Escalate
    }

    /// The answer when nothing can be recorded: a stop action is allowed, an e-stop still blocks, and the rest get `refusal`.
    pub fn decide_without_ledger(&mut self, submission: &Submission, refusal: Refusal) -> PolicyDecision {
        let assessment = &submission.assessment;
        let refusal = self.check_not_stopped(assessment.authority.index).err().unwrap_or(refusal);
        let judgement =
            if assessment.is_stop() { self.judge(assessment) } else { Judgement::refuse(assessment, refusal) };
        let id = self.fresh_id();
        self.unrecorded(assessment, submission.request_id.clone(), id, judgement)
    }

    fn check_timestamp(&self, sent: Option<Timestamp>) -> Result<(), Problem> {
        // With the clock set back the request is deferred, and its sender's clock may well be the right one.
        let now = self.now;
        match sent.filter(|sent| now.since(*sent).max(sent.since(now)) > MAX_SKEW && !self.is_clock_behind()) {
            Some(sent) => {
                Err(Problem::invalid("timestamp", format!("{sent} is more than 60 s from the gateway's clock, {now}")))
            }
            None => Ok(()),
        }
    }

    fn note_model_switch(&mut self, about: About, token: usize, decided: &Decided) {
        let known = &self.state.agent(self.state.holding(token).agent).backend;
        if let Some((from, to)) = known.as_ref().zip(decided.backend.as_ref()).filter(|(from, to)| from != to) {
            self.record(about, Fact::ModelSwitched(ModelSwitch { from: from.clone(), to: to.clone() }));
        }
    }
}
