//! What both bridges share: passing an operation through the gate, and halting the robot.

mod activity;
mod asking;
mod condition;
mod duties;
mod halting;
mod motions;

use std::sync::Arc;
use std::time::Duration;

use countersign_bridge::{Http, Supervisor};
use countersign_gate::TokenView;
use countersign_protocol::Token;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::{broadcast, watch};
use tokio::time::Instant;

pub(crate) use activity::{Activity, SUCCEEDED};
pub(crate) use asking::Refusal;
pub(crate) use condition::Condition;
pub(crate) use halting::TRY_AGAIN;

use crate::Access;
use crate::messages::{Command, CommandType};
use crate::names::Name;
use crate::operation::{Kind, Operation};
use crate::senses::Senses;
use crate::settings::{Binding, Settings};

/// A velocity that is older than this when its ALLOW comes is not sent.
const TOO_LATE: Duration = Duration::from_millis(250);

/// A velocity that has queued for this long gives way to what is behind it. That is a burst's allowance: once it is
/// spent the gate is simply slower than the stream, and a shorter one holds until it has kept up for a while.
const OVERTAKEN: Duration = Duration::from_millis(100);
const OVERTAKEN_AGAIN: Duration = Duration::from_millis(5);
const KEPT_UP: Duration = Duration::from_millis(500);

/// A gateway that takes longer over an answer counts as unreachable.
const PATIENCE: Duration = Duration::from_secs(2);

/// The means of halting. None of them needs a decision.
pub(crate) trait Robot: Send + Sync {
    fn send_zero(&self, topic: &Name, zero: Command);
    /// Returns once the commands that were sent have arrived.
    fn delivered(&self) -> BoxFuture<'_, ()>;
    /// Cancels every goal of an action, and says whether there was one.
    fn cancel_all<'a>(&'a self, action: &'a Name) -> BoxFuture<'a, Result<bool, String>>;
    /// Fires the e-stop once, and waits for the robot's confirmation.
    fn fire<'a>(&'a self, binding: &'a Binding) -> BoxFuture<'a, Result<(), String>>;
    /// The stop is over, so whoever subscribes from now on must not get it.
    fn release(&self, _binding: &Binding) {}
}

pub(crate) struct Guard {
    pub(crate) token: Token,
    pub(crate) settings: Settings,
    pub(crate) binding: Option<Binding>,
    pub(crate) senses: Senses,
    pub(crate) condition: watch::Sender<Condition>,
    /// Why the robot was halted, for clients that could not know.
    pub(crate) notices: broadcast::Sender<String>,
    pub(crate) supervisor: Arc<Supervisor>,
    gateway: Arc<Http>,
    robot: Arc<dyn Robot>,
    motions: Mutex<motions::Motions>,
    waiting: Mutex<asking::Waiting>,
    overtaken_at: Mutex<Option<Instant>>,
    /// Changes whenever the e-stop is to be fired.
    stops: watch::Sender<()>,
}

#[derive(Deserialize)]
struct Me {
    agent: Option<TokenView>,
}

/// Who sent an operation, and when.
#[derive(Clone, Copy)]
pub(crate) struct Sender {
    /// The connection, where there is one whose end halts what it started.
    pub(crate) client: Option<u64>,
    pub(crate) arrived: Instant,
    /// It has sent more since.
    pub(crate) backlog: bool,
}

impl Guard {
    /// Returns once the gateway has been heard, and has taken a first report if there is anything to report.
    pub(crate) async fn start(access: Access, settings: Settings, robot: Arc<dyn Robot>) -> Result<Arc<Self>, String> {
        let gateway = Http::new(access.locate, Arc::new(access.credential), PATIENCE);
        let Me { agent } = gateway.get("/v1/me").await.map_err(|problem| problem.detail)?;
        let own = agent.ok_or("the bridge's credential is an operator's; it needs that of an agent's token")?;
        let token = Token::clone(&own.token);
        let (binding, senses) = (settings.binding(&token)?, Senses::new(&settings, &token));
        let has_estop = binding.is_some() || settings.hardware_estop.is_some();
        let out_of_reach = has_estop.then(|| "the robot's e-stop has not been found yet".into());
        let guard = Arc::new(Self {
            condition: watch::Sender::new(Condition { out_of_reach, ..Condition::default() }),
            notices: broadcast::Sender::new(16),
            supervisor: Supervisor::new(gateway.clone()),
            motions: Mutex::default(),
            waiting: Mutex::default(),
            overtaken_at: Mutex::default(),
            stops: watch::Sender::new(()),
            binding,
            senses,
            token,
            settings,
            gateway,
            robot,
        });
        guard.take_up_duties(access.sensor_credential).await?;
        Ok(guard)
    }

