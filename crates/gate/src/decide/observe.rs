//! A trial run: what the gate would decide, on the record. Nothing is granted, asked or scored.

use countersign_protocol::{PolicyDecision, Problem, Verdict};
use serde::{Deserialize, Serialize};

use crate::fact::Fact;
use crate::gate::About;
use crate::{Caller, Decided, Gate, Submission};

#[derive(Serialize, Deserialize)]
pub(crate) struct Observed {
    pub(crate) verdict: Verdict,
    #[serde(flatten)]
    pub(crate) decided: Decided,
}

impl Gate {
    /// Records what a request would be told. Returns that, with its event if it has one of its own.
    pub fn observe(
        &mut self,
        caller: &Caller,
        submission: &mut Submission,
    ) -> Result<(PolicyDecision, Option<u64>), Problem> {
        self.complete(&mut submission.assessment);
        let (assessment, authority) = (&submission.assessment, &submission.assessment.authority);
        self.check_timestamp(assessment.request.timestamp)?;
        let judgement = self.judge(assessment);
        let (verdict, tier) = (judgement.verdict(), judgement.tier);
        let ruling = self.ruling(submission, judgement);
        let decided = Decided { budget_ms: 0, approval_id: None, escalation: None, scored: false, ..ruling };
        let decision = decided.to_decision(verdict, tier, self.now);
        // Observing uses up nothing, so it must not let a token write more than its limits would.
        let is_limited = self.check_alive(authority).and(self.check_not_stopped(authority.index)).is_err()
            || authority
                .chain()
                .map(|link| &link.token.extensions)
                .any(|limits| limits.rate_limit.is_some() || limits.max_uses.is_some());
        if is_limited && !self.may_record_refusal(authority.index, true, false) {
            return Ok((decision, None));
        }
        let about = About::token(authority.index, tier).by(Some(caller));
        Ok((decision, Some(self.record(about, Fact::Observed(Observed { verdict, decided })))))
    }
}
