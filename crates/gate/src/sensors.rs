//! Context from sensors, which outranks an agent's own account. Readings live in memory; bindings are on the record.

use countersign_protocol::{Code, Context, Did, Period, Problem, Role, SensorHealth, Tier, Timestamp};
use foldhash::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fact::{Fact, Origin};
use crate::gate::About;
use crate::physics::Surroundings;
use crate::{Caller, Gate};

const MAX_VALIDITY_MS: u64 = 3_600_000;

/// The latest reading, by tree and sensor.
pub(crate) type Readings = HashMap<usize, HashMap<Did, Reading>>;

pub(crate) struct Reading {
    context: Context,
    at: Timestamp,
    valid_until: Timestamp,
    age_ms: u64,
}

/// What a sensor knows of an agent's surroundings.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SensorReport {
    /// The report holds for this agent's whole delegation tree.
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    #[serde(rename = "contextSnapshot")]
    pub context: Context,
    /// With no new report in this time, the sensors count as failed.
    #[serde(rename = "validFor_ms")]
    #[schemars(range(min = 1, max = MAX_VALIDITY_MS))]
    pub valid_for_ms: u64,
    /// How old the position already was when the report was sent.
    #[serde(default)]
    pub age_ms: u64,
}

/// What a tree's sensors said at the moment of a decision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sensed {
    age_ms: u64,
    context: Context,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Binding {
    sensor: Did,
    by: Did,
}

impl Gate {
    /// Takes a reading, and checks running motion against it. A sensor's first binds it to the agent, on the record.
    pub fn report(&mut self, caller: &Caller, report: &SensorReport) -> Result<(), Problem> {
        self.require_role(caller, Role::Sensor)?;
        if !(1..=MAX_VALIDITY_MS).contains(&report.valid_for_ms) {
            return Err(Problem::invalid("validFor_ms", format!("must be from 1 to {MAX_VALIDITY_MS}")));
        }
        report.context.check_limits()?;
        let sensor = caller.did();
        let trees = self.trees_of(&report.agent_did)?;
        for &(tree, token) in &trees {
            if !self.state.tree(tree).sensors.contains(sensor) {
                let binding = Binding { sensor: sensor.clone(), by: sensor.clone() };
                self.record(About::token(token, Tier::T0).by(Some(caller)), Fact::SensorBound(binding));
            }
            let reading = Reading {
                context: report.context.clone(),
                at: self.now,
                age_ms: report.age_ms,
                valid_until: self.now + Period::millis(report.valid_for_ms),
            };
            self.readings.entry(tree).or_default().insert(sensor.clone(), reading);
            self.supervise(tree);
        }
        Ok(())
    }

    /// Unbinds an agent's sensors, so that their silence no longer counts as failure. Returns them.
    pub fn release_sensors(&mut self, caller: &Caller, agent: &Did) -> Result<Vec<Did>, Problem> {
        self.require_proved(caller, Role::Admin)?;
        let mut released = Vec::new();
        for (tree, token) in self.trees_of(agent)? {
            for sensor in self.state.tree(tree).sensors.clone() {
                released.push(sensor.clone());
                self.record(
                    About::token(token, Tier::T0).by(Some(caller)),
                    Fact::SensorReleased(Binding { sensor, by: caller.did().clone() }),
                );
            }
        }
        if released.is_empty() {
            return Err(Problem::at(Code::NotFound, "agentDID", format!("no sensor is bound to {agent}")));
        }
        Ok(released)
    }

    /// The worst that the tree's sensors say, with the newest position. `None` if it has no sensors.
    pub(crate) fn sensed(&self, tree: usize) -> Option<Sensed> {
        let sensors = Some(&self.state.tree(tree).sensors).filter(|sensors| !sensors.is_empty())?;
        let mut sensed = Sensed::default();
        for sensor in sensors {
            let reading = self.readings.get(&tree).and_then(|readings| readings.get(sensor));
            let Some(reading) = reading.filter(|reading| (reading.at..=reading.valid_until).contains(&self.now)) else {
                sensed.context.sensor_health = Some(SensorHealth::Failed);
                continue;
            };
            let age_ms = self.now.since(reading.at).as_millis().saturating_add(reading.age_ms);
            if reading.context.position.is_some() && (sensed.context.position.is_none() || age_ms < sensed.age_ms) {
                sensed.age_ms = age_ms;
                take_place(&mut sensed.context, &reading.context);
            }
            take_worse(&mut sensed.context, &reading.context);
        }
        Some(sensed)
    }

    /// Each tree that an agent is in, with its newest token there.
    pub(crate) fn trees_of(&self, agent: &Did) -> Result<Vec<(usize, usize)>, Problem> {
        let trees = self.tokens_of(agent)?.iter().map(|&token| (self.state.holding(token).tree, token));
        Ok(trees.collect::<std::collections::BTreeMap<_, _>>().into_iter().collect())
    }

    pub(crate) fn fold_sensor_bound(&mut self, origin: Origin, binding: Binding) {
        if let Some(tree) = origin.token.map(|token| self.state.holding(token).tree) {
            self.state.tree_mut(tree).sensors.push(binding.sensor);
            self.start_supervising(tree, origin);
        }
    }

    pub(crate) fn fold_sensor_released(&mut self, origin: Origin, binding: Binding) {
        if let Some(tree) = origin.token.map(|token| self.state.holding(token).tree) {
            self.state.tree_mut(tree).sensors.retain(|sensor| *sensor != binding.sensor);
        }
    }
}

impl Sensed {
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }
}

impl Surroundings {
    /// The sensors' position, and for the rest the worse of their word and the agent's.
    pub(crate) fn merge(claimed: Option<&Context>, sensed: Option<&Sensed>) -> Self {
        let mut surroundings = Self { context: claimed.cloned().unwrap_or_default(), age: Period::default() };
        if let Some(sensed) = sensed {
            take_worse(&mut surroundings.context, &sensed.context);
            if sensed.context.position.is_some() {
                take_place(&mut surroundings.context, &sensed.context);
                surroundings.age = Period::millis(sensed.age_ms);
            }
        }
        surroundings
    }
}

/// A heading is only ever taken from whoever gave the position.
fn take_place(context: &mut Context, from: &Context) {
    (context.position, context.heading_rad) = (from.position.clone(), from.heading_rad);
}

fn take_worse(context: &mut Context, other: &Context) {
    context.environment_class = context.environment_class.max(other.environment_class);
    context.nearby_humans = context.nearby_humans.max(other.nearby_humans);
    context.sensor_health = context.sensor_health.max(other.sensor_health);
    for (own, other) in [(&mut context.speed_ms, other.speed_ms), (&mut context.turn_rate_rads, other.turn_rate_rads)] {
        *own = if other > *own { other } else { *own };
    }
    context.nearest_human_m =
        context.nearest_human_m.into_iter().chain(other.nearest_human_m).reduce(|a, b| if a < b { a } else { b });
}
