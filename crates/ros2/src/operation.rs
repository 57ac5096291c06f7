//! What an agent wants of the robot, as the gate is asked it.

use std::time::Duration;

use countersign_protocol::json;
use serde_json::{Value, json};

use crate::messages::{Command, CommandType, NAVIGATE_TO_POSE, NavigationGoal};
use crate::names::Name;

pub(crate) struct Operation {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    type_name: Option<String>,
    /// The message, arguments or goal. This is what goes to the robot.
    pub(crate) body: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Velocity(CommandType),
    /// A velocity of zero.
    Stop,
    Pose,
    Message,
    Subscription,
    Call,
    Goal,
}

impl Operation {
    pub(crate) fn command(topic: Name, command: &Command) -> Result<Self, String> {
        let kind = match command.twist() {
            Some(twist) if twist == Default::default() => Kind::Stop,
            Some(_) => Kind::Velocity(command.of_type()),
            None => Kind::Pose,
        };
        Ok(Self::new(topic, kind, Some(command.of_type().name().into()), finite(command.to_json())?))
    }

    pub(crate) fn message(topic: Name, type_name: Option<String>, message: Value) -> Self {
        Self::new(topic, Kind::Message, type_name, message)
    }

    pub(crate) fn subscription(topic: Name) -> Self {
        Self::new(topic, Kind::Subscription, None, Value::Null)
    }

    pub(crate) fn call(service: Name, arguments: Value) -> Self {
        Self::new(service, Kind::Call, None, arguments)
    }

    pub(crate) fn goal(action: Name, type_name: String, goal: Value) -> Self {
        Self::new(action, Kind::Goal, Some(type_name), goal)
    }

    pub(crate) fn navigation(action: Name, goal: &NavigationGoal) -> Result<Self, String> {
        Ok(Self::goal(action, NAVIGATE_TO_POSE.into(), finite(json::to_value(goal))?))
    }

    fn new(name: Name, kind: Kind, type_name: Option<String>, body: Value) -> Self {
        Self { name, kind, type_name, body }
    }

    pub(crate) fn is_published(&self) -> bool {
        !matches!(self.kind, Kind::Subscription | Kind::Call | Kind::Goal)
    }

    /// The SintRequest. It has no context: that comes from the sensors alone.
    pub(crate) fn request(&self, duration: Option<Duration>) -> Value {
        let (tool, name, body) = self.kind.wording();
        let typed = self.type_name.as_deref().map(|type_name| ("type", type_name.into()));
        let members: [Option<(_, Value)>; 3] =
            [Some((name, (*self.name).into())), typed, body.map(|body| (body, self.body.clone()))];
        let parameters: Value = members.into_iter().flatten().collect();
        let impact = duration.map(|duration| json!({ "duration_ms": duration.as_millis() as u64 }));
        json!({ "requestedAction": { "toolName": tool, "parameters": parameters, "estimatedPhysicalImpact": impact } })
    }

    /// What makes one operation a repeat of another: all but the time in its header.
    pub(crate) fn essence(&self) -> String {
        let mut body = self.body.clone();
        for header in ["/header", "/pose/header"] {
            body.pointer_mut(header).and_then(Value::as_object_mut).map(|header| header.remove("stamp"));
        }
        format!("{} {:?} {body}", self.tool(), self.type_name)
    }

    /// Operations in one slot share an approval. Whatever is published on one topic is one stream.
    pub(crate) fn slot(&self) -> String {
        if self.is_published() && self.kind != Kind::Pose { self.tool() } else { self.essence() }
    }

    fn tool(&self) -> String {
        format!("{} {}", self.kind.tool(), self.name)
    }
}

impl Kind {
    pub(crate) fn tool(self) -> &'static str {
        self.wording().0
    }

    /// The tool's name, and the parameters that hold the ROS name and the body.
    fn wording(self) -> (&'static str, &'static str, Option<&'static str>) {
        match self {
            Self::Subscription => ("ros2.subscribe", "topic", None),
            Self::Call => ("ros2.call_service", "topic", Some("args")),
            Self::Goal => ("ros2.send_goal", "action", Some("goal")),
            Self::Velocity(_) | Self::Stop | Self::Pose | Self::Message => ("ros2.publish", "topic", Some("msg")),
        }
    }
}

/// JSON writes an infinity or NaN as null, so the gate would not see what the robot gets.
fn finite(message: Value) -> Result<Value, String> {
    fn has_null(value: &Value) -> bool {
        value.is_null() || value.as_object().is_some_and(|members| members.values().any(has_null))
    }
    if has_null(&message) { Err("the command has a number that is not finite".into()) } else { Ok(message) }
}
