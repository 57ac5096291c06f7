//! The motion that is under way, and braking it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use countersign_bridge::Running;
use countersign_protocol::{Label, PolicyDecision};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::{Activity, Guard, Sender};
use crate::messages::CommandType;
use crate::names::Name;
use crate::operation::{Kind, Operation};

#[derive(Default)]
pub(super) struct Motions {
    running: HashMap<Key, Motion>,
    /// The topics that take velocities.
    driven: BTreeMap<Name, CommandType>,
    halts: u64,
    last_halt: String,
    /// How many motions have started.
    starts: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Stream(Name),
    /// The last one published: a navigation stack follows one at a time.
    Pose,
    Goal(Name, Label),
}

struct Motion {
    /// Of a stream, its latest command.
    request: Label,
    seq: Option<u64>,
    client: Option<u64>,
    follower: oneshot::Sender<End>,
}

/// What a motion's follower is told.
pub(super) enum End {
    /// The agent has sent another in its place.
    Replaced,
    /// The agent has sent a zero.
    Stopped,
    Halted(Halt),
}

pub(super) struct Halt {
    pub(super) why: String,
    /// Dropped once the robot has confirmed it. A follower that gives up without that sends on it first.
    pub(super) doubt: mpsc::UnboundedSender<()>,
}

impl Motions {
    pub(super) fn halts(&self) -> u64 {
        self.halts
    }

    pub(super) fn starts(&self) -> u64 {
        self.starts
    }

    /// Motion that was asked for before a halt does not start after it.
    pub(super) fn halted_since(&self, halts: u64, kind: Kind) -> Option<String> {
        let moves = matches!(kind, Kind::Velocity(_) | Kind::Pose | Kind::Goal);
        (moves && self.halts != halts).then(|| format!("a halt came meanwhile: {}", self.last_halt))
    }

    /// The gate supervises the command of a stream that it allowed last, so that is the one for the robot to follow.
    pub(super) fn has_later(&self, operation: &Operation, allow: &PolicyDecision) -> bool {
        let key = Key::of(operation, allow);
        key.and_then(|key| self.running.get(&key)).is_some_and(|current| current.seq > seq(allow))
    }

    /// Whether cancelling every goal of an action would hit motion that is allowed.
    pub(super) fn navigates(&self, action: &Name) -> bool {
        self.running.keys().any(|key| *key == Key::Pose || matches!(key, Key::Goal(name, _) if name == action))
    }

    pub(super) fn is_driven(&self, topic: &Name) -> bool {
        self.driven.contains_key(topic)
    }

    pub(super) fn forget(&mut self, request: &Label) {
        self.running.retain(|_, motion| motion.request != *request);
    }

    pub(super) fn learn(&mut self, topic: &Name, command_type: CommandType) {
        self.driven.insert(topic.clone(), command_type);
    }

    fn end(&mut self, key: &Key, end: End) {
        self.running.remove(key).map(|motion| motion.follower.send(end));
    }
}

impl Key {
    fn of(operation: &Operation, allow: &PolicyDecision) -> Option<Self> {
        match operation.kind {
            Kind::Velocity(_) => Some(Self::Stream(operation.name.clone())),
            Kind::Pose => Some(Self::Pose),
            Kind::Goal => Some(Self::Goal(operation.name.clone(), allow.request_id.clone())),
            Kind::Stop | Kind::Message | Kind::Subscription | Kind::Call => None,
        }
    }
}

fn seq(allow: &PolicyDecision) -> Option<u64> {
    allow.evidence.as_ref().map(|evidence| evidence.sequence_number)
}

impl Guard {
    pub(super) fn begin(
        self: &Arc<Self>,
        motions: &mut Motions,
        operation: &Operation,
        running: Running,
        mut client: Option<u64>,
    ) -> Activity {
        let (name, kind, mut lasts) = (operation.name.clone(), operation.kind, running.time_left());
        match kind {
            Kind::Velocity(command_type) => {
                motions.learn(&name, command_type);
                lasts = lasts.min(self.settings.velocity_lasts(&name));
                client = client.filter(|_| self.settings.hold(&name).is_none());
            }
            Kind::Pose => client = None,
            Kind::Goal if name == self.settings.navigation => motions.end(&Key::Pose, End::Replaced),
            Kind::Stop => motions.end(&Key::Stream(name.clone()), End::Stopped),
            Kind::Goal | Kind::Message | Kind::Subscription | Kind::Call => {}
        }
        let ((follower, end), allow) = (oneshot::channel(), running.decision());
        if let Some(key) = Key::of(operation, allow) {
            motions.end(&key, End::Replaced);
            motions
                .running
                .insert(key, Motion { request: allow.request_id.clone(), seq: seq(allow), client, follower });
            motions.starts += 1;
        }
        Activity { guard: self.clone(), running, kind, name, until: Instant::now() + lasts, end }
    }

    /// Halts the robot if this refusal falls in a running stream: the last command must not go on in its place.
    /// What has no readable name may have been meant for any stream of its sender.
    pub(crate) fn refuse(self: &Arc<Self>, name: Option<&Name>, sender: Sender, why: &str) {
        let falls_in = |key: &Key, motion: &Motion| match (key, name) {
            (Key::Stream(topic), Some(name)) => topic == name,
            (Key::Stream(_), None) => motion.client.is_none_or(|client| Some(client) == sender.client),
            _ => false,
        };
        if self.any(falls_in) {
            self.brake(&format!("a command was refused: {why}"), false);
        }
    }

    pub(crate) fn leave(self: &Arc<Self>, client: u64) {
        if self.any(|_, motion| motion.client == Some(client)) {
            self.brake("its client left", false);
        }
    }

    /// Whether a request is among the motion that is under way.
    pub(super) fn is_under_way(&self, request: &Label) -> bool {
        self.any(|_, motion| motion.request == *request)
    }

    /// Halts whatever is under way, and tells the clients. With `regardless`, zeros go out even if nothing is.
    pub(super) fn halt(self: &Arc<Self>, why: &str, regardless: bool) {
        let mut motions = self.motions.lock();
        motions.halts += 1;
        motions.last_halt = why.into();
        let is_moving = !motions.running.is_empty();
        drop(motions);
        if is_moving || regardless {
            self.brake(why, is_moving);
        }
    }

    /// Zeroes every velocity, and has every goal cancelled.
    pub(super) fn brake(self: &Arc<Self>, why: &str, tells_clients: bool) {
        let (mut motions, (doubt, doubts)) = (self.motions.lock(), mpsc::unbounded_channel());
        self.send_zeros(&motions);
        if !motions.running.is_empty() {
            tracing::info!(why, "halting the robot");
        }
        for (_, motion) in motions.running.drain() {
            let _ = motion.follower.send(End::Halted(Halt { why: why.into(), doubt: doubt.clone() }));
        }
        self.see_halt_through(motions.starts, doubts, tells_clients.then(|| why.into()));
    }

    pub(super) fn send_zeros(&self, motions: &Motions) {
        for (topic, command_type) in &motions.driven {
            command_type.zero().into_iter().for_each(|zero| self.robot.send_zero(topic, zero));
        }
    }

    fn any(&self, concerns: impl Fn(&Key, &Motion) -> bool) -> bool {
        self.motions.lock().running.iter().any(|(key, motion)| concerns(key, motion))
    }
}
