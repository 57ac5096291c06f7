//! The capability token (SINT §1).

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Did, Digest, Geofence, Id, Label, Magnitude, PublicKey, Signature, SigningKey, Tier, Timestamp};
use crate::{Problem, cbor, json, text};

const MAX_PATTERNS: usize = 1000;
const MAX_PATTERN_BYTES: usize = 1024;
const MAX_NAMES: usize = 1000;
const MAX_NAME_BYTES: usize = 256;
const MAX_REFERENCE_BYTES: usize = 8192;

/// What an agent may do, signed by the gateway. It is no secret: acting takes a credential.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Token {
    #[serde(rename = "$schema", default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    pub token_id: Id,
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub issuer_id: Did,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
    /// The lowest tier of any request under this token.
    pub tier: Tier,
    pub scope: Scope,
    pub physical_constraints: PhysicalConstraints,
    pub human_sponsor: HumanSponsor,
    pub model_binding: ModelBinding,
    pub proof_receipt: ProofReceipt,
    #[serde(default)]
    pub extensions: Extensions,
}

impl Token {
    /// The value of `$schema`.
    pub const SCHEMA: &str = "https://schema.sint.gg/v1/capability-token";

    /// Signs the token's canonical CBOR without `proofReceipt.signature`.
    pub fn sign(&mut self, key: &SigningKey) {
        self.proof_receipt.signature = None;
        self.proof_receipt.signature = Some(key.sign(&cbor::encode(self)));
    }

    /// Whether a token, exactly as written, bears `key`'s signature.
    pub fn is_signed_by(written: &serde_json::Value, key: &PublicKey) -> bool {
        let mut body = written.clone();
        let signature = body.get_mut("proofReceipt").and_then(|receipt| receipt.as_object_mut()?.remove("signature"));
        let signature = signature.and_then(|signature| signature.as_str()?.parse().ok());
        signature.is_some_and(|signature| key.verifies(&cbor::encode(&body), &signature))
    }

    /// Checks the rules that span members.
    pub fn validate(&self) -> Result<(), Problem> {
        if self.expires_at <= self.issued_at {
            let (expiry, issue) = (self.expires_at, self.issued_at);
            return Err(Problem::invalid("expiresAt", format!("{expiry} is not after the time of issue, {issue}")));
        }
        check_members(
            &self.agent_did,
            self.tier,
            &self.scope,
            &self.physical_constraints,
            &self.human_sponsor,
            &self.model_binding,
            &self.extensions,
        )
    }
}

/// The rules that a token shares with a request for one.
pub(crate) fn check_members(
    agent_did: &Did,
    tier: Tier,
    scope: &Scope,
    physical_constraints: &PhysicalConstraints,
    human_sponsor: &HumanSponsor,
    model_binding: &ModelBinding,
    extensions: &Extensions,
) -> Result<(), Problem> {
    if tier >= Tier::T1 && physical_constraints.e_stop_binding.is_none() {
        let remedy = "a token of tier 1 or above needs one; \"service\" is the gateway's own stop";
        return Err(Problem::invalid("physicalConstraints.eStopBinding", remedy));
    }
    if agent_did.has_broken_key() {
        return Err(Problem::invalid("agentDID", "it starts like an Ed25519 key but does not decode as one"));
    }
    for (name, patterns) in scope.lists() {
        if patterns.len() > MAX_PATTERNS || patterns.iter().any(|pattern| pattern.len() > MAX_PATTERN_BYTES) {
            let limit = format!("the limit is {MAX_PATTERNS} patterns of {MAX_PATTERN_BYTES} bytes each");
            return Err(Problem::invalid(format!("scope.{name}"), limit));
        }
    }
    if model_binding.allowed_backends.len() > MAX_NAMES {
        return Err(Problem::invalid("modelBinding.allowedBackends", format!("the limit is {MAX_NAMES} names")));
    }
    if model_binding.rosclaw_audit_ref.as_ref().is_some_and(|reference| reference.len() > MAX_REFERENCE_BYTES) {
        let limit = format!("the limit is {MAX_REFERENCE_BYTES} bytes");
        return Err(Problem::invalid("modelBinding.rosclaw_audit_ref", limit));
    }
    for (field, names) in [
        ("extensions.quorum.approvers", extensions.quorum.as_ref().map(|quorum| &quorum.approvers)),
        ("extensions.sip.scopes", extensions.sip.as_ref().map(|sip| &sip.scopes)),
    ] {
        if names.is_some_and(|names| names.len() > MAX_NAMES || names.iter().any(|name| name.len() > MAX_NAME_BYTES)) {
            return Err(Problem::invalid(
                field,
                format!("the limit is {MAX_NAMES} names of {MAX_NAME_BYTES} bytes each"),
            ));
        }
    }
    if let Some(contact) = human_sponsor.escalation_contact.as_deref().filter(|contact| !is_uri(contact)) {
        let fault = format!("`{}` is not a URI, such as mailto:ops@example.org", text::excerpt(contact, 60));
        return Err(Problem::invalid("humanSponsor.escalationContact", fault));
    }
    extensions
        .quorum
        .as_ref()
        .map_or(Ok(()), |quorum| quorum.validate().map_err(|fault| Problem::invalid("extensions.quorum", fault)))
}

