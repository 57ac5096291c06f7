//! Whether the robot has the other end of its e-stop, as far as rosapi knows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::control::Control;
use super::upstream::{Socket, Upstream, call};
use super::wire::frame;
use crate::guard::Guard;
use crate::messages::BOOL;
use crate::names::Name;
use crate::settings::Binding;

const CHECK_EVERY: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(2);

/// A server can keep its socket open after the part that talks to the robot has died.
const SILENCE: Duration = Duration::from_secs(5);

/// How long a subscription takes to find its publishers.
const DISCOVERY: Duration = Duration::from_millis(500);

/// A server keeps a publisher for ten seconds after its last client has left.
const LINGERING: Duration = Duration::from_secs(11);

/// What is known on the present connection. `None` where rosapi does not say.
#[derive(Default)]
pub(super) struct Reach {
    pub(super) binding: Option<bool>,
    button: Option<bool>,
    pub(super) has_heard_button: bool,
    is_checked: bool,
    answered_at: Option<Instant>,
}

/// A connection for questions to rosapi, which must not hold up a halt.
struct Rosapi<'a> {
    upstream: &'a Upstream,
    socket: Option<Socket>,
}

/// Sets up the e-stop on a new connection, and then watches both its ends.
pub(super) async fn keep_checking(control: &Control, guard: &Arc<Guard>) -> Infallible {
    let (mut rosapi, button) = (Rosapi { upstream: &control.upstream, socket: None }, &guard.settings.hardware_estop);
    if button.is_none() && guard.binding.is_none() {
        return std::future::pending().await;
    }
    guard.note(|condition| condition.out_of_reach = Some("the robot's e-stop has not been found yet".into()));
    let mut is_shared = false;
    if let Some(Binding::Topic(topic)) = &guard.binding {
        is_shared = button.as_ref() == Some(topic);
        if is_shared {
            subscribe_first(control, guard, &mut rosapi, topic).await;
        }
        control.advertise(topic, BOOL, false);
    }
    loop {
        let binding = match &guard.binding {
            Some(Binding::Topic(topic)) => {
                rosapi.nodes("subscribers", topic).await.map(|nodes| is_listed(&nodes, is_shared))
            }
            Some(Binding::Service(service)) => {
                rosapi.ask("service_node", json!({ "service": service }), "node").await.map(|node| node != "")
            }
            Some(Binding::Action(action, _)) => {
                let actions = rosapi.ask("action_servers", json!({}), "action_servers").await;
                actions.and_then(|actions| Some(actions.as_array()?.contains(&json!(action))))
            }
            None => None,
        };
        let button = match button {
            Some(topic) => rosapi.nodes("publishers", topic).await.map(|nodes| is_listed(&nodes, is_shared)),
            None => None,
        };
        {
            let reach = &mut *control.reach.lock();
            reach.answered_at = binding.or(button).map(|_| Instant::now()).or(reach.answered_at);
            (reach.binding, reach.button, reach.is_checked) =
                (binding.or(reach.binding), button.or(reach.button), true);
        }
        note(control, guard);
        sleep(CHECK_EVERY).await;
    }
}

/// Without rosapi a button must have been heard, and a binding shows only when it is fired whether it can be reached.
pub(super) fn note(control: &Control, guard: &Arc<Guard>) {
    let Reach { binding, button, has_heard_button, is_checked, answered_at } = *control.reach.lock();
    if answered_at.is_some_and(|at| at.elapsed() > SILENCE) {
        let why = "rosapi has stopped answering, so the robot's e-stop may be out of reach";
        guard.note(|condition| condition.out_of_reach = Some(why.into()));
    } else if is_checked {
        guard.note_reach(button.unwrap_or(has_heard_button), binding != Some(false));
    }
}

/// A server's own publishers are transient-local, and a subscription that it makes beside one is deaf to volatile ones.
/// The first subscription has fetched any latched press. This makes one that hears every publisher.
async fn subscribe_first(control: &Control, guard: &Guard, rosapi: &mut Rosapi<'_>, topic: &Name) {
    let mut condition = guard.condition.subscribe();
    sleep(DISCOVERY).await;
    loop {
        // A stop advertises the topic at once.
        let _ = condition.wait_for(|now| !now.is_stopped()).await;
        control.unadvertise(topic);
        let has_gone = async {
            while rosapi.nodes("publishers", topic).await.is_some_and(|nodes| nodes.iter().any(is_server)) {
                sleep(CHECK_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            _ = condition.wait_for(|now| now.is_stopped()) => {}
            _ = timeout(LINGERING, has_gone) => break,
        }
    }
    let qos = json!({ "history": "keep_last", "depth": 10, "reliability": "best_effort", "durability": "volatile" });
    control.send(frame(json!({ "op": "unsubscribe", "topic": topic })));
    control.send(frame(json!({ "op": "subscribe", "topic": topic, "type": BOOL, "qos": qos })));
}

/// Where the bridge is at both ends of a topic, the server's node may stand for the bridge alone.
fn is_listed(nodes: &[Value], is_shared: bool) -> bool {
    nodes.iter().any(|node| !(is_shared && is_server(node)))
}

fn is_server(node: &Value) -> bool {
    node.as_str().is_some_and(|name| name.contains("rosbridge"))
}

impl Rosapi<'_> {
    async fn nodes(&mut self, role: &str, topic: &Name) -> Option<Vec<Value>> {
        serde_json::from_value(self.ask(role, json!({ "topic": topic }), role).await?).ok()
    }

    /// One member of a service's answer. The node has either name, by how it was launched.
    async fn ask(&mut self, service: &str, args: Value, member: &str) -> Option<Value> {
        for node in ["rosapi", "rosapi_node"] {
            let mut socket = match self.socket.take() {
                Some(socket) => socket,
                None => self.upstream.connect().await.ok()?,
            };
            let question =
                json!({ "op": "call_service", "id": "reach", "service": format!("/{node}/{service}"), "args": args });
            let answer = timeout(PATIENCE, call(&mut socket, question)).await.ok()?.ok()?;
            self.socket = Some(socket);
            if let Ok(values) = answer {
                return values.get(member).cloned();
            }
        }
        None
    }
}
