//! The robot's domain, as the means of moving and of halting it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::cdr::encode;
use super::domain::{Domain, Endpoints, Writer, dds_type, topic};
use super::service::Client;
use crate::guard::{Guard, Robot, TRY_AGAIN};
use crate::messages::{BOOL, Command, CommandType, Time};
use crate::names::Name;
use crate::settings::Binding;

pub(super) const CANCEL_GOAL: &str = "action_msgs/srv/CancelGoal";

/// The code of `CancelGoal`'s reply when it refuses nothing.
pub(super) const CANCELLING: u8 = 0;

/// A goal's id. That of zeros stands for all goals.
pub(super) type GoalId = [u8; 16];

/// A message with no fields is one byte on the wire.
const NO_FIELDS: u8 = 0;

pub(super) struct DdsRobot {
    pub(super) domain: Arc<Domain>,
    pub(super) cancel: Client,
    writers: Mutex<HashMap<Name, Arc<Writer>>>,
    trigger: OnceLock<Trigger>,
}

enum Trigger {
    /// A transient-local subscriber matches only a transient-local writer. That one is replaced after each stop, so
    /// that it has no `true` for whoever comes later; the volatile one needs no new discovery.
    Topic {
        volatile: Box<Writer>,
        latched: Mutex<Arc<Writer>>,
    },
    Service(Box<Client>),
}

impl DdsRobot {
    pub(super) fn new(domain: Arc<Domain>, navigation: &Name) -> Result<Self, String> {
        let cancel = Client::new(&domain, &navigation.part("cancel_goal"), CANCEL_GOAL)?;
        Ok(Self { domain, cancel, writers: Mutex::default(), trigger: OnceLock::new() })
    }

    /// Discovery takes a moment, so the e-stop's writers are made long before they are needed.
    pub(super) fn prepare(&self, binding: &Binding) -> Result<(), String> {
        let client = |service: &Name, type_name: &str| Client::new(&self.domain, service, type_name).map(Box::new);
        let _ = self.trigger.set(match binding {
            Binding::Topic(name) => Trigger::Topic {
                volatile: self.domain.command_writer(&topic(name), &dds_type(BOOL))?.into(),
                latched: self.latched_writer(name)?.into(),
            },
            Binding::Service(name) => Trigger::Service(client(name, "std_srvs/srv/Trigger")?),
            Binding::Action(name, type_name) => {
                Trigger::Service(client(&name.part("send_goal"), &format!("{type_name}_SendGoal"))?)
            }
        });
        Ok(())
    }

    /// Tells the guard whenever either end of the e-stop comes or goes.
    pub(super) async fn keep_checking(self: Arc<Self>, guard: Arc<Guard>) {
        let mut others = self.domain.others.subscribe();
        loop {
            let has_button = |name| is_bool(others.borrow().writers.get(&topic(name)));
            let hears_button = guard.settings.hardware_estop.as_ref().is_some_and(has_button);
            guard.note_reach(hears_button, guard.binding.as_ref().is_some_and(|binding| self.reaches(binding)));
            if others.changed().await.is_err() {
                return;
            }
        }
    }

    pub(super) fn open(&self, name: &Name, command_type: CommandType) -> Result<Arc<Writer>, String> {
        let writer = Arc::new(self.domain.command_writer(&topic(name), &dds_type(command_type.name()))?);
        self.writers.lock().insert(name.clone(), writer.clone());
        Ok(writer)
    }

    fn reaches(&self, binding: &Binding) -> bool {
        match self.trigger.get() {
            Some(Trigger::Topic { .. }) => is_bool(self.domain.others.borrow().readers.get(&topic(binding.name()))),
            Some(Trigger::Service(client)) => client.has_server(),
            None => false,
        }
    }

    fn latched_writer(&self, name: &Name) -> Result<Arc<Writer>, String> {
        self.domain.writer(&topic(name), &dds_type(BOOL), true).map(Arc::new)
    }

    async fn trigger(&self, binding: &Binding) -> Result<(), String> {
        let is_done = match (self.trigger.get().ok_or("the bridge is still starting")?, binding) {
            (Trigger::Topic { volatile, latched }, _) => {
                let (latched, is_heard) = (latched.lock().clone(), self.reaches(binding));
                volatile.write(encode(&true)).and(latched.write(encode(&true)))?;
                tokio::join!(volatile.acknowledged(), latched.acknowledged());
                return if is_heard { Ok(()) } else { Err(format!("nothing subscribes to {}", binding.name())) };
            }
            (Trigger::Service(client), Binding::Action(..)) => {
                let id = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_le_bytes();
                client.ask(&encode(&(id, NO_FIELDS))).await?
            }
            (Trigger::Service(client), _) => client.ask(&encode(&NO_FIELDS)).await?,
        };
        if is_done { Ok(()) } else { Err("it reports a failure".into()) }
    }
}

impl Robot for DdsRobot {
    fn send_zero(&self, topic: &Name, mut zero: Command) {
        // Controllers ignore a stamped command that is old.
        if let Command::TwistStamped(stamped) = &mut zero {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            stamped.header.stamp = Time { sec: now.as_secs() as i32, nanosec: now.subsec_nanos() };
        }
        let Some(writer) = self.writers.lock().get(topic).cloned() else { return };
        if writer.write(encode(&zero)).is_err() {
            tracing::error!(%topic, "the robot is not taking commands, so its halt waits");
            tokio::spawn(async move {
                while writer.write(encode(&zero)).is_err() {
                    sleep(TRY_AGAIN).await;
                }
            });
        }
    }

    fn delivered(&self) -> BoxFuture<'_, ()> {
        let writers: Vec<_> = self.writers.lock().values().cloned().collect();
        async move { _ = join_all(writers.iter().map(|writer| writer.acknowledged())).await }.boxed()
    }

    fn cancel_all<'a>(&'a self, _navigation: &'a Name) -> BoxFuture<'a, Result<bool, String>> {
        async {
            let (code, goals): (u8, Vec<(GoalId, Time)>) =
                self.cancel.ask(&encode(&(GoalId::default(), Time::default()))).await?;
            if code == CANCELLING { Ok(!goals.is_empty()) } else { Err("the server refuses to cancel".into()) }
        }
        .boxed()
    }

    fn fire<'a>(&'a self, binding: &'a Binding) -> BoxFuture<'a, Result<(), String>> {
        self.trigger(binding).boxed()
    }

    fn release(&self, binding: &Binding) {
        if let Some(Trigger::Topic { latched, .. }) = self.trigger.get() {
            match self.latched_writer(binding.name()) {
                Ok(fresh) => *latched.lock() = fresh,
                Err(error) => tracing::error!(error, "the e-stop stays latched"),
            }
        }
    }
}

fn is_bool(endpoints: Option<&Endpoints>) -> bool {
    endpoints.is_some_and(|endpoints| endpoints.dds_type == dds_type(BOOL))
}
