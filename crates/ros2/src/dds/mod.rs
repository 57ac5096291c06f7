//! A bridge between an agent's DDS domain and the robot's. Commands cross one way, through the gate; sensor data the other.

mod cdr;
mod commands;
mod domain;
mod forwarding;
mod navigation;
mod robot;
mod service;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::guard::{Guard, Sender};
use crate::names::Name;
use crate::{Access, Bridge, Settings};
use domain::Domain;

/// DDS has no way to answer a publisher, so refusals are published here, in the agent's domain.
const STATUS_TOPIC: &str = "/countersign/status";

/// The same refusal is logged at most this often.
const LOG_EVERY: Duration = Duration::from_secs(1);

/// The options of `countersign ros2 dds`.
#[derive(clap::Args)]
pub struct Options {
    /// The agent's ROS_DOMAIN_ID
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=232))]
    agent_domain: u16,
    /// The robot's ROS_DOMAIN_ID
    #[arg(long, value_name = "M", value_parser = clap::value_parser!(u16).range(..=232))]
    robot_domain: u16,
    /// Let a topic, or those that match a glob, flow from the robot to the agent
    #[arg(long, value_name = "TOPIC")]
    forward: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

struct Shared {
    guard: Arc<Guard>,
    agent: Arc<Domain>,
    robot: Arc<robot::DdsRobot>,
    forward: Vec<String>,
    status: domain::Writer,
    logged_at: Mutex<Option<Instant>>,
}

/// Joins both domains, and starts bridging.
pub async fn start(options: Options, access: Access) -> Result<Bridge, String> {
    let Options { agent_domain, robot_domain, forward, settings } = options;
    if agent_domain == robot_domain {
        return Err("the two domains must differ, or the agent could reach the robot without the gate".into());
    }
    let (agent, domain) = (Domain::join(agent_domain)?, Domain::join(robot_domain)?);
    let robot = Arc::new(robot::DdsRobot::new(domain.clone(), &settings.navigation)?);
    let guard = Guard::start(access, settings, robot.clone()).await?;
    guard.binding.iter().try_for_each(|binding| robot.prepare(binding))?;
    tokio::spawn(robot.clone().keep_checking(guard.clone()));
    for (topic, source) in guard.senses.sources().cloned() {
        let (guard, domain) = (guard.clone(), domain.clone());
        tokio::spawn(
            async move { domain.follow(&topic, source.type_name(), |sample| guard.sense(source, &sample)).await },
        );
    }

    let status =
        agent.writer(&domain::topic(&STATUS_TOPIC.parse()?), &domain::dds_type("std_msgs/msg/String"), false)?;
    let forward = forward
        .iter()
        .map(|glob| if glob.starts_with(['/', '*']) { glob.clone() } else { format!("/{glob}") })
        .collect();
    let shared = Arc::new(Shared { guard: guard.clone(), agent, robot, forward, status, logged_at: Mutex::default() });
    navigation::start(&shared)?;
    tokio::spawn(commands::bridge_all(shared.clone()));
    tokio::spawn(forwarding::forward_all(shared.clone()));
    tokio::spawn(async move {
        let mut notices = shared.guard.notices.subscribe();
        loop {
            if let Ok(notice) = notices.recv().await {
                let _ = shared.status.write(cdr::encode(&notice));
            }
        }
    });
    Ok(Bridge { guard, address: format!("domain {agent_domain}") })
}

impl Shared {
    fn forwards(&self, topic: &Name) -> bool {
        !topic.is_part_of_action() && self.forward.iter().any(|glob| countersign_gate::glob::matches(glob, topic))
    }

    fn tell(&self, name: &Name, why: &str) {
        let _ = self.status.write(cdr::encode(&format!("{name}: {why}")));
        let mut logged_at = self.logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() >= LOG_EVERY) {
            *logged_at = Some(Instant::now());
            tracing::warn!(%name, why, "refused");
        }
    }
}

/// DDS has no connection whose end could halt anything; silence does.
fn sender() -> Sender {
    Sender { client: None, arrived: Instant::now(), backlog: false }
}
