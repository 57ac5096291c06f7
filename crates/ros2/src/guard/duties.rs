//! The guard's standing duties: heeding the gateway, reporting the senses, and passing on a press of the e-stop.

use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{SensorReport, StopRequest};
use countersign_protocol::Problem;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Guard;
use crate::messages::Encoded;
use crate::senses::Source;

const RETRY: Duration = Duration::from_millis(100);

/// The least and the most time between reports, and how long one counts.
const REPORT_GAP: Duration = Duration::from_millis(10);
const REPORT_EVERY: Duration = Duration::from_millis(100);
const REPORT_VALID_MS: u64 = 1000;

impl Guard {
    pub(super) async fn take_up_duties(self: &Arc<Self>, sensor_credential: Option<String>) -> Result<(), String> {
        if self.senses.has_context() {
            let credential = sensor_credential.ok_or(
                "to report context the bridge needs COUNTERSIGN_SENSOR_CREDENTIAL; \
                `countersign operator add NAME --role sensor` makes one",
            )?;
            let first = self.report(&credential).await;
            first.map_err(|problem| format!("cannot report context with the sensor's credential: {problem}"))?;
            tokio::spawn(self.clone().keep_reporting(credential));
        }
        self.senses.lacking().inspect(|lacking| tracing::warn!("{lacking}"));
        if let Some(binding) = self.binding.clone() {
            tokio::spawn(self.clone().keep_firing(binding, self.stops.subscribe()));
        }
        let mut word = self.supervisor.follow().await;
        word.borrow().lost.clone().map_or(Ok(()), Err)?;
        self.heed(&mut word);
        let guard = self.clone();
        tokio::spawn(async move {
            while word.changed().await.is_ok() {
                guard.heed(&mut word);
            }
        });
        tokio::spawn(self.clone().keep_latched());
        tokio::spawn(self.clone().keep_cancelling_orphans());
        Ok(())
    }

    /// Takes in a message from one of the robot's own topics.
    pub(crate) fn sense(self: &Arc<Self>, source: Source, message: &impl Encoded) {
        if let Some(pressed) = self.senses.hear(source, message) {
            self.note(|condition| condition.button_pressed = pressed);
        }
    }

    /// Takes in whether the robot has the other end of its hardware e-stop, and of the token's binding.
    pub(crate) fn note_reach(self: &Arc<Self>, hears_button: bool, reaches_binding: bool) {
        let button = self.settings.hardware_estop.as_ref().filter(|_| !hears_button);
        let button = button.map(|topic| format!("nothing on the robot publishes the hardware e-stop {topic}"));
        let binding = self.binding.as_ref().filter(|_| !reaches_binding);
        let binding =
            binding.map(|it| format!("nothing on the robot listens to the token's eStopBinding {}", it.name()));
        self.note(|condition| condition.out_of_reach = button.or(binding));
    }

    fn heed(self: &Arc<Self>, word: &mut watch::Receiver<countersign_bridge::Condition>) {
        let countersign_bridge::Condition { mut bar, stalled, lost } = word.borrow_and_update().clone();
        self.note(|condition| {
            // A gateway that has stalled knows only of the stops that came since.
            bar.stop = bar.stop.or(condition.bar.stop.clone().filter(|_| stalled.is_some()));
            (condition.bar, condition.gateway_lost) = (bar, lost);
        });
    }

    async fn keep_reporting(self: Arc<Self>, credential: String) {
        loop {
            sleep(REPORT_GAP).await;
            let _ = timeout(REPORT_EVERY, self.senses.changed.notified()).await;
            // Where reports do not arrive, the gate takes the silence for failed sensors.
            if self.condition.borrow().gateway_lost.is_none()
                && let Err(problem) = self.report(&credential).await
            {
                tracing::warn!(%problem, "the context was not reported");
                sleep(REPORT_EVERY).await;
            }
        }
    }

    async fn report(&self, credential: &str) -> Result<(), Problem> {
        let (context, age) = self.senses.context(self.condition.borrow().out_of_reach.clone());
        let (agent_did, age_ms) = (self.token.agent_did.clone(), age.as_millis() as u64);
        let report = SensorReport { agent_did, context, valid_for_ms: REPORT_VALID_MS, age_ms };
        self.gateway.post_as(credential, "/v1/context", &report).await
    }

    /// A press reaches the gateway even if the button is released first, and for as long as it is held. It is a stop
    /// of its own, so that clearing another does not lift it unseen.
    async fn keep_latched(self: Arc<Self>) {
        let stop = StopRequest { reason: Some("the robot's hardware e-stop was pressed".into()), agent_did: None };
        loop {
            self.senses.pressed.notified().await;
            let mut is_told = false;
            loop {
                if !is_told || self.condition.borrow().bar.stop.is_none() {
                    is_told = self.gateway.post::<serde::de::IgnoredAny>("/v1/estop", &stop).await.is_ok();
                }
                sleep(RETRY).await;
                let condition = self.condition.borrow();
                if is_told && (!condition.button_pressed || condition.bar.ended.is_some()) {
                    break;
                }
            }
        }
    }
}
