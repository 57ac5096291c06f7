//! The bridge's own connection to the robot, for publications, cancellations and the sensors.
//! It carries no call and nothing large, since a halt would wait behind them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, SinkExt, StreamExt};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::tungstenite::Message;

use super::reach::{self, Reach};
use super::upstream::{Socket, Upstream};
use super::wire::frame;
use crate::guard::{Guard, Robot, TRY_AGAIN};
use crate::messages::{BOOL, Command};
use crate::names::Name;
use crate::senses::Source;
use crate::settings::Binding;

const PING_EVERY: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(200);

/// Past this many unsent frames the agent's are refused. A halt's always have room.
const MAX_UNSENT: usize = 64;

pub(super) struct Control {
    pub(super) upstream: Upstream,
    pub(super) reach: Mutex<Reach>,
    outbox: mpsc::UnboundedSender<Message>,
    unsent: Mutex<usize>,
    /// Types and latches, to advertise again on each new connection.
    advertised: Mutex<BTreeMap<Name, (String, bool)>>,
    /// The number of the last ping that was sent, and of the last that was answered.
    pings: Mutex<u64>,
    pongs: watch::Sender<u64>,
    /// When the bridge published `true`. It hears those again if the button shares the topic.
    echoes: Mutex<VecDeque<Instant>>,
}

#[derive(Deserialize)]
struct Heard {
    op: String,
    topic: Option<Name>,
    #[serde(default)]
    msg: Value,
}

impl Control {
    pub(super) fn new(upstream: Upstream) -> (Arc<Self>, mpsc::UnboundedReceiver<Message>) {
        let (outbox, receiver) = mpsc::unbounded_channel();
        let (reach, unsent, advertised, pings, pongs, echoes) = Default::default();
        (Arc::new(Self { upstream, reach, outbox, unsent, advertised, pings, pongs, echoes }), receiver)
    }

    pub(super) fn advertise(&self, topic: &Name, type_name: &str, latch: bool) {
        if self.advertised.lock().get(topic).is_none_or(|(known, _)| known != type_name) {
            self.unadvertise(topic);
            self.advertised.lock().insert(topic.clone(), (type_name.into(), latch));
            self.send(advertisement(topic, type_name, latch));
        }
    }

    pub(super) fn unadvertise(&self, topic: &Name) {
        if self.advertised.lock().remove(topic).is_some() {
            self.send(frame(json!({ "op": "unadvertise", "topic": topic })));
        }
    }

    /// Publishes for the agent.
    pub(super) fn publish(&self, publication: Message) -> Result<(), String> {
        if *self.unsent.lock() >= MAX_UNSENT {
            return Err("the robot is not keeping up with what is published".into());
        }
        self.send(publication);
        Ok(())
    }

    pub(super) fn send(&self, message: Message) {
        *self.unsent.lock() += 1;
        let _ = self.outbox.send(message);
    }

    pub(super) async fn run(
        self: Arc<Self>,
        guard: Arc<Guard>,
        first: Socket,
        mut outbox: mpsc::UnboundedReceiver<Message>,
    ) {
        let mut socket = first;
        loop {
            for (topic, source) in guard.senses.sources() {
                self.send(frame(json!({ "op": "subscribe", "topic": topic, "type": source.type_name() })));
            }
            guard.note(|condition| condition.robot_lost = None);
            let cause = tokio::select! {
                cause = self.carry(&guard, &mut socket, &mut outbox) => cause,
                never = reach::keep_checking(&self, &guard) => match never {},
            };
            guard.note(|condition| condition.robot_lost = Some(format!("the rosbridge server is lost: {cause}")));
            // A server that was only slow will still read the commands that it has, so the zeros go after them.
            while let Ok(message) = outbox.try_recv() {
                if timeout(PING_EVERY, socket.send(message)).await.is_err() {
                    break;
                }
            }
            socket = loop {
                match self.upstream.connect().await {
                    Ok(socket) => break socket,
                    Err(_) => sleep(RETRY).await,
                }
            };
            while outbox.try_recv().is_ok() {}
            *self.unsent.lock() = 0;
            *self.reach.lock() = Reach::default();
            // The e-stop's topic is advertised only once it has been subscribed to.
            guard.binding.iter().for_each(|binding| _ = self.advertised.lock().remove(binding.name()));
            self.advertised
                .lock()
                .iter()
                .for_each(|(topic, (type_name, latch))| self.send(advertisement(topic, type_name, *latch)));
        }
    }

