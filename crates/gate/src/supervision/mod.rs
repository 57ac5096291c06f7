//! Whether an allowed action may go on. Physical ones are checked again at each sensor report, and at each tick.

mod actions;

use countersign_protocol::{Did, Input, Label, Period, Problem, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use actions::PhysicalAction;
pub(crate) use actions::PhysicalActions;

use crate::assessment::fingerprint;
use crate::gate::About;
use crate::physics::{self, Bounds, Steps, Surroundings};
use crate::policy::Tool;
use crate::refusal::Tiering;
use crate::sensors::Sensed;
use crate::{Caller, Gate, Refusal, Standing};

/// What keeps a token from acting at all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bar {
    /// The e-stop that covers it.
    pub stop: Option<String>,
    /// Why it has ended.
    pub ended: Option<String>,
}

/// One message on an agent's stream of halts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Halts {
    #[serde(flatten)]
    pub bar: Bar,
    /// Why the gateway cannot check motion just now. Physical actions must halt.
    pub stalled: Option<String>,
    /// The requests that were ended since the last message.
    pub halted: Vec<Halted>,
    /// Others may have been ended too: recheck each one that is running.
    pub missed: bool,
}

/// A request that must halt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Halted {
    pub request_id: Label,
    pub reason: String,
}

/// Whether an allowed action may go on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Clearance {
    /// Why it must halt; null if it need not.
    pub objection: Option<String>,
    /// What is left of its time budget.
    pub budget_ms: u64,
}

/// Something that was told to halt, and may still be moving.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unconfirmed {
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub what: String,
    /// With its topic or action, if it has one. Null in what a bridge has reported.
    pub tool: Option<String>,
    pub since: Timestamp,
}

/// A bridge's word on a halt that it pursues.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HaltReport {
    /// What is to halt, as an operator is shown it. It also names the halt in a later report.
    pub what: String,
    pub confirmed: bool,
}

impl Unconfirmed {
    /// No list holds more.
    pub const MAX_LISTED: usize = 1000;
}

impl Bar {
    /// Why nothing may run, if there is a reason.
    pub fn reason(&self) -> Option<&String> {
        self.stop.as_ref().or(self.ended.as_ref())
    }
}

impl Gate {
    /// What keeps the caller's token from acting, and when it will expire.
    pub fn bar(&self, caller: &Caller) -> Result<(Bar, Timestamp), Problem> {
        let authority = caller.require_agent()?;
        let stop = self.check_not_stopped(authority.index).err().map(Refusal::into_message);
        let alive = self.check_alive(authority).map_err(Refusal::into_message);
        Ok((Bar { stop, ended: alive.clone().err() }, alive.unwrap_or(Timestamp::MAX)))
    }

    /// Whether the caller's request may go on. Motion that may not is rolled back. With `lasting`, its velocity is
    /// taken to hold for that long from now.
    pub fn recheck(&mut self, caller: &Caller, id: &Label, lasting: Option<Period>) -> Result<Clearance, Problem> {
        let standing = self.own_standing(caller, id)?;
        let tree = standing.authority().tree;
        let place = self.state.tree(tree).physical.place_of(standing.decided_at());
        if let Some((place, lasting)) = place.zip(lasting) {
            self.state.tree_mut(tree).physical.hold_until(place, self.now + lasting);
        }
        let objection = standing.lapse().or_else(|| match standing.state() {
            state if state.is_running() || standing.is_stop_action() => {
                self.check_action(tree, place?, self.sensed(tree).as_ref(), &Steps::in_order())
            }
            state if state.is_final() => Some("its time budget has run out".into()),
            _ => Some("the request was not allowed".into()),
        });
        Ok(Clearance { objection, budget_ms: standing.remaining().as_millis() })
    }

    /// Whether a request of the caller's is one that [`Self::recheck`] could roll back.
    pub fn is_supervised(&self, caller: &Caller, id: &Label) -> bool {
        let place =
            |standing: Standing| self.state.tree(standing.authority().tree).physical.place_of(standing.decided_at());
        self.own_standing(caller, id).ok().and_then(place).is_some()
    }

