//! The checks that need no state. They run on any core, before a request takes its place in the order.

use std::sync::Arc;

use countersign_protocol::cbor::Raw;
use countersign_protocol::json::Object;
use countersign_protocol::{Action, Code, Context, Digest, Id, Impact, Label, Problem, SintRequest, Tier};
use serde::Serialize;

use crate::evaluation::Evaluation;
use crate::mask::{KeyedHash, Mask};
use crate::physics::{self, Bounds, Motion};
use crate::policy::{Kind, Panel, Policy, Profile, Rule, Tool, Variables};
use crate::refusal::{Refusal, Tiering};
use crate::{Authority, Hints, Objection, ros, scope};

/// A request, with all that its token and the policy alone say about it.
pub struct Assessment {
    pub(crate) request: SintRequest,
    pub(crate) authority: Arc<Authority>,
    pub(crate) policy: Arc<Policy>,
    pub(crate) hints: Option<Arc<Hints>>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) finding: Result<Finding, Refusal>,
    pub(crate) evaluation: Evaluation,
    /// Takes the parameters when this is dropped.
    dispose: Option<fn(Object)>,
}

#[derive(Default)]
pub(crate) struct Finding {
    /// It is a stop action, and nothing else was looked at.
    pub(crate) stop: bool,
    pub(crate) motion: Motion,
    pub(crate) tiering: Tiering,
    /// What the matching rules demand of approvers.
    pub(crate) panel: Panel,
}

/// An assessment with what the ledger will hold of it.
pub struct Submission {
    /// Boxed, since a submission is moved many times on its way through the order.
    pub(crate) assessment: Box<Assessment>,
    pub(crate) request_id: Label,
    pub(crate) id_fingerprint: u64,
    /// The action and context, masked.
    pub(crate) recorded: Raw,
    pub(crate) masked: bool,
    /// The id that an approval of it would get, if that had to be known in advance.
    pub approval_id: Option<Id>,
}

// The fields of these two stand in canonical order, which spares the encoder a sort.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Recorded<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    context_snapshot: Option<&'a Context>,
    requested_action: RecordedAction<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RecordedAction<'a> {
    tool_name: &'a str,
    parameters: &'a Object,
    #[serde(skip_serializing_if = "Option::is_none")]
    estimated_physical_impact: Option<&'a Impact>,
}

impl Assessment {
    /// Assesses a request. It is a problem, not a decision, if the request names another agent or token.
    pub fn new(
        policy: Arc<Policy>,
        authority: Arc<Authority>,
        request: SintRequest,
        hints: Option<Arc<Hints>>,
    ) -> Result<Self, Problem> {
        let token = &authority.token;
        if request.agent_did.as_ref().is_some_and(|agent| *agent != token.agent_did) {
            return Err(Problem::at(
                Code::Forbidden,
                "agentDID",
                format!("this credential acts only as {}", token.agent_did),
            ));
        }
        if request.token_ref.is_some() && request.token_id() != Some(token.token_id) {
            return Err(Problem::at(
                Code::Forbidden,
                "tokenRef",
                format!("this credential acts only under token {}", token.token_id),
            ));
        }
        let (profile, finding) = examine(&policy, &authority, &request, hints.as_deref());
        let evaluation = Evaluation::default();
        let mut assessment = Self { request, authority, policy, hints, profile, finding, evaluation, dispose: None };
        assessment.evaluate_alone();
        Ok(assessment)
    }

    /// Assesses a request again from its decision's record.
    pub fn of_record(
        policy: Arc<Policy>,
        authority: Arc<Authority>,
        decided: &crate::Decided,
    ) -> Result<Self, Problem> {
        let request = decided
            .request
            .decode()
            .map_err(|error| Problem::new(Code::Unavailable, format!("the request cannot be read back: {error}")))?;
        Self::new(policy, authority, request, decided.hints.clone())
    }

    /// Gives the parameters to `dispose` at the end, since freeing large ones takes long on whichever thread is last.
    pub fn dispose_with(&mut self, dispose: fn(Object)) {
        self.dispose = Some(dispose);
    }

