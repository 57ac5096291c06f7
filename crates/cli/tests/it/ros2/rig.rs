//! A gateway, a bridge, and a robot that records what reaches it.

use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use crate::support::{Agent, Gateway, eventually, get, post};

/// Long enough that a slow machine does not halt a stream before the cause under test does.
pub(super) const HOLD: &[&str] = &["--hold", "/cmd_vel=5s"];
pub(super) const SENSES: &[&str] = &["--odometry", "/odom", "--nearest-person", "/person", "--hold", "/cmd_vel=5s"];

pub(super) struct Rig {
    pub(super) gateway: Gateway,
    pub(super) agent: Agent,
    pub(super) robot: Robot,
    pub(super) bridge: Child,
    pub(super) address: String,
}

#[derive(Clone)]
pub(super) struct Robot {
    frames: Arc<Mutex<Vec<Value>>>,
    /// What it publishes, 50 times a second, by topic.
    topics: Arc<Mutex<serde_json::Map<String, Value>>>,
    /// What its services answer, by name. Any other gives back its arguments.
    services: Arc<Mutex<serde_json::Map<String, Value>>>,
    hang_up: broadcast::Sender<()>,
}

pub(super) struct Client(pub(super) WebSocketStream<MaybeTlsStream<TcpStream>>);

/// A token for 0.5 m/s, with more physical constraints.
pub(super) fn limited(more: Value) -> Value {
    let mut limits =
        json!({ "maxLinearVelocity_ms": 0.5, "maxAngularVelocity_rads": 1, "eStopBinding": "topic:/estop" });
    limits.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({
        "scope": { "allowedTools": ["ros2.*"], "allowedTopics": ["*"], "allowedActions": ["*"], "deniedPatterns": ["/secret*"] },
        "physicalConstraints": limits,
    })
}

/// The same, within a square of 10 m around the origin, and not within 1 m of a person.
pub(super) fn fenced() -> Value {
    let square = json!({ "type": "Polygon", "coordinates": [[[-5, -5], [5, -5], [5, 5], [-5, 5], [-5, -5]]] });
    let features = json!([{ "type": "Feature", "properties": {}, "geometry": square }]);
    limited(
        json!({ "proximityGuard_m": 1, "geofence": { "type": "FeatureCollection", "frame": "map", "features": features } }),
    )
}

pub(super) fn odometry(frame: &str, x: f64, speed: f64) -> Value {
    json!({
        "header": { "frame_id": frame }, "child_frame_id": "base_link",
        "pose": { "pose": { "position": { "x": x } } }, "twist": { "twist": { "linear": { "x": speed } } },
    })
}

pub(super) fn goal(id: &str, x: f64) -> Value {
    json!({
        "op": "send_action_goal", "id": id, "action": "/navigate_to_pose", "action_type": "nav2_msgs/action/NavigateToPose",
        "args": { "pose": { "pose": { "position": { "x": x } } } },
    })
}

impl Rig {
    /// Indoors, with the robot at the origin and nobody near.
    pub(super) async fn new(token: Value, options: &[&str]) -> Self {
        Self::with(token, &[&["--environment", "indoor_structured"], options].concat()).await
    }

    pub(super) async fn with(token: Value, options: &[&str]) -> Self {
        let gateway = Gateway::start("[csml]\nmin_prompts = 50");
        let agent = gateway.agent("rover", token).await;
        let sensor = post(&gateway.admin(), "/v1/operators", json!({ "name": "senses", "roles": ["sensor"] })).await;
        let (robot, upstream) = Robot::start().await;
        let mut command =
            gateway.command(&["ros2", "rosbridge", "--json", "--listen", "127.0.0.1:0", "--upstream", &upstream]);
        command
            .args(options)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .env("COUNTERSIGN_CREDENTIAL", &agent.credential);
        let mut bridge =
            command.env("COUNTERSIGN_SENSOR_CREDENTIAL", sensor["credential"].as_str().unwrap()).spawn().unwrap();
        let out = bridge.stdout.take().unwrap();
        let greeting =
            tokio::task::spawn_blocking(|| serde_json::Deserializer::from_reader(out).into_iter::<Value>().next());
        let address = greeting.await.unwrap().unwrap().unwrap()["address"].as_str().unwrap().into();
        Self { gateway, agent, robot, bridge, address }
    }

    /// A client that has advertised `/cmd_vel`.
    pub(super) async fn client(&self) -> Client {
        let mut client = Client(tokio_tungstenite::connect_async(&self.address).await.unwrap().0);
        client.send(json!({ "op": "advertise", "topic": "/cmd_vel", "type": "geometry_msgs/Twist" })).await;
        client
    }