fn is_uri(text: &str) -> bool {
    text.split_once(':').is_some_and(|(scheme, rest)| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
            && (1..2048).contains(&rest.len())
            && !rest.contains(|c: char| c.is_whitespace() || text::is_hidden(c))
    })
}

/// Globs, with `*` for any run and `?` for one character. An empty list allows nothing, and denial wins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Scope {
    #[serde(deserialize_with = "json::or_default")]
    pub allowed_tools: Vec<String>,
    #[serde(deserialize_with = "json::or_default")]
    pub allowed_topics: Vec<String>,
    #[serde(deserialize_with = "json::or_default")]
    pub allowed_actions: Vec<String>,
    /// Tested, without regard to case, against the tool's name and every string in the parameters.
    #[serde(deserialize_with = "json::or_default")]
    pub denied_patterns: Vec<String>,
}

impl Scope {
    /// Each list with its name; the denials are last.
    pub fn lists(&self) -> [(&'static str, &[String]); 4] {
        [
            ("allowedTools", &self.allowed_tools),
            ("allowedTopics", &self.allowed_topics),
            ("allowedActions", &self.allowed_actions),
            ("deniedPatterns", &self.denied_patterns),
        ]
    }
}

/// Limits on motion. Null is no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PhysicalConstraints {
    #[serde(rename = "maxLinearVelocity_ms")]
    pub max_linear_velocity: Option<Magnitude>,
    #[serde(rename = "maxAngularVelocity_rads")]
    pub max_angular_velocity: Option<Magnitude>,
    #[serde(rename = "maxForce_N")]
    pub max_force: Option<Magnitude>,
    pub geofence: Option<Geofence>,
    /// No motion while a person is nearer than this.
    #[serde(rename = "proximityGuard_m")]
    pub proximity_guard: Option<Magnitude>,
    #[serde(rename = "eStopBinding")]
    pub e_stop_binding: Option<EStopBinding>,
}

/// How the machine is stopped: `topic`, `service` or `action`, optionally with a target, as in `topic:/estop`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EStopBinding(Label);

impl EStopBinding {
    /// The kind, and the target if there is one.
    pub fn parts(&self) -> (&str, Option<&str>) {
        self.0.split_once(':').map_or((&self.0, None), |(kind, target)| (kind, Some(target)))
    }
}

impl FromStr for EStopBinding {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let binding = text.parse().ok().map(Self);
        binding
            .filter(|binding| matches!(binding.parts(), ("topic" | "service" | "action", target) if target != Some("")))
            .ok_or("must be topic, service or action, optionally with a target, as in topic:/estop")
    }
}

impl fmt::Display for EStopBinding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::as_text!(EStopBinding, "pattern": "^(topic|service|action)(:.+)?$");

/// The person who answers for the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HumanSponsor {
    /// By default, the operator who issued the token.
    #[serde(rename = "sponsorDID")]
    pub sponsor_did: Option<Did>,
    #[serde(rename = "escalationContact")]
    pub escalation_contact: Option<String>,
    /// After this long without a person's approval, tier-1 requests need one. Null is the token's whole life.
    #[serde(rename = "maxAutonomousDuration_s")]
    pub max_autonomous_duration_s: Option<u64>,
}

/// The model behind the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ModelBinding {
    pub foundation_model_id: Option<Label>,
    /// If not empty, a request that names its `modelBackend` must name one of these.
    #[serde(deserialize_with = "json::or_default")]
    pub allowed_backends: Vec<Label>,
    /// A reference to a safety study of the model.
    #[serde(rename = "rosclaw_audit_ref")]
    pub rosclaw_audit_ref: Option<String>,
}

/// What ties a token to its issuer and ledger.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ProofReceipt {
    pub tee_attestation: Option<String>,
    /// The ledger's head at issue.
    pub ledger_hash: Digest,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<Signature>,
}

/// Countersign's own members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Extensions {
    /// Shared with the token's descendants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
    /// How many requests may be allowed in all. Shared with the token's descendants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_uses: Option<u64>,
    /// The holder may renew the token up to this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renew_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quorum: Option<Quorum>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sip: Option<SipAuthority>,
    /// The holder is a bridge that an admin trusts, so its hints may also loosen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub trusted_bridge: bool,
    /// The profile that `token apply` made the token from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Label>,
    /// Set by the gateway on a delegated token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_token_id: Option<Id>,
}

/// At most `maxCalls` allowed requests in any `window_s` seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    #[serde(rename = "maxCalls")]
    pub max_calls: NonZeroU32,
    pub window_s: NonZeroU32,
}

/// How many distinct approvers must say yes, and who they may be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quorum {
    pub required: NonZeroU32,
    /// Operators, by DID or name. Empty is any approver.
    #[serde(default, deserialize_with = "json::or_default")]
    pub approvers: Vec<String>,
}

impl Quorum {
    /// Refuses a quorum that its own list cannot meet.
    pub fn validate(&self) -> Result<(), String> {
        match self.approvers.iter().collect::<std::collections::BTreeSet<_>>().len() {
            named if named > 0 && named < self.required.get() as usize => {
                Err(format!("{} votes are required but only {named} approvers are named", self.required))
            }
            _ => Ok(()),
        }
    }
}

/// What the agent may claim in a SIP intent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct SipAuthority {
    pub trust_level: TrustLevel,
    pub scopes: Vec<String>,
}

/// SIP's trust levels, lowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TrustLevel {
    Public,
    #[default]
    Internal,
    Privileged,
    Admin,
}