    /// Prepares the request for the ledger. `fresh_id` names it if its sender did not.
    pub fn submit(self, hash: KeyedHash, fresh_id: impl FnOnce() -> Label) -> Submission {
        let action = &self.request.requested_action;
        let masked = self.mask(hash).apply(&action.parameters);
        let recorded = Raw::of(&Recorded {
            context_snapshot: self.request.context_snapshot.as_ref(),
            requested_action: RecordedAction {
                tool_name: &action.tool_name,
                parameters: masked.as_ref().unwrap_or(&action.parameters),
                estimated_physical_impact: action.estimated_physical_impact.as_ref(),
            },
        });
        let request_id = self.request.request_id.clone().unwrap_or_else(fresh_id);
        Submission {
            id_fingerprint: fingerprint(&request_id),
            request_id,
            recorded,
            masked: masked.is_some(),
            approval_id: None,
            assessment: self.into(),
        }
    }

    fn mask<'a>(&'a self, hash: KeyedHash<'a>) -> Mask<'a> {
        Mask::new(hash, &self.profile.mask)
    }

    /// The request as an approver sees it: whole, but for its secrets.
    pub fn for_approver(&self, hash: KeyedHash) -> SintRequest {
        let mut request = self.request.clone();
        let parameters = &mut request.requested_action.parameters;
        if let Some(masked) = self.mask(hash).keeping_large_values().apply(parameters) {
            *parameters = masked;
        }
        request
    }

    /// The request as it was sent.
    pub fn request(&self) -> &SintRequest {
        &self.request
    }

    /// Whether this is a stop action within the token's scope.
    pub fn is_stop(&self) -> bool {
        self.finding.as_ref().is_ok_and(|finding| finding.stop)
    }

    /// Whether the action moves or pushes on something.
    pub fn is_physical(&self) -> bool {
        self.finding.as_ref().is_ok_and(|finding| finding.motion.physical)
    }

    /// Assesses again if the policy was replaced while the request was on its way.
    pub(crate) fn refresh(&mut self, policy: &Arc<Policy>) {
        if !Arc::ptr_eq(&self.policy, policy) {
            self.policy = policy.clone();
            (self.profile, self.finding) = examine(policy, &self.authority, &self.request, self.hints.as_deref());
            self.evaluate_alone();
        }
    }

    pub(crate) fn action(&self) -> &Action {
        &self.request.requested_action
    }

    /// The tier that a refusal is recorded at.
    pub(crate) fn base_tier(&self) -> Tier {
        let found = self.finding.as_ref().map(|finding| finding.tiering.tier).unwrap_or_default();
        found.max(self.authority.token.tier).max(self.profile.tier.unwrap_or_default())
    }
}

impl AsRef<Action> for Submission {
    fn as_ref(&self) -> &Action {
        self.assessment.action()
    }
}

impl Drop for Assessment {
    fn drop(&mut self) {
        if let Some(dispose) = self.dispose {
            dispose(std::mem::take(&mut self.request.requested_action.parameters));
        }
    }
}

impl Submission {
    /// Makes the checks that `inputs` are for.
    pub fn evaluate(&mut self, inputs: crate::Inputs) {
        self.assessment.evaluate(inputs);
    }

    /// The request and what was found.
    pub fn assessment(&self) -> &Assessment {
        &self.assessment
    }

    /// The same, without what the ledger would hold.
    pub fn into_assessment(self) -> Assessment {
        *self.assessment
    }

    /// The sender's id for the request, or the gateway's.
    pub fn request_id(&self) -> &Label {
        &self.request_id
    }

    /// Whether the ledger holds less than the whole request.
    pub fn is_masked(&self) -> bool {
        self.masked
    }
}

pub(crate) fn fingerprint(request_id: &str) -> u64 {
    Digest::of(request_id.as_bytes()).prefix()
}

fn examine(
    policy: &Policy,
    authority: &Authority,
    request: &SintRequest,
    hints: Option<&Hints>,
) -> (Arc<Profile>, Result<Finding, Refusal>) {
    let action = &request.requested_action;
    let tool = scope::tool(authority, action);
    let profile = policy.profile(*tool.as_ref().unwrap_or(&Tool::named(&action.tool_name)));
    let profile = hints.map(|hints| profile.with(hints).into()).unwrap_or(profile);
    let profile = ros::profile(&profile, action).map_or(profile, Arc::new);
    let in_scope = tool.and_then(|tool| scope::check(authority, action, tool, &profile.content));
    let finding = in_scope.and_then(|()| find(authority, &profile, request, hints));
    (profile, finding)
}

