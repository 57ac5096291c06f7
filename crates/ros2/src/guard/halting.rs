//! Pursuing a halt until the robot confirms it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use countersign_gate::Unconfirmed;
use serde::Deserialize;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::Guard;
use crate::names::Name;
use crate::operation::Kind;
use crate::settings::Binding;

/// What the robot has not confirmed is sent again this often.
pub(crate) const TRY_AGAIN: Duration = Duration::from_millis(250);

/// A call that failed is made again this often: over rosbridge each takes a connection.
const CALL_AGAIN: Duration = Duration::from_secs(1);

/// How long the robot gets to answer a call before it is made again.
const ANSWER_DUE: Duration = Duration::from_secs(5);

/// Clients are told of a halt once it is confirmed, and before that too if it takes longer than this.
const NOTICE_DUE: Duration = Duration::from_millis(100);

/// How long a server gets to answer the cancellation of goals that an earlier bridge left.
const ORPHANS_FOR: Duration = Duration::from_secs(600);

const LOOK_AGAIN: Duration = Duration::from_millis(20);

#[derive(Deserialize)]
struct Doubts {
    unconfirmed: Vec<Unconfirmed>,
}

impl Guard {
    /// `starts` is the count of motions at the halt, and each of the halted ones holds a sender of `doubts`.
    pub(super) fn see_halt_through(
        self: &Arc<Self>,
        starts: u64,
        mut doubts: mpsc::UnboundedReceiver<()>,
        notice: Option<String>,
    ) {
        let (guard, since, unsettled) = (self.clone(), Instant::now(), self.supervisor.hold_open());
        tokio::spawn(async move {
            let stands = guard.supervisor.pursue("the robot's standstill", guard.standstill(starts, since));
            let mut confirmed = std::pin::pin!(async { tokio::join!(stands, doubts.recv()) == (true, None) });
            let tell = |words| notice.as_ref().map(|why| guard.notices.send(format!("{words}: {why}")));
            let has_stood = match timeout(NOTICE_DUE, &mut confirmed).await {
                Ok(has_stood) => has_stood,
                Err(_) => {
                    tell("the robot was told to halt, which is not confirmed yet");
                    confirmed.await
                }
            };
            if has_stood {
                tell("the robot was halted");
            }
            drop(unsettled);
        });
    }

    /// Returns true once the zeros have arrived and any odometry shows that the robot stands, or false if new motion is
    /// allowed first.
    async fn standstill(&self, starts: u64, since: Instant) -> bool {
        let stands = async {
            self.robot.delivered().await;
            let mut zeroed_at = since;
            while self.senses.may_be_moving(since) {
                sleep(LOOK_AGAIN).await;
                // Outside a stop it may be a person who drives, and zeros would fight them.
                if zeroed_at.elapsed() >= TRY_AGAIN && self.condition.borrow().is_stopped() {
                    self.send_zeros(&self.motions.lock());
                    zeroed_at = Instant::now();
                }
            }
        };
        let moves_again = async {
            while self.motions.lock().starts() == starts {
                sleep(LOOK_AGAIN).await;
            }
        };
        tokio::select! {
            biased;
            () = stands => true,
            () = moves_again => false,
        }
    }

    /// Cancels every goal of an action until its server has none, and says whether it had one. It holds back while
    /// other motion is allowed there.
    pub(super) async fn cancel_until_idle(&self, action: &Name) -> bool {
        let (mut had_goal, mut has_answered) = (false, false);
        while !self.motions.lock().navigates(action) {
            match answered(self.robot.cancel_all(action)).await {
                // A goal that is only now being accepted is not in the first answer.
                Ok(false) if has_answered => break,
                Ok(has_goal) => (had_goal, has_answered) = (had_goal || has_goal, true),
                Err(cause) => {
                    tracing::debug!(%action, cause, "the robot's goals were not cancelled");
                    sleep(CALL_AGAIN).await;
                }
            }
            sleep(TRY_AGAIN).await;
        }
        had_goal
    }

    /// A goal outlasts a bridge that was killed. The gate still knows of it, and lists it once it has halted it.
    pub(super) async fn keep_cancelling_orphans(self: Arc<Self>) {
        let (mut known, mut stops) = (HashSet::new(), self.stops.subscribe());
        loop {
            if let Ok(Doubts { unconfirmed }) = self.gateway.get("/v1/estop").await {
                let own = || unconfirmed.iter().filter(|halt| halt.agent_did == self.token.agent_did);
                let new = own().filter(|halt| !known.contains(&halt.what));
                for action in new.filter_map(|halt| self.action_behind(halt.tool.as_ref()?)).collect::<HashSet<_>>() {
                    let guard = self.clone();
                    tokio::spawn(async move { timeout(ORPHANS_FOR, guard.cancel_until_idle(&action)).await });
                }
                known = own().map(|halt| halt.what.clone()).collect();
            }
            // The bridge's own goals have mostly ended by then.
            let _ = timeout(CALL_AGAIN, stops.changed()).await;
            sleep(TRY_AGAIN).await;
        }
    }

    /// The action whose goals a request may have started. A publication that is no velocity may have been a pose.
    fn action_behind(&self, tool: &str) -> Option<Name> {
        let (tool, name) = tool.split_once(' ')?;
        let name = name.parse().ok()?;
        let may_be_pose = tool == Kind::Pose.tool() && !self.is_driven(&name) && self.condition.borrow().is_stopped();
        if tool == Kind::Goal.tool() { Some(name) } else { may_be_pose.then(|| self.settings.navigation.clone()) }
    }

    /// Fires the token's binding at each stop: one call at a time, and another only while the stop holds.
    pub(super) async fn keep_firing(self: Arc<Self>, binding: Binding, mut stops: watch::Receiver<()>) {
        let what = format!("the robot's e-stop {}", binding.name());
        let mut condition = self.condition.subscribe();
        while stops.changed().await.is_ok() {
            let fire = async {
                let _unsettled = self.supervisor.hold_open();
                loop {
                    let fired = tokio::select! {
                        fired = answered(self.robot.fire(&binding)) => fired,
                        _ = stops.changed() => continue,
                    };
                    let Err(cause) = fired else { break };
                    tracing::error!(cause, "the robot has not confirmed its e-stop");
                    let _ = timeout(CALL_AGAIN, condition.wait_for(|now| !now.is_stopped())).await;
                    if !condition.borrow().is_stopped() {
                        break;
                    }
                }
            };
            self.supervisor.pursue(&what, fire).await;
            tokio::select! {
                biased;
                _ = stops.changed() => stops.mark_changed(),
                _ = condition.wait_for(|now| !now.is_stopped()) => self.robot.release(&binding),
            }
        }
    }
}

async fn answered<T>(call: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(ANSWER_DUE, call).await.unwrap_or_else(|_| Err("there was no answer".into()))
}
