//! The gate's answer (SINT §2.2).

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, Id, Label, Tier, Timestamp};

/// Whether a request may go ahead, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyDecision {
    /// The SINT schema that this follows.
    #[serde(rename = "$schema")]
    pub schema: Cow<'static, str>,
    pub decision_id: Id,
    pub request_id: Label,
    pub timestamp: Timestamp,
    pub decision: Verdict,
    pub tier: Tier,
    pub rationale: Rationale,
    pub execution_budget: ExecutionBudget,
    /// The event that records the decision. Null for a trial, and when the gate could not or did not record it singly.
    pub evidence: Option<Evidence>,
    /// The approval that the request waits for, or that ended its wait.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<Id>,
    /// With DEFER: how long to wait before asking again.
    #[serde(rename = "retryAfter_ms", default, skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
    /// This request was decided before. An ALLOW here is no second permission to act.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeat: bool,
    /// The action moves or pushes on something, so it must halt as soon as it cannot be supervised.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub physical: bool,
}

impl PolicyDecision {
    /// The value of `$schema`.
    pub const SCHEMA: &str = "https://schema.sint.gg/v1/policy-decision";
}

/// The four answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Verdict {
    /// Go ahead, within the budget.
    Allow,
    /// No.
    Block,
    /// Wait for a person.
    Escalate,
    /// Not now; ask again.
    Defer,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The grounds of a decision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rationale {
    /// The stable name of the check that decided.
    pub matched_rule: Cow<'static, str>,
    /// With BLOCK: the member of the request at fault.
    pub blocked_field: Option<String>,
    /// With ESCALATE: why a person is needed.
    pub escalation_reason: Option<String>,
    /// With BLOCK and DEFER: the cause and the remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Rationale {
    /// The grounds in words.
    pub fn explanation(&self) -> &str {
        self.message.as_deref().or(self.escalation_reason.as_deref()).unwrap_or(&self.matched_rule)
    }
}

/// The time that an allowed action has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecutionBudget {
    /// Zero unless the action is, or may yet be, allowed.
    #[serde(rename = "maxDuration_ms")]
    pub max_duration_ms: u64,
    /// Whether a stop or revocation ends the action: all but stop actions.
    pub interruptible: bool,
}

/// An event's place in the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Evidence {
    pub sequence_number: u64,
    pub event_hash: Digest,
}