    /// Returns why the connection is of no more use.
    async fn carry(
        &self,
        guard: &Arc<Guard>,
        socket: &mut Socket,
        outbox: &mut mpsc::UnboundedReceiver<Message>,
    ) -> String {
        let (mut sink, mut stream) = socket.split();
        let writing = async {
            let mut pings = tokio::time::interval(PING_EVERY);
            loop {
                let message = tokio::select! {
                    biased;
                    Some(message) = outbox.recv() => {
                        *self.unsent.lock() -= 1;
                        message
                    }
                    _ = pings.tick() => self.ping(),
                };
                if let Err(error) = sink.send(message).await {
                    return error.to_string();
                }
            }
        };
        let reading = async {
            loop {
                match timeout(SILENCE, stream.next()).await {
                    Ok(Some(Ok(Message::Text(frame)))) => self.hear(guard, &frame),
                    Ok(Some(Ok(Message::Pong(number)))) => {
                        _ = self.pongs.send_replace(number.first_chunk().copied().map_or(0, u64::from_be_bytes));
                    }
                    Ok(Some(Ok(_))) => {}
                    Ok(Some(Err(error))) => return error.to_string(),
                    Ok(None) => return "it closed the connection".into(),
                    Err(_) => return "it has fallen silent".into(),
                }
            }
        };
        tokio::select! {
            cause = writing => cause,
            cause = reading => cause,
        }
    }

    fn ping(&self) -> Message {
        Message::Ping(self.pings.lock().to_be_bytes().to_vec().into())
    }

    fn hear(&self, guard: &Arc<Guard>, frame: &str) {
        match serde_json::from_str(frame) {
            Ok(Heard { op, topic: Some(topic), msg }) if op == "publish" => {
                let is_binding = guard.binding.as_ref().is_some_and(|binding| *binding.name() == topic);
                if is_binding && msg.get("data") == Some(&Value::Bool(true)) && self.take_echo() {
                    return;
                }
                for (_, source) in guard.senses.sources().filter(|(name, _)| *name == topic) {
                    guard.sense(*source, &msg);
                    if *source == Source::HardwareStop {
                        self.reach.lock().has_heard_button = true;
                        reach::note(self, guard);
                    }
                }
            }
            Ok(Heard { op, msg: Value::String(complaint), .. }) if op == "status" => {
                let _ = guard.notices.send(format!("the robot says: {complaint}"));
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "a frame from the robot cannot be read"),
        }
    }

    fn take_echo(&self) -> bool {
        let mut echoes = self.echoes.lock();
        echoes.retain(|sent| sent.elapsed() < SILENCE);
        echoes.pop_front().is_some()
    }

    /// A publisher that is new reaches nobody at first, so it says it again.
    async fn publish_stop(&self, topic: &Name) -> Result<(), String> {
        let is_new = !self.advertised.lock().contains_key(topic);
        self.advertise(topic, BOOL, false);
        for round in 0..if is_new { 4 } else { 1 } {
            if round > 0 {
                sleep(TRY_AGAIN).await;
            }
            self.echoes.lock().retain(|sent| sent.elapsed() < SILENCE);
            self.echoes.lock().push_back(Instant::now());
            self.send(publication(topic, &json!({ "data": true })));
        }
        self.delivered().await;
        if self.reach.lock().binding == Some(false) { Err(format!("nothing subscribes to {topic}")) } else { Ok(()) }
    }
}

impl Robot for Control {
    fn send_zero(&self, topic: &Name, zero: Command) {
        self.send(publication(topic, &zero.to_json()));
    }

    /// A server answers a ping after it has read what came before.
    fn delivered(&self) -> BoxFuture<'_, ()> {
        *self.pings.lock() += 1;
        let (number, mut pongs) = (*self.pings.lock(), self.pongs.subscribe());
        self.send(self.ping());
        async move { _ = pongs.wait_for(|answered| *answered >= number).await }.boxed()
    }

    fn cancel_all<'a>(&'a self, action: &'a Name) -> BoxFuture<'a, Result<bool, String>> {
        // A request of zeros means every goal.
        let call = json!({ "op": "call_service", "id": "cancel", "service": action.part("cancel_goal"), "args": {} });
        async move {
            let values = self.upstream.call_apart(call).await?;
            let goals = values.get("goals_canceling").and_then(Value::as_array);
            let goals = goals.filter(|_| values.get("return_code").is_none_or(|code| code == 0));
            goals.map(|goals| !goals.is_empty()).ok_or_else(|| "the server refuses to cancel".into())
        }
        .boxed()
    }

    fn fire<'a>(&'a self, binding: &'a Binding) -> BoxFuture<'a, Result<(), String>> {
        let call = match binding {
            Binding::Topic(topic) => return self.publish_stop(topic).boxed(),
            Binding::Service(service) => json!({ "op": "call_service", "id": "estop", "service": service, "args": {} }),
            // No frame tells of acceptance, but feedback implies it.
            Binding::Action(action, type_name) => json!({
                "op": "send_action_goal", "id": "estop", "action": action, "action_type": type_name,
                "args": {}, "feedback": true,
            }),
        };
        async move {
            let has_failed = self.upstream.call_apart(call).await?.get("success") == Some(&Value::Bool(false));
            if has_failed { Err("it reports a failure".into()) } else { Ok(()) }
        }
        .boxed()
    }
}

pub(super) fn advertisement(topic: &Name, type_name: &str, latch: bool) -> Message {
    frame(json!({ "op": "advertise", "topic": topic, "type": type_name, "latch": latch }))
}

pub(super) fn publication(topic: &Name, message: &Value) -> Message {
    frame(json!({ "op": "publish", "topic": topic, "msg": message }))
}
