//! Weighing an assessed request against the state. Nothing here changes anything.

use countersign_protocol::{Environment, Id, Period, SensorHealth, Tier, Verdict};

use crate::approvals::Cover;
use crate::assessment::{self, Finding};
use crate::physics::{self, Bounds, Steps, Surroundings};
use crate::policy::Panel;
use crate::refusal::{Reason, Tiering};
use crate::sensors::Sensed;
use crate::{Assessment, Gate, Refusal};

pub(crate) struct Judgement {
    pub(crate) tier: Tier,
    pub(crate) course: Course,
    pub(crate) sensed: Option<Sensed>,
    /// A lease or grant that this request ends.
    pub(crate) ends: Option<Id>,
}

pub(crate) enum Course {
    /// With the name of what allowed it, and the approval behind that.
    Allow(&'static str, Option<Id>),
    Escalate {
        reasons: Vec<Reason>,
        panel: Panel,
        leasable: bool,
    },
    Refuse(Refusal),
}

/// The tier of a request that nothing refuses.
pub(crate) struct Weighing {
    pub(crate) tiering: Tiering,
    /// What the rules that read the context demand of approvers.
    pub(crate) panel: Panel,
    pub(crate) physical: bool,
    /// Every fence and guard could be checked.
    pub(crate) checked: bool,
    pub(crate) surroundings: Surroundings,
}

impl Judgement {
    pub(crate) fn refuse(assessment: &Assessment, refusal: Refusal) -> Self {
        Self { tier: assessment.base_tier(), course: Course::Refuse(refusal), sensed: None, ends: None }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match &self.course {
            Course::Allow(..) => Verdict::Allow,
            Course::Escalate { .. } => Verdict::Escalate,
            Course::Refuse(refusal) => refusal.verdict(),
        }
    }
}

impl Gate {
    /// The assessment must be complete.
    pub(crate) fn judge(&self, assessment: &Assessment) -> Judgement {
        self.judge_given(assessment, || self.sensed(assessment.authority.tree))
    }

    /// The same, on what the sensors said at another time.
    pub(crate) fn judge_given(&self, assessment: &Assessment, sensed: impl FnOnce() -> Option<Sensed>) -> Judgement {
        if assessment.is_stop() && self.check_alive(&assessment.authority).is_ok() {
            return Judgement { tier: Tier::T0, course: Course::Allow("stop_action", None), sensed: None, ends: None };
        }
        let sensed = sensed();
        let weighed =
            self.weigh(assessment, sensed.as_ref()).and_then(|weighing| self.check_room(assessment).map(|()| weighing));
        let weighing = match weighed {
            Ok(weighing) => weighing,
            Err(refusal) => return Judgement { sensed, ..Judgement::refuse(assessment, refusal) },
        };
        let tier = weighing.tiering.tier;
        if !tier.escalates() {
            return Judgement { tier, course: Course::Allow("within_limits", None), sensed, ends: None };
        }
        let panel = self.panel(assessment, &weighing);
        let (course, ends) = match self.cover(assessment, &weighing, &panel) {
            Cover::Holds(course) => (course, None),
            Cover::Lacking { ends } => {
                let leasable = tier == Tier::T2 && weighing.checked;
                let escalate = Course::Escalate { reasons: weighing.tiering.reasons, panel, leasable };
                (self.check_queue(assessment).map_or_else(Course::Refuse, |()| escalate), ends)
            }
        };
        Judgement { tier, course, sensed, ends }
    }

    /// Everything that can refuse a request on its merits, and then SINT §4.
    pub(crate) fn weigh(&self, assessment: &Assessment, sensed: Option<&Sensed>) -> Result<Weighing, Refusal> {
        let Assessment { authority, profile, request, .. } = assessment;
        self.check_alive(authority)?;
        self.check_not_stopped(authority.index)?;
        self.check_condition()?;
        let finding = assessment.finding.as_ref().map_err(Refusal::clone)?;
        self.check_uses(assessment)?;

        let surroundings = Surroundings::merge(request.context_snapshot.as_ref(), sensed);
        let (mut tiering, mut panel, physical) = (finding.tiering.clone(), Panel::default(), finding.motion.physical);
        assessment::apply_rules(
            assessment.evaluation.rules.as_ref().map_err(Refusal::clone)?,
            &mut tiering,
            &mut panel,
        );
        let checked = !physical || {
            let bounds = Bounds::of(authority.chain().map(|link| &*link.limits))?;
            physics::check(&finding.motion, profile, &bounds, &surroundings, &mut tiering, &Steps::in_order())?
        };
        if physical || !profile.only_looks {
            self.raise_for_context(&surroundings, physical, &mut tiering);
        }
        self.raise_for_history(assessment, &mut tiering);
        Ok(Weighing { tiering, panel, physical, checked, surroundings })
    }

    /// Checks a request against the approver's limits that it was evaluated under. Returns whether all of them could
    /// be checked.
    pub(crate) fn check_tighter(assessment: &Assessment, surroundings: &Surroundings) -> Result<bool, Refusal> {
        let Some((limits, motion)) = &assessment.evaluation.tighter else { return Ok(true) };
        let (motion, bounds) = (motion.as_ref().map_err(Refusal::clone)?, Bounds::of(limits.iter().map(|one| &**one))?);
        let (profile, mut tiering) = (&assessment.profile, Tiering::default());
        Ok(!motion.physical
            || physics::check(motion, profile, &bounds, surroundings, &mut tiering, &Steps::in_order())?)
    }