    /// Asks the gate, and on an ALLOW that nothing has overtaken calls `send`, which must not wait.
    /// A refusal is for the caller to pass on to [`Self::refuse`], like those of its own.
    pub(crate) async fn perform(
        self: &Arc<Self>,
        operation: &Operation,
        sender: Sender,
        send: impl FnOnce() -> Result<(), String>,
    ) -> Result<Activity, Refusal> {
        let is_velocity = matches!(operation.kind, Kind::Velocity(_));
        if is_velocity && self.is_overtaken(sender) {
            let dropped = Refusal::passing("commands come faster than the gate answers, so this one was dropped");
            return Err(Refusal { halts: false, ..dropped });
        }
        self.keep_senses_honest(operation)?;
        let halts = self.motions.lock().halts();
        let running = self.ask(operation).await?;

        // Held until the command has left, so that a halt's zero can only come after it.
        let mut motions = self.motions.lock();
        let objection = match operation.kind {
            Kind::Stop => None,
            _ if is_velocity && sender.arrived.elapsed() > TOO_LATE => {
                Some(Refusal::passing("the gate's answer came too late for the command to be sent"))
            }
            _ if motions.has_later(operation, running.decision()) => {
                Some(Refusal { halts: false, ..Refusal::passing("a later command has overtaken this one") })
            }
            kind => {
                let barred = self.condition.borrow().objection_to(running.decision().physical);
                barred
                    .or_else(|| running.objection())
                    .or_else(|| motions.halted_since(halts, kind))
                    .map(Refusal::passing)
            }
        };
        match objection.map_or_else(|| send().map_err(Refusal::passing), Err) {
            Ok(()) => Ok(self.begin(&mut motions, operation, running, sender.client)),
            Err(refusal) => {
                running.abandon();
                Err(refusal)
            }
        }
    }

    /// Performs an operation that is over once it is sent, or that the guard itself follows from then on.
    pub(crate) async fn pass(
        self: &Arc<Self>,
        operation: &Operation,
        sender: Sender,
        send: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), Refusal> {
        let activity = self.perform(operation, sender, send).await?;
        match operation.kind {
            Kind::Stop => activity.running.detach(),
            Kind::Velocity(_) | Kind::Pose => _ = tokio::spawn(activity.follow_command()),
            _ => _ = tokio::spawn(activity.settle(Some(true), None)),
        }
        Ok(())
    }

    /// Whether the token may publish on a topic at all. If so and it carries velocities, every halt zeroes it.
    pub(crate) async fn admits(&self, topic: &Name, command_type: Option<CommandType>) -> bool {
        // A zero velocity is allowed exactly where the token's scope reaches, whatever else holds at the moment.
        let Ok(zero) = Operation::command(topic.clone(), &Command::Twist(Default::default())) else { return false };
        let admitted = self.keep_senses_honest(&zero).is_ok() && self.would_allow(&zero).await;
        if let Some(command_type) = command_type.filter(|_| admitted) {
            self.motions.lock().learn(topic, command_type);
        }
        admitted
    }

    /// Whether halts zero this topic, whose type must then stay as it is, for the zeros to fit.
    pub(crate) fn is_driven(&self, topic: &Name) -> bool {
        self.motions.lock().is_driven(topic)
    }

    fn is_overtaken(&self, sender: Sender) -> bool {
        let mut last = self.overtaken_at.lock();
        let patience = if last.is_some_and(|at| at.elapsed() < KEPT_UP) { OVERTAKEN_AGAIN } else { OVERTAKEN };
        let is_overtaken = sender.backlog && sender.arrived.elapsed() > patience;
        if is_overtaken {
            *last = Some(Instant::now());
        }
        is_overtaken
    }

    /// The bridge takes no context from the agent, and the agent has no say in the robot's e-stop.
    fn keep_senses_honest(&self, operation: &Operation) -> Result<(), Refusal> {
        let name = &operation.name;
        let is_guarded = self.senses.sources().any(|(topic, _)| topic == name)
            || self.binding.as_ref().is_some_and(|binding| binding.name() == name);
        if is_guarded && operation.is_published() {
            return Err(Refusal::lasting(format!(
                "the bridge guards the robot through {name}, so no agent may publish on it"
            )));
        }
        if name.is_part_of_action() && operation.kind != Kind::Subscription {
            return Err(Refusal::lasting(format!("{name} is part of an action; send or cancel a goal instead")));
        }
        Ok(())
    }
}
