//! The checks that need something from the state, and whose cost an agent chooses: conditions on the context, the
//! terms of standing grants, and an approver's limits.
//!
//! The gate makes any that a request still lacks when it decides. Whoever runs the gate asks first for
//! [`Gate::costly_inputs`], and evaluates those away from the order.

use std::sync::Arc;

use countersign_protocol::{Id, Period, SintRequest, Timestamp, json};

use crate::approvals::Grant;
use crate::assessment::matching_rules;
use crate::physics::{self, Bounds, Limits, Motion, Surroundings};
use crate::policy::{Policy, Rule, Variables};
use crate::sensors::Sensed;
use crate::{Assessment, Authority, Gate, Refusal, scope};

/// A report that comes while a request is being evaluated counts as having come after it, for this long.
const READING_STANDS: Period = Period::seconds(1);

/// The largest request, and the most steps, that are quick: some tens of microseconds.
const QUICK_BYTES: usize = 8 << 10;
const QUICK_STEPS: usize = 100_000;

/// What a simple condition costs for each byte of the request, and what a part of a tool's name may hold.
const CONDITION_STEPS: usize = 4;
const NAME_BYTES: usize = 256;

/// What those checks need from the state.
pub struct Inputs {
    policy: Arc<Policy>,
    at: Timestamp,
    /// Only if a condition reads the context.
    sensed: Option<Sensed>,
    grants: Vec<Grant>,
    limits: Vec<Arc<Limits>>,
}

/// What they found.
pub(crate) struct Evaluation {
    at: Timestamp,
    pub(crate) sensed: Option<Sensed>,
    /// The rules that read the context and apply.
    pub(crate) rules: Result<Vec<Arc<Rule>>, Refusal>,
    /// Whether the request meets the terms of each grant that has any.
    pub(crate) grants: Vec<(Id, bool)>,
    pub(crate) tighter: Option<Tightened>,
}

/// An approver's limits, with the command as it reads under them.
type Tightened = (Vec<Arc<Limits>>, Result<Motion, Refusal>);

impl Default for Evaluation {
    fn default() -> Self {
        Self { at: Timestamp::default(), sensed: None, rules: Ok(Vec::new()), grants: Vec::new(), tighter: None }
    }
}

impl Assessment {
    /// Whether a request can be assessed without holding up others on the same thread.
    pub fn is_quick(policy: &Policy, authority: &Authority, request: &SintRequest) -> bool {
        let Some(bytes) = json::size_within(&request.requested_action.parameters, QUICK_BYTES) else { return false };
        let bytes = bytes + request.requested_action.tool_name.len();
        let profile =
            scope::tool(authority, &request.requested_action).ok().and_then(|tool| policy.quick_profile(tool));
        profile.is_some_and(|profile| {
            let of_link = |link: &Authority| {
                let [name, parameters] = link.pattern_costs;
                let per_byte = parameters.saturating_add(link.limits.cost_per_byte());
                (name * NAME_BYTES).saturating_add(per_byte.saturating_mul(bytes))
            };
            let of_rules = profile.rules.len() * CONDITION_STEPS * bytes;
            profile.conditions().all(|condition| condition.is_simple)
                && authority.chain().map(of_link).fold(of_rules, usize::saturating_add) <= QUICK_STEPS
        })
    }

    /// Makes the checks that `inputs` are for.
    pub fn evaluate(&mut self, Inputs { policy, at, sensed, grants, limits }: Inputs) {
        self.refresh(&policy);
        if !self.needs_evaluation() {
            return;
        }
        let context = Surroundings::merge(self.request.context_snapshot.as_ref(), sensed.as_ref()).context;
        let variables = Variables::new(self.action(), &self.authority.token.agent_did, Some(&context));
        let rules = matching_rules(&self.profile, &variables, true);
        let grants = grants.iter().map(|grant| (grant.id(), grant.admits(self, &variables))).collect();
        let tighter = Some(limits).filter(|limits| !limits.is_empty()).map(|limits| {
            let bounds = Bounds::of(limits.iter().map(|limits| &**limits));
            let motion = bounds.and_then(|bounds| physics::read(self.action(), &self.profile, &bounds));
            (limits, motion)
        });
        drop(variables);
        self.evaluation = Evaluation { at, sensed, rules, grants, tighter };
    }

