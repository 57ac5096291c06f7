//! What can keep everything from passing, and what is done when that changes.

use std::sync::Arc;

use countersign_gate::Bar;

use super::Guard;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Condition {
    /// The gateway's last word.
    pub(crate) bar: Bar,
    pub(crate) gateway_lost: Option<String>,
    pub(crate) robot_lost: Option<String>,
    /// Which end of the robot's e-stop cannot be heard or reached.
    pub(crate) out_of_reach: Option<String>,
    pub(crate) button_pressed: bool,
    pub(crate) closing: bool,
}

impl Condition {
    pub(crate) fn objection(&self) -> Option<String> {
        let own =
            [(self.closing, "the bridge is shutting down"), (self.button_pressed, "the hardware e-stop is pressed")];
        let own = own.into_iter().find_map(|(holds, why)| holds.then_some(why));
        let told = [&self.bar.stop, &self.bar.ended, &self.gateway_lost, &self.robot_lost];
        own.or_else(|| told.into_iter().find_map(Option::as_deref)).map(String::from)
    }

    /// Only a physical action needs the e-stop.
    pub(super) fn objection_to(&self, is_physical: bool) -> Option<String> {
        self.objection().or_else(|| self.out_of_reach.clone().filter(|_| is_physical))
    }

    /// Whether subscribed data may flow. A stop leaves it flowing; without the gateway, the token may have ended.
    pub(crate) fn may_look(&self) -> bool {
        self.bar.ended.is_none() && self.gateway_lost.is_none()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.bar.stop.is_some() || self.button_pressed
    }
}

impl Guard {
    /// Changes the condition, and halts the robot if that is for the worse.
    pub(crate) fn note(self: &Arc<Self>, change: impl FnOnce(&mut Condition)) {
        let before = self.condition.borrow().clone();
        let mut now = before.clone();
        change(&mut now);
        if now == before {
            return;
        }
        self.condition.send_replace(now.clone());
        // What was sent while the robot could not be reached may not have arrived.
        let reached_again = before.robot_lost.is_some() && now.robot_lost.is_none();
        let newly_stopped = now.is_stopped() && (!before.is_stopped() || reached_again);
        match now.objection_to(true) {
            Some(why) => self.halt(&why, newly_stopped || reached_again),
            None if reached_again => self.halt("the robot can be reached again", true),
            None => {}
        }
        if newly_stopped {
            self.stops.send_replace(());
        }
        if newly_stopped || now.closing {
            self.waiting.lock().clear();
        }
        if now.out_of_reach != before.out_of_reach {
            now.out_of_reach.as_ref().inspect(|why| tracing::warn!(why, "no motion passes"));
            self.senses.changed.notify_one();
        }
        match now.objection() {
            why if why == before.objection() => {}
            Some(why) => tracing::warn!(why, "nothing passes"),
            None => tracing::info!("operations pass again"),
        }
    }
}