    /// A client whose command of 0.2 m/s is the last that the robot got.
    pub(super) async fn driving(&self) -> Client {
        self.until_gate_says("ALLOW", "within_limits").await;
        let mut client = self.client().await;
        self.drive_until_it_passes(&mut client, 0.2).await;
        client
    }

    /// On a slow machine a command can be too late, so it is sent until it arrives.
    pub(super) async fn drive_until_it_passes(&self, client: &mut Client, speed: f64) {
        eventually("a command reaches the robot", async || {
            client.drive(speed).await;
            client.refusals().await.is_empty() && self.robot.speeds().last() == Some(&speed)
        })
        .await;
    }

    /// Waits until the bridge's reports would give a slow command this verdict, by this rule or for this reason.
    pub(super) async fn until_gate_says(&self, verdict: &str, grounds: &str) {
        let parameters = json!({ "topic": "/cmd_vel", "linear": { "x": 0.2 } });
        let request = crate::support::request("ros2.publish", parameters);
        eventually(grounds, async || {
            let decision = post(&self.agent.client, "/v1/check", request.clone()).await;
            decision["decision"] == verdict && decision["rationale"].to_string().contains(grounds)
        })
        .await;
    }

    /// Waits for a zero, and for the ledger to give this cause for it.
    pub(super) async fn halts_because(&self, cause: &str) {
        self.robot.stands().await;
        self.records("ACTION_COMPLETED", cause).await;
    }

    pub(super) async fn records(&self, event_type: &str, text: &str) {
        eventually(text, async || {
            self.events(event_type).await.iter().any(|event| event["detail"].to_string().contains(text))
        })
        .await;
    }

    pub(super) async fn events(&self, event_type: &str) -> Vec<Value> {
        let page = get(&self.gateway.admin(), &format!("/v1/ledger?limit=1000&eventType={event_type}")).await;
        page["events"].as_array().unwrap().clone()
    }

    /// Waits until an operator is shown a halt with these words as not confirmed, or with `false` is shown none.
    pub(super) async fn doubts(&self, words: &str, is_shown: bool) {
        let shown = async || get(&self.gateway.admin(), "/v1/estop").await["unconfirmed"].to_string();
        eventually(words, async || shown().await.contains(words) == is_shown).await;
    }

    /// Resolves the one approval that waits, and returns its id.
    pub(super) async fn resolve(&self, vote: Value) -> String {
        let pending = get(&self.gateway.admin(), "/v1/approvals/pending").await["approvals"].clone();
        assert_eq!(pending.as_array().unwrap().len(), 1, "{pending}");
        let id = pending[0]["approvalId"].as_str().unwrap();
        post(&self.gateway.admin(), &format!("/v1/approvals/{id}/resolve"), vote).await;
        id.into()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.bridge.kill();
        let _ = self.bridge.wait();
    }
}