fn find(
    authority: &Authority,
    profile: &Profile,
    request: &SintRequest,
    hints: Option<&Hints>,
) -> Result<Finding, Refusal> {
    let action = &request.requested_action;
    if let Some(Objection { rule, field, message }) = hints.and_then(|hints| hints.objection.clone()) {
        return Err(match field {
            Some(field) => Refusal::block(rule, field, message),
            None => Refusal::circumstance(rule, message),
        });
    }
    if profile.stop
        || (profile.kind == Some(Kind::Twist)
            && (physics::is_zero_twist(&action.parameters) || ros::publishes_zero(action)))
    {
        return Ok(Finding { stop: true, ..Finding::default() });
    }
    check_backend(authority, request.context_snapshot.as_ref())?;
    let motion = physics::read(action, profile, &Bounds::of(authority.chain().map(|link| &*link.limits))?)?;
    if motion.physical && authority.token.physical_constraints.e_stop_binding.is_none() {
        let message = "a physical action needs a token with physicalConstraints.eStopBinding";
        return Err(Refusal::block("no_estop_binding", "physicalConstraints.eStopBinding", message));
    }

    let mut tiering = Tiering::default();
    let name = &action.tool_name;
    let token_tier = authority.chain().map(|link| link.token.tier).max().unwrap_or_default();
    tiering.raise(token_tier, || ("token_tier", format!("the token is of tier {token_tier}")));
    let tool_tier = profile.tier.unwrap_or_default();
    tiering.raise(tool_tier, || (TOOL_TIER, format!("`{name}` is a tier-{tool_tier} tool")));
    if action.estimated_physical_impact.as_ref().is_some_and(|impact| impact.reversible == Some(false)) {
        tiering.raise(Tier::T3, || ("irreversible", "the action cannot be undone".into()));
    }
    if let Some(field) = &motion.stray_number {
        let remedy = format!(
            "declare it in the configuration: [[tool]] match = \"{name}\" with a `kind`, `fields` or `physical = false`"
        );
        tiering.raise(Tier::T2, || {
            ("undeclared_numbers", format!("{field} is a number that no limit could be applied to; {remedy}"))
        });
    }
    for reason in hints.iter().flat_map(|hints| &hints.reasons) {
        tiering.raise(reason.tier, || (reason.code.clone(), reason.message.clone()));
    }
    let mut panel = Panel::default();
    let rules = matching_rules(profile, &Variables::new(action, &authority.token.agent_did, None), false)?;
    apply_rules(&rules, &mut tiering, &mut panel);
    Ok(Finding { stop: false, motion, tiering, panel })
}

/// The one reason that a standing grant covers.
pub(crate) const TOOL_TIER: &str = "tool_tier";

/// Marks a reason's code as an operator's rule, whose name could be anything.
pub(crate) const RULE_PREFIX: &str = "rule:";

/// Of the rules that read the context, or of those that do not, the ones that ask for a tier. The rest refuse.
pub(crate) fn matching_rules(
    profile: &Profile,
    variables: &Variables,
    with_context: bool,
) -> Result<Vec<Arc<Rule>>, Refusal> {
    let mut matching = Vec::new();
    for rule in &profile.rules {
        if rule.condition.as_ref().is_some_and(|condition| condition.reads_context) != with_context {
            continue;
        }
        let name = &rule.entry.name;
        let refuse = |message| Refusal::block(name.to_string(), "requestedAction", message);
        let holds = rule.condition.as_ref().map_or(Ok(true), |condition| condition.holds(variables));
        if holds.map_err(|fault| refuse(format!("the rule `{name}` cannot be evaluated: {fault}")))? {
            rule.entry.tier.ok_or_else(|| refuse(format!("the rule `{name}` forbids this")))?;
            matching.push(rule.clone());
        }
    }
    Ok(matching)
}

pub(crate) fn apply_rules(rules: &[Arc<Rule>], tiering: &mut Tiering, panel: &mut Panel) {
    for rule in rules {
        let (name, tier) = (&rule.entry.name, rule.entry.tier.unwrap_or_default());
        tiering.raise(tier, || (format!("{RULE_PREFIX}{name}"), format!("the rule `{name}` applies")));
        panel.join(&rule.panel);
    }
}

fn check_backend(authority: &Authority, context: Option<&Context>) -> Result<(), Refusal> {
    let Some(backend) = context.and_then(|context| context.model_backend.as_ref()) else { return Ok(()) };
    let mut lists = authority.chain().map(|link| &link.token.model_binding.allowed_backends);
    if lists.all(|allowed| allowed.is_empty() || allowed.contains(backend)) {
        return Ok(());
    }
    Err(Refusal::block(
        "model_backend",
        "contextSnapshot.modelBackend",
        format!("`{backend}` is not in the token's allowedBackends"),
    ))
}
