//! Reading the quantities out of a command, and the checks that need nothing else.

use countersign_protocol::json::Object;
use countersign_protocol::{Action, Period, Position};
use serde_json::Value;

use super::geometry::Segment;
use super::{Bounds, Fence, Steps};
use crate::Refusal;
use crate::path::{self, Member};
use crate::policy::{Fields, Kind, Profile};

/// What a command would do to the machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct Motion {
    pub(crate) physical: bool,
    /// A number that no limit could be applied to, in a tool that nobody has declared.
    pub(crate) stray_number: Option<String>,
    pub(super) targets: Vec<Position>,
    /// For each fence: whether the way from each target to the next stays inside, for the whole machine and for its centre.
    pub(super) onward: Vec<[bool; 2]>,
    /// The highest linear speed, if the command has any velocity.
    pub(super) speed: Option<f64>,
    /// The highest angular speed and force.
    pub(super) turn: Option<f64>,
    pub(super) force: Option<f64>,
    /// The command's velocities, where they have a direction. Several say no more than `speed` does.
    pub(super) linear: Direction,
    pub(super) angular: Direction,
    pub(super) duration_s: f64,
}

impl Motion {
    /// The same velocity, with this much of it still to come. It has no targets: a navigation stack goes around
    /// obstacles, so the straight line from where it has got to says nothing.
    pub(crate) fn lasting(&self, remaining: Period) -> Self {
        let duration_s = remaining.as_millis() as f64 / 1000.0;
        Self { duration_s, stray_number: None, targets: Vec::new(), onward: Vec::new(), ..*self }
    }

    pub(crate) fn duration(&self) -> Period {
        Period::millis((self.duration_s * 1000.0) as u64)
    }

    fn stays_inside_onward(&self, fence: &Fence, radius: f64, steps: &Steps) -> bool {
        let points = || self.targets.iter().filter_map(|target| fence.locate(target).ok());
        points().zip(points().skip(1)).all(|(from, to)| fence.admits(&Segment::new(from, to), radius, steps))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Direction {
    #[default]
    Absent,
    Known([f64; 3]),
    Any,
}

#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Linear,
    Angular,
    Force,
    Position,
}

/// Reads an action under `bounds`, and refuses it if it is over any of them.
pub(crate) fn read(action: &Action, profile: &Profile, bounds: &Bounds) -> Result<Motion, Refusal> {
    let impact = action.estimated_physical_impact.as_ref();
    let peak_force = impact.and_then(|impact| impact.peak_force_n);
    let claimed =
        peak_force.is_some_and(|force| force != 0.0) || impact.is_some_and(|impact| !impact.affected_joints.is_empty());
    let duration_s = impact.and_then(|impact| impact.duration_ms).unwrap_or(0) as f64 / 1000.0;
    let motion = Motion { physical: claimed || profile.physical == Some(true), duration_s, ..Motion::default() };
    if bounds.is_empty() {
        return Ok(motion);
    }
    let mut reader = Reader { bounds, motion, seen: [false; 4], steps: Steps::apart() };
    if profile.physical != Some(false) {
        let inherited = Inherited { frame: None, exempt: profile.physical.is_some() };
        reader.object(&Member::Root, &action.parameters, inherited)?;
        profile.fields.iter().try_for_each(|fields| reader.named_fields(fields, &action.parameters))?;
        profile.kind.into_iter().try_for_each(|kind| reader.require_kind(kind))?;
    }
    if let Some(force) = peak_force {
        reader.compare(Quantity::Force, &"requestedAction.estimatedPhysicalImpact.peakForce_N", force.abs())?;
    }
    let Reader { mut motion, steps, .. } = reader;
    if motion.targets.len() > 1 {
        let onward =
            |fence: &&Fence| [profile.radius_m, 0.0].map(|radius| motion.stays_inside_onward(fence, radius, &steps));
        motion.onward = bounds.fences.iter().map(onward).collect();
    }
    steps.check().map(|()| motion)
}

/// Whether the parameters of a twist are all zero, with nothing riding along but `topic` and `header`.
pub(crate) fn is_zero_twist(parameters: &Object) -> bool {
    let is_zero = |value: &Value| measure(value).is_some_and(|(norm, _)| norm == 0.0);
    (parameters.contains_key("linear") || parameters.contains_key("twist"))
        && parameters.iter().all(|(key, value)| match key.as_str() {
            "topic" | "header" => true,
            "linear" | "angular" => is_zero(value),
            "twist" => value.as_object().is_some_and(is_zero_twist),
            _ => false,
        })
}

struct Reader<'a> {
    bounds: &'a Bounds<'a>,
    motion: Motion,
    /// By `Quantity`.
    seen: [bool; 4],
    steps: Steps,
}

