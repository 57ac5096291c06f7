//! What a bridge knows about a request that the request itself does not say.

use countersign_protocol::sip::Priority;
use countersign_protocol::{Code, Digest, Label, Period, Problem, Tier};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::policy::{LONGEST, Policy};
use crate::{Authority, Reason};

/// Starts each name that a bridge gives over HTTP, so that it cannot pass for one of the gate's own.
const BRIDGE_PREFIX: &str = "bridge:";

const MAX_REASONS: usize = 16;
const MAX_TEXT_BYTES: usize = 4096;

/// A bridge's knowledge of a tool. It is recorded with the decision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Hints {
    /// The tool's tier, unless the configuration gives it one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_tier: Option<Tier>,
    /// How long an approval waits, unless the configuration says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval_timeout: Option<Period>,
    /// How long the action may take, unless the tool's entries say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_duration: Option<Period>,
    /// How long an approved request may wait to be taken up. It is added to the budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_within: Option<Period>,
    /// The digest of the tool's definition. A standing grant ends when it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub definition: Option<Digest>,
    /// Terms of the tier that no configuration lowers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<Reason>,
    /// The start of each path in the parameters that passes through a symbolic link, up to its last link.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<String>,
    /// The bridge has found that the request must not run. The gate blocks it, on the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objection: Option<Objection>,
    /// The intent that the request serves. It has no part in the decision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intent: Option<IntentBrief>,
}

impl Hints {
    /// A list of links that is this long may be incomplete.
    pub const MAX_LINKS: usize = 16;

    /// Admits hints that came from outside the gateway. Unless their token is a trusted bridge's, they can only tighten.
    pub fn admit(mut self, authority: &Authority, policy: &Policy) -> Result<Self, Problem> {
        self.check_limits()?;
        let usual = &policy.config().gate;
        let shortest_wait = usual.approval_timeout.min(usual.physical_approval_timeout);
        let loosening = [
            ("approvalTimeout", self.approval_timeout > Some(shortest_wait)),
            ("maxDuration", self.max_duration > Some(usual.max_duration)),
            ("claimWithin", self.claim_within.is_some()),
            ("definition", self.definition.is_some()),
        ];
        let loosening = loosening.into_iter().find(|(_, loosens)| *loosens);
        if let Some((member, _)) = loosening.filter(|_| !authority.token.extensions.trusted_bridge) {
            let fault = "it would loosen the policy, which takes a token with extensions.trustedBridge";
            return Err(Problem::at(Code::Forbidden, format!("hints.{member}"), fault));
        }
        self.reasons.iter_mut().for_each(|reason| reason.code.to_mut().insert_str(0, BRIDGE_PREFIX));
        self.objection.iter_mut().for_each(|objection| objection.rule.insert_str(0, BRIDGE_PREFIX));
        Ok(self)
    }

    fn check_limits(&self) -> Result<(), Problem> {
        let objection = self.objection.iter();
        let mut names = self.reasons.iter().map(|reason| &*reason.code).chain(objection.clone().map(|it| &*it.rule));
        let messages = self.reasons.iter().map(|reason| &reason.message).chain(objection.clone().map(|it| &it.message));
        let mut texts = messages.chain(objection.flat_map(|it| &it.field)).chain(&self.links);
        let mut periods = [self.approval_timeout, self.max_duration, self.claim_within].into_iter().flatten();
        let fault = if self.intent.is_some() {
            "only the gateway's own broker gives `intent`".into()
        } else if self.reasons.len() > MAX_REASONS || self.links.len() > Self::MAX_LINKS {
            format!("the limits are {MAX_REASONS} reasons and {} links", Self::MAX_LINKS)
        } else if names.any(|name| name.parse::<Label>().is_err()) {
            "a reason's code and an objection's rule must be short, visible names".into()
        } else if texts.any(|text| text.len() > MAX_TEXT_BYTES) {
            format!("the limit is {MAX_TEXT_BYTES} bytes for each text")
        } else if periods.any(|period| !(Period::millis(1)..=LONGEST).contains(&period)) {
            "each length of time must be from 1ms to 7d".into()
        } else {
            return Ok(());
        };
        Err(Problem::invalid("hints", fault))
    }

    /// Whether a path may pass through a link that is inside `folder`, and so leave it.
    pub(crate) fn has_link_in(&self, folder: &str) -> bool {
        let inside =
            |link: &String| link.strip_prefix(folder.trim_end_matches('/')).is_some_and(|rest| rest.starts_with('/'));
        self.links.len() >= Self::MAX_LINKS || self.links.iter().any(inside)
    }
}

/// A bridge's grounds for a BLOCK.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Objection {
    /// The decision's `matchedRule`.
    pub rule: String,
    /// The member at fault. Without one the agent's conduct is not the cause, and its score is not touched.
    pub field: Option<String>,
    pub message: String,
}

/// What approvers are shown of an intent. All but `responders` is the agent's own words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IntentBrief {
    pub intent_id: String,
    pub name: String,
    pub summary: String,
    pub success_criteria: Vec<String>,
    pub priority: Priority,
    /// Who gets the parameters, and at what price, if peers or a room are asked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub responders: Vec<String>,
}