    /// The physical actions that were halted and have had no outcome: all for an operator, and its own for an agent.
    pub fn unconfirmed(&self, caller: &Caller) -> Vec<Unconfirmed> {
        let own = caller.authority();
        let trees = self.supervised.range(own.map_or(0..=usize::MAX, |own| own.tree..=own.tree));
        let actions = trees.flat_map(|&tree| self.state.tree(tree).physical.iter());
        let visible = actions.filter(|action| own.is_none_or(|own| self.descends_from(action.token, own.index)));
        let halted = visible.filter_map(|action| {
            let since = self.unconfirmed_since(action)?;
            let tool = action.tool.split_whitespace().collect::<Vec<_>>().join(" ");
            let agent_did = self.state.holding(action.token).token.agent_did.clone();
            Some(Unconfirmed {
                agent_did,
                what: format!("{tool} (request {})", action.request_id),
                tool: Some(tool),
                since,
            })
        });
        halted.take(Unconfirmed::MAX_LISTED).collect()
    }

    /// Catches what no report announces: a sensor that falls silent, and a lease that runs out.
    pub(crate) fn supervise_all(&mut self) {
        for tree in self.supervised.clone() {
            self.supervise(tree);
            let (now, has_sensors) = (self.now, !self.state.tree(tree).sensors.is_empty());
            let needs_more = |action: &PhysicalAction| {
                self.unconfirmed_since(action).is_some()
                    || (action.is_running(now) && (has_sensors || action.lease.is_some()))
            };
            if !self.state.tree(tree).physical.iter().any(needs_more) {
                self.supervised.remove(&tree);
            }
        }
    }

    /// Rolls back each of a tree's physical actions that may not go on.
    pub(crate) fn supervise(&mut self, tree: usize) {
        let (sensed, steps) = (self.sensed(tree), Steps::in_order());
        for place in 0..self.state.tree(tree).physical.iter().len() {
            self.check_action(tree, place, sensed.as_ref(), &steps);
        }
    }

    /// A rollback leaves the action in its place, as halted.
    fn check_action(&mut self, tree: usize, place: usize, sensed: Option<&Sensed>, steps: &Steps) -> Option<String> {
        let action = self.state.tree(tree).physical.iter().nth(place).filter(|action| action.is_running(self.now))?;
        let objection = self.check_motion(action, sensed, steps).err()?.into_message();
        let (token, id) = (action.token, action.request_id.clone());
        let standing = self.standing_by_fingerprint(token, fingerprint(&id))?;
        self.interrupt(
            About::token(token, standing.tier()),
            &id,
            &standing,
            Input::BoundaryViolation,
            objection.clone(),
        );
        Some(objection)
    }

    fn check_motion(&self, action: &PhysicalAction, sensed: Option<&Sensed>, steps: &Steps) -> Result<(), Refusal> {
        let lease = action.lease.map(|id| {
            self.lease_terms(action.token, id)
                .ok_or_else(|| Refusal::circumstance("lease_ended", "its lease has ended"))
        });
        let lease = lease.transpose()?;
        let Some((allowed, until)) = &action.allowed.0 else {
            let lost = "the gateway has restarted since it was allowed, and cannot check it against the sensors";
            return sensed.map_or(Ok(()), |_| Err(Refusal::circumstance("unsupervised", lost)));
        };
        if allowed.policy.digest() != self.policy.digest() {
            let tool = Tool::from_key(&action.tool);
            if !allowed.policy.profile(tool).has_same_entries_as(&self.policy.profile(tool)) {
                return Err(Refusal::circumstance("policy_changed", "the policy for this tool has changed; ask again"));
            }
        }
        // Without sensors, nothing is known that was not known at its decision.
        if sensed.is_none() {
            return Ok(());
        }
        let (accepted, tighter) = lease.unwrap_or((&allowed.accepted, &[]));
        let surroundings = Surroundings::merge(allowed.claimed.as_ref(), sensed);
        let limits = allowed.authority.chain().map(|link| &link.limits).chain(tighter).map(|limits| &**limits);
        let (motion, mut tiering) = (allowed.motion.lasting(until.since(self.now)), Tiering::default());
        physics::check(&motion, &allowed.profile, &Bounds::of(limits)?, &surroundings, &mut tiering, steps)?;
        self.raise_for_context(&surroundings, true, &mut tiering);
        let unseen = tiering.reasons.into_iter().find(|reason| !accepted.contains(&reason.code));
        unseen.map_or(Ok(()), |reason| Err(Refusal::circumstance(reason.code, reason.message)))
    }

    /// It is shown for as long as its token is stopped, and otherwise for as long as its outcome could be taken.
    fn unconfirmed_since(&self, action: &PhysicalAction) -> Option<Timestamp> {
        action.halted_at.filter(|_| self.state.holding(action.token).stopped_by.is_some() || !action.is_old(self.now))
    }
}
