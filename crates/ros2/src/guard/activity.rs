//! An operation that has gone to the robot, until its outcome is on the record.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use countersign_bridge::Running;
use countersign_gate::{Outcome, OutcomeStatus};
use countersign_protocol::Code;
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::motions::End;
use super::{Guard, TRY_AGAIN};
use crate::names::Name;
use crate::operation::Kind;

/// Of `action_msgs/GoalStatus`.
pub(crate) const SUCCEEDED: u8 = 4;

/// A goal that has not ended this long after it was cancelled by its id is cancelled with all others of its action.
const CANCEL_ALL_AFTER: Duration = Duration::from_millis(500);

/// Some servers never answer a goal that they reject. Outside a stop, one that has had no goal for this long is believed.
const PRESUMED_OVER: Duration = Duration::from_secs(30);

/// Even then the goal is cancelled for this long, in case it is accepted after all.
const STILL_CANCELLED: Duration = Duration::from_secs(3600);

/// How long an outcome waits for a gateway that is lost.
const OUTAGE: Duration = Duration::from_secs(60);

pub(crate) struct Activity {
    pub(super) guard: Arc<Guard>,
    pub(super) running: Running,
    pub(super) kind: Kind,
    pub(super) name: Name,
    /// When it runs out of time.
    pub(super) until: Instant,
    pub(super) end: oneshot::Receiver<End>,
}

impl Activity {
    /// Waits for a call to end. `ending` says whether it succeeded, if the robot has said.
    pub(crate) async fn follow_call(self, ending: impl Future<Output = Option<bool>>) {
        match timeout_at(self.until, ending).await.ok().flatten() {
            // A call cannot be taken back, so with no answer its halt stays unconfirmed.
            None if self.running.objection().is_some() => self.running.detach(),
            succeeded => self.settle(succeeded, None).await,
        }
    }

    /// Follows a velocity or a pose until it is replaced or halted.
    pub(super) async fn follow_command(mut self) {
        let (guard, is_pose) = (self.guard.clone(), self.kind == Kind::Pose);
        let end = self.ended().await;
        let halted = async {
            if is_pose {
                guard.cancel_until_idle(&guard.settings.navigation).await;
            } else {
                guard.robot.delivered().await;
            }
        };
        let why = match end {
            Some(End::Replaced) if !is_pose => return self.running.detach(),
            Some(End::Replaced | End::Stopped) => None,
            Some(End::Halted(halt)) => {
                guard.supervisor.pursue(&self.what(), halted).await;
                Some(format!("halted: {}", halt.why))
            }
            // Nothing says when a published pose was reached, so most of these are long over.
            None => {
                let _ = timeout(PRESUMED_OVER, halted).await;
                return self.running.detach();
            }
        };
        self.settle(Some(true), why).await;
    }

    /// Waits for a goal to end. It is cancelled at a halt, when the agent asks, and if its end can no longer be heard.
    pub(crate) async fn follow_goal(
        mut self,
        ending: impl Future<Output = Option<bool>>,
        asked: &Notify,
        cancel: impl Fn(),
    ) {
        let (guard, request) = (self.guard.clone(), self.running.decision().request_id.clone());
        let (mut ending, mut why) = (pin!(ending.fuse()), None);
        // A server ignores a cancellation that comes before it has accepted the goal.
        let keep_cancelling = async |every| -> Infallible {
            loop {
                cancel();
                sleep(every).await;
            }
        };
        let at_the_agent_s_wish = async {
            asked.notified().await;
            why = Some("the agent cancelled it".into());
            keep_cancelling(TRY_AGAIN).await
        };
        let (succeeded, end) = tokio::select! {
            biased;
            end = self.ended() => (None, end),
            succeeded = &mut ending => (succeeded, None),
            never = at_the_agent_s_wish => match never {},
        };
        guard.motions.lock().forget(&request);
        if succeeded.is_some() {
            return self.settle(succeeded, why).await;
        }
        if let Some(End::Halted(halt)) = &end {
            why = Some(format!("halted: {}", halt.why));
        }
        let (is_deaf, since) = (AtomicBool::new(ending.is_terminated()), Instant::now());
        let says_so = async {
            if !ending.is_terminated()
                && let Some(succeeded) = (&mut ending).await
            {
                return succeeded;
            }
            is_deaf.store(true, Relaxed);
            std::future::pending().await
        };
        let server_is_idle = async {
            loop {
                sleep(CANCEL_ALL_AFTER).await;
                let had_goal = guard.cancel_until_idle(&self.name).await;
                let is_overdue = since.elapsed() > PRESUMED_OVER && !guard.condition.borrow().is_stopped();
                if is_overdue || (had_goal && is_deaf.load(Relaxed)) {
                    break;
                }
            }
        };
        let confirmed = async {
            tokio::select! {
                biased;
                succeeded = says_so => Some(succeeded),
                () = server_is_idle => None,
                never = keep_cancelling(TRY_AGAIN) => match never {},
            }
        };
        let succeeded = guard.supervisor.pursue(&self.what(), confirmed).await;
        if let (Some(End::Halted(halt)), None) = (end, succeeded) {
            let _ = halt.doubt.send(());
        }
        let is_heard_out = ending.is_terminated();
        let in_case = async {
            if !is_heard_out {
                tokio::select! {
                    _ = timeout(STILL_CANCELLED, ending) => {}
                    never = keep_cancelling(4 * TRY_AGAIN) => match never {},
                }
            }
        };
        tokio::spawn(self.settle(succeeded, why));
        in_case.await;
    }

    pub(super) async fn settle(self, succeeded: Option<bool>, why: Option<String>) {
        const UNKNOWN: &str = "the robot did not say how it ended";
        let (status, message) = match succeeded {
            Some(true) => (OutcomeStatus::Completed, why),
            Some(false) => (OutcomeStatus::Failed, why.or(Some("the robot reported a failure".into()))),
            None => (OutcomeStatus::Failed, Some(why.map_or(UNKNOWN.into(), |why| format!("{why}; {UNKNOWN}")))),
        };
        let mut condition = self.guard.condition.subscribe();
        let _ = timeout(OUTAGE, condition.wait_for(|now| now.gateway_lost.is_none())).await;
        match self.running.finish(Outcome { status, message, result: None }).await {
            Err(problem) if problem.code != Code::NotFound => tracing::warn!(%problem, "an outcome was not recorded"),
            _ => {}
        }
    }

    /// Waits until the motion is over, and halts the robot if the cause lies with this one. `None` for a pose whose
    /// budget has run out.
    async fn ended(&mut self) -> Option<End> {
        let (guard, request) = (&self.guard, self.running.decision().request_id.clone());
        let objection = tokio::select! {
            biased;
            end = &mut self.end => return end.ok(),
            () = sleep_until(self.until) => None,
            why = self.running.halted() => Some(why),
        };
        match (objection, self.kind) {
            _ if !guard.is_under_way(&request) => {}
            (Some(why), _) => guard.halt(&why, false),
            (None, Kind::Pose) => guard.motions.lock().forget(&request),
            (None, Kind::Goal) => guard.brake("the goal's time budget ran out", false),
            (None, _) => guard.brake("no new command came in time", false),
        }
        self.end.try_recv().ok()
    }

    /// As the gate names it, so that operators see it once.
    fn what(&self) -> String {
        format!("{} {} (request {})", self.kind.tool(), self.name, self.running.decision().request_id)
    }
}
