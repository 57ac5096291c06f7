//! Bridges that put the gate between an agent and a ROS 2 robot. They translate and halt; they never decide.

#[cfg(feature = "dds")]
pub mod dds;
pub mod rosbridge;

mod guard;
mod messages;
mod names;
mod operation;
mod senses;
mod settings;

use std::sync::Arc;
use std::time::Duration;

pub use settings::Settings;

/// How long the robot gets to confirm its last halt, and the gateway to take the outcomes.
const FAREWELL: Duration = Duration::from_secs(3);

/// Where the gateway is, and who the bridge is to it.
pub struct Access {
    pub locate: countersign_bridge::Locate,
    /// Of the token that the bridge acts as.
    pub credential: String,
    /// Of an operator with the `sensor` role.
    pub sensor_credential: Option<String>,
}

/// A running bridge.
pub struct Bridge {
    guard: Arc<guard::Guard>,
    /// Where agents reach it.
    pub address: String,
}

impl Bridge {
    /// The agent that it acts as.
    pub fn agent(&self) -> &countersign_protocol::Did {
        &self.guard.token.agent_did
    }

    /// Halts the robot, and lets nothing more through.
    pub async fn close(self) {
        self.guard.note(|condition| condition.closing = true);
        if tokio::time::timeout(FAREWELL, self.guard.supervisor.settled()).await.is_err() {
            tracing::error!("the bridge ends with a halt that is not confirmed, or not on the record");
        }
    }
}