/// What a member takes over from the objects around it.
#[derive(Clone, Copy)]
struct Inherited<'v> {
    frame: Option<&'v Value>,
    /// Numbers here need no explanation.
    exempt: bool,
}

impl Reader<'_> {
    fn object<'v>(&mut self, at: &Member, members: &'v Object, mut inherited: Inherited<'v>) -> Result<(), Refusal> {
        if !self.bounds.fences.is_empty() {
            inherited.frame = frame(members).or(inherited.frame);
        }
        for (key, value) in members {
            let at = Member::Key(at, key);
            match key.as_str() {
                "linear" => self.quantity(Quantity::Linear, &at, value, inherited, true),
                "velocity" | "speed" => self.quantity(Quantity::Linear, &at, value, inherited, false),
                "angular" => self.quantity(Quantity::Angular, &at, value, inherited, true),
                "force" => self.quantity(Quantity::Force, &at, value, inherited, false),
                "peakForce_N" if !value.is_null() => self.quantity(Quantity::Force, &at, value, inherited, false),
                "position" | "target" => self.quantity(Quantity::Position, &at, value, inherited, false),
                "header" | "orientation" => self.other(&at, value, Inherited { exempt: true, ..inherited }),
                _ => self.other(&at, value, inherited),
            }?;
        }
        Ok(())
    }

    fn other<'v>(&mut self, at: &Member, value: &'v Value, inherited: Inherited<'v>) -> Result<(), Refusal> {
        let is_number = || value.is_number() || value.as_str().is_some_and(|text| text.trim().parse::<f64>().is_ok());
        match value {
            Value::Object(members) => return self.object(at, members, inherited),
            Value::Array(items) => {
                return items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, item)| self.other(&Member::Index(at, index), item, inherited));
            }
            _ if !inherited.exempt && self.motion.stray_number.is_none() && is_number() => {
                self.motion.stray_number = Some(at.to_string());
            }
            _ => {}
        }
        Ok(())
    }

    /// `in_body_frame` says that a vector's direction is relative to the machine, as in a twist.
    fn quantity<'v>(
        &mut self,
        quantity: Quantity,
        at: &Member,
        value: &'v Value,
        inherited: Inherited<'v>,
        in_body_frame: bool,
    ) -> Result<(), Refusal> {
        let read = match quantity {
            Quantity::Position => value
                .as_object()
                .and_then(|members| place(members, inherited.frame))
                .map(|place| self.target(at, place)),
            _ => measure(value)
                .map(|(norm, vector)| self.magnitude(quantity, at, norm, vector.filter(|_| in_body_frame))),
        };
        if let Some(checked) = read {
            // A position may have more in it, such as a speed to reach it at.
            let is_extra = |key: &str, value: &Value| !PLACE.contains(&key) || value.is_object() || value.is_array();
            let members = value.as_object().into_iter().flatten();
            let extras = members.filter(|(key, value)| quantity == Quantity::Position && is_extra(key, value));
            let extras: Object = extras.map(|(key, value)| (key.clone(), value.clone())).collect();
            return checked.and_then(|()| self.object(at, &extras, inherited));
        }
        // It may be a wrapper, as in `velocity: {linear, angular}` or `target: {position, orientation}`.
        let is_wrapper = value.as_object().is_some_and(|members| {
            let inner: &[&str] =
                if quantity == Quantity::Position { &["position", "pose"] } else { &["linear", "angular", "force"] };
            members.keys().any(|key| inner.contains(&key.as_str()))
                && members.values().all(|member| !member.is_number())
        });
        if self.is_limited(quantity) && !is_wrapper {
            let expected = if quantity == Quantity::Position { "a position" } else { "a finite number or vector" };
            return Err(Refusal::block(
                "unreadable_quantity",
                at,
                format!("{at} is limited by the token but is not {expected}"),
            ));
        }
        self.other(at, value, inherited)
    }

    fn magnitude(
        &mut self,
        quantity: Quantity,
        at: &Member,
        norm: f64,
        vector: Option<[f64; 3]>,
    ) -> Result<(), Refusal> {
        self.note(quantity);
        let motion = &mut self.motion;
        if quantity != Quantity::Linear {
            let highest = if quantity == Quantity::Force { &mut motion.force } else { &mut motion.turn };
            *highest = Some(highest.unwrap_or(0.0).max(norm));
        }
        if quantity != Quantity::Force {
            let linear = quantity == Quantity::Linear;
            motion.speed = Some(motion.speed.unwrap_or(0.0).max(if linear { norm } else { 0.0 }));
            let direction = if linear { &mut motion.linear } else { &mut motion.angular };
            *direction = match (*direction, vector) {
                (Direction::Absent, Some(vector)) => Direction::Known(vector),
                _ => Direction::Any,
            };
        }
        self.compare(quantity, at, norm)
    }

    fn compare(&self, quantity: Quantity, at: &dyn std::fmt::Display, norm: f64) -> Result<(), Refusal> {
        let (limit, rule, name, unit) = match quantity {
            Quantity::Linear => (self.bounds.linear, "max_linear_velocity", "maxLinearVelocity_ms", "m/s"),
            Quantity::Angular => (self.bounds.angular, "max_angular_velocity", "maxAngularVelocity_rads", "rad/s"),
            Quantity::Force | Quantity::Position => (self.bounds.force, "max_force", "maxForce_N", "N"),
        };
        // A norm that equals the limit on paper can be a rounding above it.
        let Some(limit) = limit.filter(|limit| norm > limit * (1.0 + 2.0 * f64::EPSILON)) else { return Ok(()) };
        let refusal = Refusal::block(rule, at, format!("{norm:?} {unit} is over the limit of {limit} {unit} ({name})"));
        Err(if quantity == Quantity::Force { refusal } else { refusal.overspeed(norm / limit) })
    }

    fn target(&mut self, at: &Member, place: Position) -> Result<(), Refusal> {
        self.note(Quantity::Position);
        for fence in &self.bounds.fences {
            let point =
                fence.locate(&place).map_err(|fault| Refusal::block("geofence_frame", at, format!("{at}: {fault}")))?;
            if !fence.contains(point, &self.steps) {
                self.steps.check()?;
                return Err(Refusal::block("geofence", at, format!("{at} is outside the geofence")));
            }
        }
        self.motion.targets.push(place);
        Ok(())
    }

    fn named_fields(&mut self, fields: &Fields, parameters: &Object) -> Result<(), Refusal> {
        let inherited = Inherited { frame: frame(parameters), exempt: true };
        for (quantity, path) in [
            (Quantity::Linear, &fields.linear),
            (Quantity::Angular, &fields.angular),
            (Quantity::Force, &fields.force),
            (Quantity::Position, &fields.position),
        ] {
            let Some(path) = path.as_deref() else { continue };
            let whole = path.is_empty().then(|| Value::Object(parameters.clone()));
            let at = if path.is_empty() { Member::Root } else { Member::Key(&Member::Root, path) };
            match whole.as_ref().or_else(|| path::lookup(parameters, path)) {
                Some(value) => self.quantity(quantity, &at, value, inherited, true)?,
                None if self.is_limited(quantity) => return Err(missing(&at)),
                None => {}
            }
        }
        if let Some(path) = fields.duration_s.as_deref().filter(|_| !self.bounds.fences.is_empty()) {
            let seconds = path::lookup(parameters, path).and_then(Value::as_f64);
            let seconds = seconds.ok_or_else(|| missing(&Member::Key(&Member::Root, path)))?;
            self.motion.duration_s = self.motion.duration_s.max(seconds);
        }
        Ok(())
    }

    fn require_kind(&self, kind: Kind) -> Result<(), Refusal> {
        let carried: &[(Quantity, &str)] = match kind {
            Kind::Twist if self.bounds.angular.is_some() => {
                &[(Quantity::Linear, "linear"), (Quantity::Angular, "angular")]
            }
            Kind::Twist => &[(Quantity::Linear, "linear")],
            Kind::Velocity => &[(Quantity::Linear, "velocity")],
            Kind::Pose => &[(Quantity::Position, "position")],
            Kind::Force => &[(Quantity::Force, "force")],
        };
        let absent = carried
            .iter()
            .find(|(quantity, _)| self.is_limited(*quantity) && self.seen.get(*quantity as usize) != Some(&true));
        absent.map_or(Ok(()), |(_, key)| Err(missing(&Member::Key(&Member::Root, key))))
    }

    fn note(&mut self, quantity: Quantity) {
        self.seen.iter_mut().skip(quantity as usize).take(1).for_each(|seen| *seen = true);
        self.motion.physical |=
            self.is_limited(quantity) || (quantity != Quantity::Force && self.bounds.guard.is_some());
    }

    fn is_limited(&self, quantity: Quantity) -> bool {
        let fenced = !self.bounds.fences.is_empty();
        match quantity {
            Quantity::Linear => fenced || self.bounds.linear.is_some(),
            Quantity::Angular => fenced || self.bounds.angular.is_some(),
            Quantity::Force => self.bounds.force.is_some(),
            Quantity::Position => fenced,
        }
    }
}