    /// Evaluates the rules on the agent's own account, which is all that there is unless its tree has sensors.
    pub(crate) fn evaluate_alone(&mut self) {
        self.evaluation = Evaluation::default();
        if self.reads_context() {
            let (policy, at) = (self.policy.clone(), Timestamp::default());
            self.evaluate(Inputs { policy, at, sensed: None, grants: Vec::new(), limits: Vec::new() });
        }
    }

    fn needs_evaluation(&self) -> bool {
        self.finding.as_ref().is_ok_and(|finding| !finding.stop)
    }

    fn reads_context(&self) -> bool {
        self.profile.conditions().any(|condition| condition.reads_context)
    }
}

impl Inputs {
    fn are_quick_for(&self, assessment: &Assessment) -> bool {
        let steps = self.limits.iter().map(|limits| limits.cost_per_byte()).fold(0, usize::saturating_add);
        let steps = steps.saturating_add((assessment.profile.rules.len() + self.grants.len()) * CONDITION_STEPS);
        Arc::ptr_eq(&self.policy, &assessment.policy)
            && assessment.profile.conditions().all(|condition| condition.is_simple || !condition.reads_context)
            && self.grants.iter().all(Grant::is_simple)
            && !json::is_larger_than(&assessment.action().parameters, QUICK_BYTES.min(QUICK_STEPS / steps.max(1)))
    }
}

impl Gate {
    /// What a request has yet to be evaluated on, if that could take long.
    pub fn costly_inputs(&self, assessment: &Assessment) -> Option<Inputs> {
        self.costly_inputs_under(assessment, self.lease_limits(assessment))
    }

    /// The same under an approver's `limits`.
    pub(crate) fn costly_inputs_under(&self, assessment: &Assessment, limits: &[Arc<Limits>]) -> Option<Inputs> {
        let sensed = || self.sensed(assessment.authority.tree);
        self.lacking(assessment, limits, sensed).filter(|inputs| !inputs.are_quick_for(assessment))
    }

    /// Makes whatever checks the request still lacks.
    pub(crate) fn complete(&self, assessment: &mut Assessment) {
        assessment.refresh(&self.policy);
        let tree = assessment.authority.tree;
        self.complete_given(assessment, self.lease_limits(assessment), || self.sensed(tree));
    }

    /// The same under an approver's `limits`, and on what `sensed` gives.
    pub(crate) fn complete_given(
        &self,
        assessment: &mut Assessment,
        limits: &[Arc<Limits>],
        sensed: impl FnOnce() -> Option<Sensed>,
    ) {
        if let Some(inputs) = self.lacking(assessment, limits, sensed) {
            assessment.evaluate(inputs);
        }
    }

    fn lacking(
        &self,
        assessment: &Assessment,
        limits: &[Arc<Limits>],
        sensed: impl FnOnce() -> Option<Sensed>,
    ) -> Option<Inputs> {
        let is_current = Arc::ptr_eq(&self.policy, &assessment.policy);
        if is_current && !assessment.needs_evaluation() {
            return None;
        }
        let (done, holding) = (&assessment.evaluation, self.state.holding(assessment.authority.index));
        let grants = || holding.grants.iter().filter(|grant| grant.tool == assessment.profile.key && grant.has_terms());
        let reads_context =
            !is_current || assessment.reads_context() || grants().any(|grant| grant.terms.when.is_some());
        let sensed = reads_context.then(sensed).flatten();
        let has_reading = sensed.as_ref().map(Sensed::context) == done.sensed.as_ref().map(Sensed::context)
            || (done.sensed.is_some() && self.now <= done.at + READING_STANDS);
        let has_grants = grants().all(|grant| done.grants.iter().any(|(id, _)| *id == grant.id()));
        let read_under = done.tighter.iter().flat_map(|(limits, _)| limits);
        let has_limits = limits.iter().map(Arc::as_ptr).eq(read_under.map(Arc::as_ptr));
        (!(is_current && has_reading && has_grants && has_limits)).then(|| Inputs {
            policy: self.policy.clone(),
            at: self.now,
            sensed,
            grants: grants().cloned().collect(),
            limits: limits.to_vec(),
        })
    }
}
