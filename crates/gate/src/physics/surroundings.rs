//! The checks that need to know where the machine is and who is near it.

use std::f64::consts::TAU;

use countersign_protocol::{Context, Magnitude, Period, SensorHealth, Tier};

use super::command::Direction;
use super::geometry::{Point, Segment};
use super::{Bounds, Fence, Motion, Steps};
use crate::policy::Profile;
use crate::refusal::{Refusal, Tiering};

/// A velocity is assumed to hold at least this long.
const MIN_HORIZON_S: f64 = 1.0;

/// A measured speed may be over its limit by this share, and then by this much, before the machine is stopped.
const SPEED_TOLERANCE: f64 = 0.1;
const SPEED_NOISE: f64 = 0.02;

/// The most that a chord of a turning path may span, in radians.
const MAX_CHORD_ANGLE: f64 = 0.1;

/// The context in force for one decision.
#[derive(Clone, Debug, Default)]
pub(crate) struct Surroundings {
    pub(crate) context: Context,
    /// How old the position is.
    pub(crate) age: Period,
}

/// Checks a physical action. Returns whether every fence and guard could be checked.
pub(crate) fn check(
    motion: &Motion,
    profile: &Profile,
    bounds: &Bounds,
    surroundings: &Surroundings,
    tiering: &mut Tiering,
    steps: &Steps,
) -> Result<bool, Refusal> {
    let context = &surroundings.context;
    if let Some((guard, distance)) =
        bounds.guard.zip(context.nearest_human_m).filter(|(guard, distance)| distance.get() < *guard)
    {
        let message = format!("a person is {distance} m away, inside the guard of {guard} m (proximityGuard_m)");
        return Err(Refusal::block("proximity_guard", "contextSnapshot.nearestHuman_m", message));
    }
    if context.sensor_health == Some(SensorHealth::Failed) {
        let message = "the sensors have failed or stopped reporting; nothing physical runs until they report again";
        return Err(Refusal::defer("sensors_failed", Period::seconds(1), message));
    }
    for (measured, limit, unit) in
        [(context.speed_ms, bounds.linear, "m/s"), (context.turn_rate_rads, bounds.angular, "rad/s")]
    {
        let is_over =
            |(measured, limit): &(Magnitude, f64)| measured.get() > limit * (1.0 + SPEED_TOLERANCE) + SPEED_NOISE;
        if let Some((measured, limit)) = measured.zip(limit).filter(is_over) {
            let message =
                format!("the machine is measured at {:.2} {unit}, over its limit of {limit} {unit}", measured.get());
            return Err(Refusal::circumstance("measured_overspeed", message));
        }
    }
    for (place, fence) in bounds.fences.iter().enumerate() {
        let onward = motion.onward.get(place).copied().unwrap_or([true; 2]);
        let checked = check_fence(motion, profile, (fence, onward), surroundings, tiering, steps);
        steps.check().and(checked)?;
    }
    Ok((bounds.guard.is_none() || context.nearest_human_m.is_some())
        && (bounds.fences.is_empty() || context.position.is_some()))
}

fn check_fence(
    motion: &Motion,
    profile: &Profile,
    (fence, [whole_onward, centre_onward]): (&Fence, [bool; 2]),
    surroundings: &Surroundings,
    tiering: &mut Tiering,
    steps: &Steps,
) -> Result<(), Refusal> {
    let mut escalate = |code, message: &str| tiering.raise(Tier::T2, || (code, message.into()));
    let Some(position) = &surroundings.context.position else {
        if motion.speed.is_some() {
            escalate("position_unknown", "the geofence cannot be checked without a position; have a sensor report one");
        }
        return Ok(());
    };
    let field = "contextSnapshot.position";
    let start =
        fence.locate(position).map_err(|fault| Refusal::block("geofence_frame", field, format!("{field}: {fault}")))?;
    if !fence.contains(start, steps) {
        escalate("outside_geofence", "the machine is outside its geofence");
        return Ok(());
    }
    let mut radius = profile.radius_m;
    if radius > 0.0 && !fence.admits(&Segment::new(start, start), radius, steps) {
        // Otherwise nothing could ever drive it clear.
        escalate("outside_geofence", "part of the machine is outside its geofence");
        radius = 0.0;
    }
    let horizon_s = horizon_s(motion, surroundings);
    if let Some(speed) = motion.speed.filter(|speed| *speed > 0.0) {
        let reach = speed * horizon_s + profile.braking_m;
        let stays_inside = match twist(motion).zip(surroundings.context.heading_rad) {
            Some((twist, heading)) => sweep(start, heading, twist, reach / speed)
                .all(|(chord, bulge)| fence.admits(&chord, radius + bulge, steps)),
            None => fence.admits(&Segment::new(start, start), radius + reach, steps),
        };
        if !stays_inside {
            let message = format!(
                "at {speed:.2} m/s for {horizon_s:.1} s the machine could leave the geofence; slow down or turn away"
            );
            return Err(Refusal::block("geofence", "requestedAction.parameters", message));
        }
    }
    let first = motion.targets.first().and_then(|target| fence.locate(target).ok());
    let onward = if radius > 0.0 { whole_onward } else { centre_onward };
    if !(onward && first.is_none_or(|to| fence.admits(&Segment::new(start, to), radius, steps))) {
        escalate("path_leaves_geofence", "the straight path to the target leaves the geofence");
    }
    Ok(())
}

/// How long a velocity is taken to hold, from the time of the position.
pub(super) fn horizon_s(motion: &Motion, surroundings: &Surroundings) -> f64 {
    motion.duration_s.max(MIN_HORIZON_S) + surroundings.age.as_millis() as f64 / 1000.0
}

/// Forward and leftward speed and the rate of turn, if the command says exactly where it goes in the plane.
pub(super) fn twist(motion: &Motion) -> Option<[f64; 3]> {
    match (motion.linear, motion.angular) {
        (Direction::Known([x, y, _]), Direction::Absent) => Some([x, y, 0.0]),
        (Direction::Known([x, y, _]), Direction::Known([0.0, 0.0, turn])) => Some([x, y, turn]),
        _ => None,
    }
}

/// The path of a twist as chords, each with how far the true arc can stray from it.
pub(super) fn sweep(
    [x, y]: Point,
    heading: f64,
    [forward, left, turn]: [f64; 3],
    seconds: f64,
) -> impl Iterator<Item = (Segment, f64)> {
    let (speed, bearing) = (forward.hypot(left), heading + left.atan2(forward));
    // After a full turn the path repeats.
    let seconds = seconds.min(TAU / turn.abs());
    let chords = (turn.abs() * seconds / MAX_CHORD_ANGLE).ceil().max(1.0);
    let at = move |chord: f64| {
        let elapsed = seconds * chord / chords;
        let half_angle = turn * elapsed / 2.0;
        let length = speed * elapsed * if half_angle == 0.0 { 1.0 } else { half_angle.sin() / half_angle };
        let (sin, cos) = (bearing + half_angle).sin_cos();
        [x + length * cos, y + length * sin]
    };
    let step = seconds / chords;
    let bulge = speed * step * turn.abs() * step / 8.0;
    (0..chords as u32).map(move |chord| (Segment::new(at(chord.into()), at(f64::from(chord) + 1.0)), bulge))
}