fn missing(at: &Member) -> Refusal {
    Refusal::block("missing_quantity", at, format!("the tool is declared to carry {at}, and it has no such number"))
}

/// The norm of a number, an array or an `{x, y, z}`, and the components of the last two.
fn measure(value: &Value) -> Option<(f64, Option<[f64; 3]>)> {
    let mut vector = [0.0; 3];
    let [x, y, z] = &mut vector;
    match value {
        Value::Number(number) => return Some((number.as_f64()?.abs(), None)),
        Value::Array(items) => {
            let norm = items.iter().try_fold(0.0, |norm: f64, item| Some(norm.hypot(item.as_f64()?)))?;
            let components = items.iter().filter_map(Value::as_f64).collect::<Vec<_>>().try_into().ok();
            return (!items.is_empty()).then_some((norm, components));
        }
        Value::Object(members) => {
            for (key, component) in members {
                let slot = match key.as_str() {
                    "x" => &mut *x,
                    "y" => &mut *y,
                    "z" => &mut *z,
                    _ => return None,
                };
                *slot = component.as_f64()?;
            }
        }
        _ => return None,
    }
    // Squaring alone would round a tiny speed down to a stop.
    let norm = (*x * *x + *y * *y + *z * *z).sqrt().max(x.abs()).max(y.abs()).max(z.abs());
    Some((norm, Some(vector)))
}

const PLACE: [&str; 8] = ["x", "y", "z", "longitude", "latitude", "altitude", "frame", "frame_id"];

fn place(members: &Object, outer_frame: Option<&Value>) -> Option<Position> {
    // Absent is `Some(None)`; anything but a number is `None`.
    let number = |key| members.get(key).map_or(Some(None), |value: &Value| value.as_f64().map(Some));
    let frame = match frame(members).or(outer_frame) {
        None => None,
        Some(name) => Some(name.as_str()?.to_owned()),
    };
    let position = Position {
        x: number("x")?,
        y: number("y")?,
        z: None,
        frame,
        longitude: number("longitude")?,
        latitude: number("latitude")?,
    };
    position.x.zip(position.y).or(position.longitude.zip(position.latitude)).map(|_| position)
}

/// The frame that an object names. If it names two, the result is no name, so that the position is unreadable.
fn frame(members: &Object) -> Option<&Value> {
    let in_header = members.get("header").and_then(|header| header.get("frame_id"));
    let mut names =
        [members.get("frame"), members.get("frame_id"), in_header].into_iter().flatten().filter(|name| !name.is_null());
    let first = names.next()?;
    Some(if names.all(|name| name == first) { first } else { &Value::Null })
}
