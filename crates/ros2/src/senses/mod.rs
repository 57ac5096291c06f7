//! The robot's own topics, turned into context for the gate. Stale data is failed data.

mod frames;
mod readings;

use std::collections::HashMap;
use std::time::Duration;

use countersign_protocol::{Context, Magnitude, Position, SensorHealth, Token};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::messages::{BOOL, Encoded, Header, Time};
use crate::names::Name;
use crate::settings::Settings;
use frames::{Frames, Placed, is_news};
use readings::{Data, Diagnostics, Odometry, Poses, Transform, Transforms};

/// The distance that is reported when nobody is seen, since JSON has no infinity.
const NOBODY_M: f64 = 1000.0;

/// Below these a robot stands, whatever the noise of its odometry.
const STANDING_MS: f64 = 0.02;
const STANDING_RADS: f64 = 0.05;

/// Diagnostics are usually published once a second.
const HEALTH_PATIENCE: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Odometry,
    Tf,
    StaticTf,
    People,
    NearestPerson,
    Health,
    HardwareStop,
}

pub(crate) struct Senses {
    settings: Settings,
    sources: Vec<(Name, Source)>,
    /// The frame of the token's fence, if that is in metres.
    pub(crate) frame: Option<String>,
    is_fenced: bool,
    has_guard: bool,
    latest: Mutex<Latest>,
    pub(crate) changed: Notify,
    pub(crate) pressed: Notify,
}

#[derive(Default)]
struct Latest {
    frames: Frames,
    odometry: Slot<Odometry>,
    people: Slot<Poses>,
    nearest: Slot<Data<f32>>,
    /// Many nodes share one topic, each with its own names.
    health: HashMap<String, (u8, Instant)>,
    is_pressed: bool,
    fault: Option<String>,
}

/// A topic's last message, or why that could not be read.
type Slot<T> = Option<(Result<T, String>, Instant)>;

impl Source {
    pub(crate) fn type_name(self) -> &'static str {
        match self {
            Self::Odometry => "nav_msgs/msg/Odometry",
            Self::Tf | Self::StaticTf => "tf2_msgs/msg/TFMessage",
            Self::People => "geometry_msgs/msg/PoseArray",
            Self::NearestPerson => "std_msgs/msg/Float32",
            Self::Health => "diagnostic_msgs/msg/DiagnosticArray",
            Self::HardwareStop => BOOL,
        }
    }
}