    pub(crate) fn panel(&self, assessment: &Assessment, weighing: &Weighing) -> Panel {
        let mut panel = assessment.profile.panel.clone();
        assessment.finding.iter().for_each(|Finding { panel: of_rules, .. }| panel.join(of_rules));
        panel.join(&weighing.panel);
        panel.passkey |= self.state.tuning.passkey_tier.is_some_and(|tier| weighing.tiering.tier >= tier);
        assessment
            .authority
            .chain()
            .filter_map(|link| link.token.extensions.quorum.as_ref())
            .for_each(|quorum| panel.require(quorum));
        panel
    }

    /// Δ_human and Δ_env.
    pub(crate) fn raise_for_context(&self, surroundings: &Surroundings, physical: bool, tiering: &mut Tiering) {
        let (context, tuning) = (&surroundings.context, &self.state.tuning);
        if context.nearby_humans == Some(true) {
            tiering.raise(tuning.nearby_humans_tier, || ("nearby_humans", "people are nearby".into()));
        }
        match context.environment_class.or(physical.then_some(Environment::Unknown)) {
            Some(Environment::SharedHuman) => {
                tiering.raise(tuning.unsafe_environment_tier, || {
                    ("shared_environment", "the environment is shared with people".into())
                });
            }
            Some(Environment::Unknown) => tiering.raise(tuning.unsafe_environment_tier, || {
                (
                    "unknown_environment",
                    "the environment is unknown; a sensor or the request can give its `environmentClass`".into(),
                )
            }),
            Some(Environment::IndoorStructured | Environment::Outdoor) | None => {}
        }
        match context.sensor_health {
            Some(SensorHealth::Failed) => {
                tiering.raise(tuning.unsafe_environment_tier, || ("sensors_failed", "the sensors have failed".into()))
            }
            Some(SensorHealth::Degraded) => {
                tiering.raise(tuning.degraded_sensors_tier, || ("sensors_degraded", "the sensors are degraded".into()))
            }
            Some(SensorHealth::Nominal) | None => {}
        }
    }

    /// Forbidden sequences, Δ_trust, Δ_novelty and the end of autonomy.
    fn raise_for_history(&self, Assessment { authority, profile, .. }: &Assessment, tiering: &mut Tiering) {
        let (state, holding) = (&self.state, self.state.holding(authority.index));
        for sequence in &profile.completes {
            let (first, then) = (&sequence.first, &sequence.then);
            if state
                .tree(holding.tree)
                .first_steps
                .get(first)
                .is_some_and(|at| self.now < *at + state.tuning.sequence_window)
            {
                tiering.raise(Tier::T3, || {
                    (format!("{SEQUENCE_PREFIX}{first}"), format!("forbidden sequence: {first}, then {then}"))
                });
            }
        }
        let score = state.score(holding.score);
        tiering.raise(score.trust, || {
            ("low_trust", format!("the agent's CSML score is {:.2}, after blocked requests", score.written))
        });
        if !state.agent(holding.agent).familiar.iter().rev().any(|&tool| tool == profile.fingerprint) {
            tiering.raise(state.tuning.novel_tool_tier, || {
                ("novel_tool", "the agent has not used this tool lately".into())
            });
        }
        let autonomy = authority.chain().filter_map(|link| link.token.human_sponsor.max_autonomous_duration_s).min();
        let supervised_at = state.holding(authority.root().index).supervised_at;
        if let Some(seconds) =
            autonomy.filter(|&seconds| tiering.tier == Tier::T1 && self.now >= supervised_at + Period::seconds(seconds))
        {
            tiering.raise(Tier::T2, || {
                (
                    "autonomy_elapsed",
                    format!("the agent has run for {seconds} s without a person (maxAutonomousDuration_s)"),
                )
            });
        }
    }

    fn check_uses(&self, assessment: &Assessment) -> Result<(), Refusal> {
        for link in assessment.authority.chain() {
            if let Some(limit) =
                link.token.extensions.max_uses.filter(|&limit| self.state.holding(link.index).uses >= limit)
            {
                let message = format!("token {} has had all of its {limit} uses (maxUses)", link.token.token_id);
                return Err(Refusal::circumstance("max_uses", message).at("extensions.maxUses"));
            }
        }
        Ok(())
    }

    /// The limits that only ask an agent to wait.
    fn check_room(&self, assessment: &Assessment) -> Result<(), Refusal> {
        for link in assessment.authority.chain() {
            let Some(limit) = link.token.extensions.rate_limit else { continue };
            if let Some(wait) = self.state.holding(link.index).calls.wait(limit, self.now) {
                return Err(Refusal::defer(
                    "rate_limit",
                    wait,
                    format!("the rate limit is {} calls in {} s", limit.max_calls, limit.window_s),
                ));
            }
        }
        let limit = self.state.tuning.remembered_requests;
        if self.memory.is_full_for(assessment.authority.tree, limit) {
            let message =
                format!("the gate holds its limit of {limit} recent requests; report outcomes or give a `duration_ms`");
            return Err(Refusal::defer("overload", Period::seconds(1), message));
        }
        Ok(())
    }

    fn check_queue(&self, assessment: &Assessment) -> Result<(), Refusal> {
        let limit = self.state.tuning.approvals_per_tree;
        if self.state.tree(assessment.authority.tree).waiting < limit {
            return Ok(());
        }
        Err(Refusal::defer(
            "approval_queue_full",
            Period::seconds(5),
            format!("{limit} requests of this delegation tree already wait for a person"),
        ))
    }
}

/// Marks a reason's code as a forbidden sequence, and is followed by the class of its first step.
pub(crate) const SEQUENCE_PREFIX: &str = "forbidden_sequence:";
