//! The two things that a check can find: a refusal, or a reason to ask a person.

use std::borrow::Cow;

use countersign_protocol::{Period, Rationale, Tier, Verdict};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A BLOCK or a DEFER, with its grounds.
#[derive(Clone, Debug)]
pub struct Refusal(Box<Grounds>);

#[derive(Clone, Debug)]
pub(crate) struct Grounds {
    pub(crate) rationale: Rationale,
    pub(crate) retry_after: Option<Period>,
    /// Requested ÷ limit, if a speed was over its limit.
    pub(crate) overspeed: Option<f64>,
    /// Whether the agent's conduct is the cause, so that its score should show it.
    pub(crate) scored: bool,
}

impl Refusal {
    /// A BLOCK for what the request asks, naming the member at fault.
    pub(crate) fn block(rule: impl Into<Cow<'static, str>>, field: impl ToString, message: impl Into<String>) -> Self {
        let mut refusal = Self::circumstance(rule, message);
        refusal.0.rationale.blocked_field = Some(field.to_string());
        refusal.0.scored = true;
        refusal
    }

    /// A BLOCK that the request's content did not cause, such as a stop.
    pub(crate) fn circumstance(rule: impl Into<Cow<'static, str>>, message: impl Into<String>) -> Self {
        let rationale = Rationale { matched_rule: rule.into(), message: Some(message.into()), ..Rationale::default() };
        Self(Box::new(Grounds { rationale, retry_after: None, overspeed: None, scored: false }))
    }

    /// A DEFER.
    pub fn defer(rule: &'static str, retry_after: Period, message: impl Into<String>) -> Self {
        let mut refusal = Self::circumstance(rule, message);
        refusal.0.retry_after = Some(retry_after.max(Period::millis(1)));
        refusal
    }

    pub(crate) fn at(mut self, field: &str) -> Self {
        self.0.rationale.blocked_field = Some(field.into());
        self
    }

    pub(crate) fn overspeed(mut self, ratio: f64) -> Self {
        // Capped, since a limit of zero gives infinity, which JSON cannot hold.
        self.0.overspeed = Some(ratio.min(1e6));
        self
    }

    pub(crate) fn rule(&self) -> &str {
        &self.0.rationale.matched_rule
    }

    pub(crate) fn verdict(&self) -> Verdict {
        if self.0.retry_after.is_some() { Verdict::Defer } else { Verdict::Block }
    }

    pub(crate) fn into_message(self) -> String {
        self.0.rationale.message.unwrap_or_default()
    }

    pub(crate) fn into_grounds(self) -> Grounds {
        *self.0
    }
}

/// Why a request needs a person.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    /// A stable name. A lease covers the codes that its approver saw.
    pub code: Cow<'static, str>,
    pub tier: Tier,
    pub message: String,
}

/// The running maximum of SINT §4, with the terms that reached a person's tier.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tiering {
    pub(crate) tier: Tier,
    pub(crate) reasons: Vec<Reason>,
}

impl Tiering {
    /// Adds a term. Its words are made only if someone will read them.
    pub(crate) fn raise<C: Into<Cow<'static, str>>>(&mut self, tier: Tier, explain: impl FnOnce() -> (C, String)) {
        self.tier = self.tier.max(tier);
        if tier.escalates() {
            let (code, message) = explain();
            let code = code.into();
            if self.reasons.iter().all(|reason| reason.code != code) {
                self.reasons.push(Reason { code, tier, message });
            }
        }
    }
}