impl Robot {
    async fn start() -> (Self, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("ws://{}", listener.local_addr().unwrap());
        let (frames, topics, services) = Default::default();
        let robot = Self { frames, topics, services, hang_up: broadcast::Sender::new(1) };
        robot.serves("/rosapi/publishers", json!({ "publishers": ["/rover"] }));
        robot.serves("/navigate_to_pose/_action/cancel_goal", json!({ "return_code": 0, "goals_canceling": [] }));
        robot.publish("/odom", odometry("map", 0.0, 0.0));
        robot.publish("/person", json!({ "data": 20 }));
        let serving = robot.clone();
        // A thread of its own, so that it goes on answering while a test waits for a command.
        let listener = listener.into_std().unwrap();
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let listener = TcpListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(serving.clone().serve(stream));
                }
            });
        });
        (robot, url)
    }

    /// Goals run until they are cancelled, but for one whose id is `quick`, and one whose id is `stubborn`.
    async fn serve(self, stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let (mut socket, mut hang_up) = (tokio_tungstenite::accept_async(stream).await.ok()?, self.hang_up.subscribe());
        let (mut subscribed, mut goals, mut ticks) =
            (Vec::new(), Vec::new(), tokio::time::interval(Duration::from_millis(20)));
        loop {
            let mut replies = Vec::new();
            tokio::select! {
                _ = hang_up.recv() => return None,
                _ = ticks.tick() => {
                    let topics = self.topics.lock().unwrap();
                    let due = topics.iter().filter(|(topic, message)| !message.is_null() && subscribed.contains(&json!(topic)));
                    replies.extend(due.map(|(topic, message)| json!({ "op": "publish", "topic": topic, "msg": message })));
                }
                frame = socket.next() => {
                    let Message::Text(frame) = frame?.ok()? else { continue };
                    let frame: Value = serde_json::from_str(&frame).unwrap();
                    let (id, result) = (&frame["id"], |status| json!({ "op": "action_result", "id": frame["id"], "status": status, "result": true }));
                    match frame["op"].as_str().unwrap() {
                        "subscribe" => subscribed.push(frame["topic"].clone()),
                        "unsubscribe" => subscribed.retain(|topic| *topic != frame["topic"]),
                                                "call_service" => replies.push(json!({ "op": "service_response", "id": id, "result": true, "values": self.answer(&frame) })),
                        "send_action_goal" if id == "stubborn" => {}
                        "send_action_goal" if id == "quick" => replies.push(result(4)),
                        "send_action_goal" => goals.push(id.clone()),
                        "cancel_action_goal" => replies.extend(goals.extract_if(.., |goal| goal == id).map(|_| result(5))),
                        _ => {}
                    }
                    self.frames.lock().unwrap().push(frame);
                }
            }
            for reply in replies {
                socket.send(Message::text(reply.to_string())).await.ok()?;
            }
        }
    }

    /// Null makes the topic fall silent.
    pub(super) fn publish(&self, topic: &str, message: Value) {
        self.topics.lock().unwrap().insert(topic.into(), message);
    }

    pub(super) fn serves(&self, service: &str, values: Value) {
        self.services.lock().unwrap().insert(service.into(), values);
    }

    fn answer(&self, call: &Value) -> Value {
        self.services.lock().unwrap().get(call["service"].as_str().unwrap()).unwrap_or(&call["args"]).clone()
    }

    pub(super) fn hang_up(&self) {
        self.hang_up.send(()).unwrap();
    }

    /// The frames of one operation on one topic, service or action.
    pub(super) fn got(&self, op: &str, name: &str) -> Vec<Value> {
        let is_named = |frame: &Value| ["topic", "service", "action"].iter().any(|member| frame[member] == name);
        self.frames.lock().unwrap().iter().filter(|frame| frame["op"] == op && is_named(frame)).cloned().collect()
    }

    pub(super) async fn gets(&self, op: &str, name: &str) -> Value {
        eventually(&format!("{op} {name}"), async || !self.got(op, name).is_empty()).await;
        self.got(op, name).remove(0)
    }

    pub(super) fn speeds(&self) -> Vec<f64> {
        self.got("publish", "/cmd_vel").iter().map(|frame| frame["msg"]["linear"]["x"].as_f64().unwrap()).collect()
    }

    pub(super) async fn stands(&self) {
        eventually("the robot gets a zero", async || self.speeds().last() == Some(&0.0)).await;
    }
}

impl Client {
    pub(super) async fn send(&mut self, frame: Value) {
        self.0.send(Message::text(frame.to_string())).await.unwrap();
    }

    pub(super) async fn drive(&mut self, speed: f64) {
        self.send(json!({ "op": "publish", "id": "drive", "topic": "/cmd_vel", "msg": { "linear": { "x": speed } } }))
            .await;
    }

    /// The next frame with this operation.
    pub(super) async fn next(&mut self, op: &str) -> Value {
        loop {
            let frame = tokio::time::timeout(Duration::from_secs(60), self.0.next()).await.unwrap().unwrap().unwrap();
            let frame: Value = serde_json::from_str(frame.to_text().unwrap()).unwrap();
            if frame["op"] == op {
                return frame;
            }
        }
    }

    /// The errors up to now: operations are answered in order, and this one is always refused.
    pub(super) async fn refusals(&mut self) -> Vec<String> {
        self.send(json!({ "op": "cancel_action_goal", "id": "mark", "action": "/none" })).await;
        let mut refusals = Vec::new();
        loop {
            let status = self.next("status").await;
            assert_eq!(status["level"], "error");
            if status["id"] == "mark" {
                return refusals;
            }
            refusals.push(status["msg"].as_str().unwrap().into());
        }
    }

    /// Requires that an operation since the last look was refused with these words.
    pub(super) async fn was_told(&mut self, words: &str) {
        let refusals = self.refusals().await;
        assert!(refusals.iter().any(|refusal| refusal.contains(words)), "{words}: {refusals:?}");
    }
}