impl Senses {
    pub(crate) fn new(settings: &Settings, token: &Token) -> Self {
        let limits = &token.physical_constraints;
        let fence =
            limits.geofence.as_ref().and_then(|fence| fence.shape().ok()).filter(|shape| !shape.areas.is_empty());
        let tf = |topic: &str| topic.parse().ok().filter(|_| settings.has_position() || settings.people.is_some());
        let sources = [
            (settings.odometry.clone(), Source::Odometry),
            (tf("/tf"), Source::Tf),
            (tf("/tf_static"), Source::StaticTf),
            (settings.people.clone(), Source::People),
            (settings.nearest_person.clone(), Source::NearestPerson),
            (settings.health.clone(), Source::Health),
            (settings.hardware_estop.clone(), Source::HardwareStop),
        ];
        Self {
            settings: settings.clone(),
            sources: sources.into_iter().filter_map(|(topic, source)| Some((topic?, source))).collect(),
            is_fenced: fence.is_some(),
            frame: fence.and_then(|shape| shape.frame),
            has_guard: limits.proximity_guard.is_some(),
            latest: Mutex::default(),
            changed: Notify::new(),
            pressed: Notify::new(),
        }
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &(Name, Source)> {
        self.sources.iter()
    }

    pub(crate) fn has_context(&self) -> bool {
        self.settings.environment.is_some() || self.sources().any(|(_, source)| *source != Source::HardwareStop)
    }

    /// What to set, so that the token's limits can be checked without a person.
    pub(crate) fn lacking(&self) -> Option<String> {
        let settings = &self.settings;
        let options = [
            (settings.environment.is_none(), "--environment"),
            (self.frame.is_some() && !settings.has_position(), "--odometry or --base-frame"),
            (
                self.is_fenced && self.frame.is_none(),
                "a fence in a frame's metres, or another sensor for longitude and latitude",
            ),
            (
                self.has_guard && settings.people.is_none() && settings.nearest_person.is_none(),
                "--people or --nearest-person",
            ),
        ];
        let lacking: Vec<_> = options.into_iter().filter_map(|(lacks, option)| lacks.then_some(option)).collect();
        let credential = if self.has_context() { "" } else { ", with COUNTERSIGN_SENSOR_CREDENTIAL set" };
        (!lacking.is_empty())
            .then(|| format!("To know the robot's context the bridge needs {}{credential}", lacking.join(", and ")))
    }

    /// Why the last report said that the sensors had failed.
    pub(crate) fn fault(&self) -> Option<String> {
        self.latest.lock().fault.clone()
    }

    /// Takes in a message. For the hardware e-stop it returns whether that is pressed.
    pub(crate) fn hear(&self, source: Source, message: &impl Encoded) -> Option<bool> {
        let (latest, now) = (&mut *self.latest.lock(), Instant::now());
        match source {
            Source::Odometry => keep(&mut latest.odometry, message, |odometry| odometry.header.stamp),
            Source::People => keep(&mut latest.people, message, |people| people.header.stamp),
            Source::NearestPerson => keep(&mut latest.nearest, message, |_| Time::default()),
            Source::Tf | Source::StaticTf => {
                let (at, Transforms { transforms }) = ((source == Source::Tf).then_some(now), message.read().ok()?);
                for Transform { header, child_frame_id, transform } in transforms {
                    latest.frames.set(&child_frame_id, &header.frame_id, header.stamp, Placed { pose: transform, at });
                }
            }
            Source::Health => match message.read() {
                Ok(Diagnostics { status, .. }) => {
                    latest.health.extend(status.into_iter().map(|one| (one.name, (one.level, now))));
                }
                Err(fault) => {
                    latest.health.insert(format!("a message that cannot be read ({fault})"), (u8::MAX, now));
                }
            },
            Source::HardwareStop => {
                let pressed = message.read().map_or(true, |Data { data }| data);
                if !std::mem::replace(&mut latest.is_pressed, pressed) && pressed {
                    self.pressed.notify_one();
                }
                return Some(pressed);
            }
        }
        self.changed.notify_one();
        None
    }

    /// Whether there is odometry, and it has not shown since then that the robot stands.
    pub(crate) fn may_be_moving(&self, since: Instant) -> bool {
        let stands = |odometry: &Odometry| {
            let twist = odometry.twist.twist;
            twist.linear.norm() < STANDING_MS && twist.angular.norm() < STANDING_RADS
        };
        self.settings.odometry.is_some()
            && !matches!(&self.latest.lock().odometry, Some((Ok(odometry), at)) if *at > since && stands(odometry))
    }

    /// The context now, and the age of its position. `fault` is one that the topics do not show.
    pub(crate) fn context(&self, fault: Option<String>) -> (Context, Duration) {
        let latest = &mut *self.latest.lock();
        let mut context = Context { environment_class: self.settings.environment, ..Context::default() };
        let place = self.add_place(latest, &mut context);
        let (people, health) = (self.add_people(latest, &mut context), self.health(latest));
        let fault = fault.or(place.as_ref().err().or(people.as_ref().err()).or(health.as_ref().err()).cloned());
        context.sensor_health = Some(health.ok().filter(|_| fault.is_none()).unwrap_or(SensorHealth::Failed));
        match &fault {
            same if *same == latest.fault => {}
            Some(fault) => tracing::warn!(fault, "the sensors have failed"),
            None => tracing::info!("the sensors are reporting"),
        }
        latest.fault = fault;
        (context, place.unwrap_or_default())
    }

    fn add_place(&self, latest: &Latest, context: &mut Context) -> Result<Duration, String> {
        if let Some(topic) = &self.settings.odometry {
            let twist = self.fresh(topic, &latest.odometry)?.0.twist.twist;
            context.speed_ms = Some(magnitude(twist.linear.norm(), topic)?);
            context.turn_rate_rads = Some(magnitude(twist.angular.norm(), topic)?);
        }
        let Some(frame) = self.frame.as_ref().filter(|_| self.settings.has_position()) else {
            return Ok(Duration::ZERO);
        };
        let placed = self.robot_within(latest, frame)?;
        let (x, y, heading) = (placed.pose.position.x, placed.pose.position.y, placed.heading());
        magnitude(x.hypot(y) + heading.abs(), "the robot's pose")?;
        context.position = Some(Position { x: Some(x), y: Some(y), frame: Some(frame.clone()), ..Position::default() });
        context.heading_rad = Some(heading);
        Ok(placed.at.map_or(Duration::ZERO, |at| at.elapsed()))
    }

    fn add_people(&self, latest: &Latest, context: &mut Context) -> Result<(), String> {
        let mut distances = Vec::new();
        if let Some(topic) = &self.settings.nearest_person {
            distances.push((f64::from(self.fresh(topic, &latest.nearest)?.0.data), topic));
        }
        if let Some(topic) = &self.settings.people {
            let (Poses { header: Header { frame_id, .. }, poses }, _) = self.fresh(topic, &latest.people)?;
            let is_own = frame_id.is_empty() || poses.is_empty();
            let robot = if is_own { Placed::default() } else { self.robot_within(latest, frame_id)? }.pose.position;
            distances.push((NOBODY_M, topic));
            distances.extend(
                poses.iter().map(|person| ((person.position.x - robot.x).hypot(person.position.y - robot.y), topic)),
            );
        }
        for (distance, topic) in distances {
            let distance = magnitude(if distance > NOBODY_M { NOBODY_M } else { distance }, topic)?;
            context.nearest_human_m = context.nearest_human_m.filter(|nearest| *nearest < distance).or(Some(distance));
        }
        context.nearby_humans = context.nearest_human_m.map(|nearest| nearest < self.settings.nearby);
        Ok(())
    }

    fn health(&self, latest: &mut Latest) -> Result<SensorHealth, String> {
        let Some(topic) = &self.settings.health else { return Ok(SensorHealth::Nominal) };
        let patience = Duration::from(self.settings.stale_after) * HEALTH_PATIENCE;
        latest.health.retain(|_, (_, at)| at.elapsed() <= patience);
        match latest.health.iter().map(|(name, (level, _))| (*level, name)).max() {
            Some((0, _)) => Ok(SensorHealth::Nominal),
            Some((1, _)) => Ok(SensorHealth::Degraded),
            Some((_, name)) => Err(format!("{topic} reports a failure: {name}")),
            None => Err(format!("nothing new has come on {topic}")),
        }
    }

    /// Where the robot is in a frame: by TF if its own frame is named, else by odometry.
    fn robot_within(&self, latest: &Latest, frame: &str) -> Result<Placed, String> {
        let locate = |from: &str| {
            let placed =
                latest.frames.locate(from, frame).ok_or_else(|| format!("TF does not join `{from}` to `{frame}`"))?;
            let is_stale = placed.at.is_some_and(|at| at.elapsed() > self.settings.stale_after.into());
            if is_stale { Err(format!("TF has nothing new between `{from}` and `{frame}`")) } else { Ok(placed) }
        };
        match (&self.settings.base_frame, &self.settings.odometry) {
            (Some(base), _) => locate(base),
            (None, Some(topic)) => {
                let (odometry, at) = self.fresh(topic, &latest.odometry)?;
                let own = Placed { pose: odometry.pose.pose, at: Some(at) };
                match odometry.header.frame_id.as_str() {
                    _ if odometry.child_frame_id == frame => Ok(Placed::default()),
                    "" => Ok(own),
                    from => locate(from)
                        .map(|outer| outer.then(own))
                        .or_else(|fault| locate(&odometry.child_frame_id).or(Err(fault))),
                }
            }
            (None, None) => {
                Err(format!("the robot's place in `{frame}` is not known; give --base-frame or --odometry"))
            }
        }
    }

    fn fresh<'a, T>(&self, topic: &Name, slot: &'a Slot<T>) -> Result<(&'a T, Instant), String> {
        match slot {
            Some((Ok(message), at)) if at.elapsed() <= self.settings.stale_after.into() => Ok((message, *at)),
            Some((Err(fault), _)) => Err(format!("{topic} cannot be read: {fault}")),
            _ => Err(format!("nothing new has come on {topic}")),
        }
    }
}

fn keep<T: serde::de::DeserializeOwned>(slot: &mut Slot<T>, message: &impl Encoded, stamp: impl Fn(&T) -> Time) {
    let read = message.read();
    if !matches!((&*slot, &read), (Some((Ok(last), _)), Ok(next)) if !is_news(stamp(last), stamp(next))) {
        *slot = Some((read, Instant::now()));
    }
}

fn magnitude(number: f64, source: &str) -> Result<Magnitude, String> {
    number.try_into().map_err(|_| format!("{source} has a number that is negative or not finite"))
}
