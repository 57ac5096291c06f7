//! What an agent asks (SINT §2.1).

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::{self, Object};
use crate::{Did, Id, Label, Magnitude, Problem, Timestamp};

const MAX_JOINTS: usize = 256;
const MAX_FRAME_BYTES: usize = 256;

/// A request to act.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SintRequest {
    #[serde(rename = "$schema", default, skip_serializing)]
    pub schema: Option<String>,
    /// Repeating an id repeats the answer, not the permission. The gateway makes one if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<Label>,
    /// Must be within 60 s of the gateway's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<Timestamp>,
    /// If given, it must be the credential's agent.
    #[serde(rename = "agentDID", default, skip_serializing_if = "Option::is_none")]
    pub agent_did: Option<Did>,
    /// If given, it must be the credential's token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_ref: Option<Label>,
    pub requested_action: Action,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_snapshot: Option<Context>,
}

impl SintRequest {
    /// A request with nothing but its action.
    pub fn new(tool_name: Label, parameters: Object) -> Self {
        let requested_action = Action { tool_name, parameters, estimated_physical_impact: None };
        Self {
            schema: None,
            request_id: None,
            timestamp: None,
            agent_did: None,
            token_ref: None,
            requested_action,
            context_snapshot: None,
        }
    }

    /// Reads a request from JSON.
    pub fn parse(bytes: &[u8], max_nesting: usize) -> Result<Self, Problem> {
        // Reading straight into the type is quicker; the general reader takes the rest and explains what is wrong.
        let direct = str::from_utf8(bytes).ok().filter(|text| text.starts_with('{')).map(serde_json::from_str::<Self>);
        match direct {
            Some(Ok(request)) if request.nesting() <= max_nesting => Ok(request),
            _ => json::parse(bytes, max_nesting),
        }
    }

    /// Refuses a member outside the parameters that is too large, since the ledger holds those whole.
    pub fn check_limits(&self) -> Result<(), Problem> {
        let impact = self.requested_action.estimated_physical_impact.as_ref();
        if impact.is_some_and(|impact| impact.affected_joints.len() > MAX_JOINTS) {
            let field = "requestedAction.estimatedPhysicalImpact.affectedJoints";
            return Err(Problem::invalid(field, format!("the limit is {MAX_JOINTS} joints")));
        }
        self.context_snapshot.as_ref().map_or(Ok(()), Context::check_limits)
    }

    /// The token that the request names, if it names one by a well-formed id.
    pub fn token_id(&self) -> Option<Id> {
        self.token_ref.as_ref()?.parse().ok()
    }

    fn nesting(&self) -> usize {
        3 + self.requested_action.parameters.values().map(json::nesting).max().unwrap_or(0)
    }
}

/// The tool and its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Action {
    pub tool_name: Label,
    #[serde(default, deserialize_with = "json::strict_object")]
    #[schemars(with = "Object")]
    pub parameters: Object,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_physical_impact: Option<Impact>,
}

/// The agent's own account of what the action does. It can tighten a decision, never loosen one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Impact {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reversible: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<i64>,
    #[serde(rename = "peakForce_N", skip_serializing_if = "Option::is_none")]
    pub peak_force_n: Option<f64>,
    #[serde(rename = "affectedJoints", deserialize_with = "json::or_default", skip_serializing_if = "Vec::is_empty")]
    pub affected_joints: Vec<Label>,
}

/// The agent's surroundings, by its own account or a sensor's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Context {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    /// Requests that share this count as one prompt in the CSML score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_id: Option<Label>,
    /// The speed as measured.
    #[serde(rename = "speed_ms", skip_serializing_if = "Option::is_none")]
    pub speed_ms: Option<Magnitude>,
    /// Anticlockwise from the x axis, or from east.
    #[serde(rename = "heading_rad", skip_serializing_if = "Option::is_none")]
    pub heading_rad: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_backend: Option<Label>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nearby_humans: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sensor_health: Option<SensorHealth>,
    /// The rate of turn as measured.
    #[serde(rename = "turnRate_rads", skip_serializing_if = "Option::is_none")]
    pub turn_rate_rads: Option<Magnitude>,
    #[serde(rename = "nearestHuman_m", skip_serializing_if = "Option::is_none")]
    pub nearest_human_m: Option<Magnitude>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment_class: Option<Environment>,
    #[serde(rename = "rosclaw_session_id", skip_serializing_if = "Option::is_none")]
    pub rosclaw_session_id: Option<Label>,
}

impl Context {
    /// Refuses a member that is too large.
    pub fn check_limits(&self) -> Result<(), Problem> {
        match self.position.as_ref().and_then(|position| position.frame.as_ref()) {
            Some(frame) if frame.len() > MAX_FRAME_BYTES => {
                Err(Problem::invalid("contextSnapshot.position.frame", format!("the limit is {MAX_FRAME_BYTES} bytes")))
            }
            _ => Ok(()),
        }
    }
}

/// The kind of place, from the least risky to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Environment {
    IndoorStructured,
    Outdoor,
    Unknown,
    SharedHuman,
}

impl fmt::Display for Environment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// How far the sensors can be trusted, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SensorHealth {
    Nominal,
    Degraded,
    Failed,
}

/// A place: `x` and `y` in metres, in `frame` or else the fence's; or `longitude` and `latitude`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Position {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub x: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub y: Option<f64>,
    /// Recorded only: a fence has no height.
    #[serde(alias = "altitude", skip_serializing_if = "Option::is_none")]
    pub z: Option<f64>,
    #[serde(alias = "frame_id", skip_serializing_if = "Option::is_none")]
    pub frame: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latitude: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longitude: Option<f64>,
}
