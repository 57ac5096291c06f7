//! The NavigateToPose action. The agent can see the result and feedback of its own goals, and cancel only those.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::cdr::{encode, small};
use super::domain::{dds_type, topic};
use super::robot::{CANCEL_GOAL, CANCELLING, GoalId};
use super::service::{Caller, Client, Server};
use super::{Shared, sender};
use crate::guard::{Refusal, SUCCEEDED};
use crate::messages::{Encoded, NAVIGATE_TO_POSE, NavigationGoal, Time};
use crate::operation::Operation;

/// An agent whose goal has had no answer by now is told that it is rejected, and the goal is cancelled.
const ACCEPTANCE: Duration = Duration::from_secs(5);

/// How many goals can wait for a decision, and how many that have ended keep their result.
const QUEUE: usize = 16;
const REMEMBERED: usize = 64;

/// A code of `CancelGoal`'s reply.
const UNKNOWN_GOAL: u8 = 2;

/// The status UNKNOWN and an empty result, in a form that every release's NavigateToPose reads.
const NO_RESULT: Bytes = Bytes::from_static(&[0, 0, 0, 0, 1, 0, 0, 0, 0]);

struct Navigation {
    shared: Arc<Shared>,
    servers: [Server; 3],
    send_goal: Client,
    get_result: Client,
    goals: Mutex<HashMap<GoalId, Goal>>,
    ended: Mutex<VecDeque<GoalId>>,
}

struct Goal {
    result: watch::Receiver<Option<Bytes>>,
    asked_to_cancel: Arc<Notify>,
}

pub(super) fn start(shared: &Arc<Shared>) -> Result<(), String> {
    let (action, robot) = (&shared.guard.settings.navigation, &shared.robot.domain);
    let (send_goal, get_result) = (format!("{NAVIGATE_TO_POSE}_SendGoal"), format!("{NAVIGATE_TO_POSE}_GetResult"));
    let serve = |part, type_name| Server::new(&shared.agent, &action.part(part), type_name);
    let navigation = Arc::new(Navigation {
        shared: shared.clone(),
        servers: [
            serve("send_goal", &send_goal)?,
            serve("get_result", &get_result)?,
            serve("cancel_goal", CANCEL_GOAL)?,
        ],
        send_goal: Client::new(robot, &action.part("send_goal"), &send_goal)?,
        get_result: Client::new(robot, &action.part("get_result"), &get_result)?,
        goals: Mutex::default(),
        ended: Mutex::default(),
    });
    let (feedback_type, status_type) =
        (format!("{NAVIGATE_TO_POSE}_FeedbackMessage"), "action_msgs/msg/GoalStatusArray");
    let (feedback_topic, status_topic) = (action.part("feedback"), action.part("status"));
    let feedback = shared.agent.writer(&topic(&feedback_topic), &dds_type(&feedback_type), false)?;
    let status = shared.agent.writer(&topic(&status_topic), &dds_type(status_type), true)?;

    tokio::spawn(async move {
        let (this, (arrivals, mut queue)) = (&navigation, mpsc::channel(QUEUE));
        let ([send_goal, get_result, cancel], robot) = (&this.servers, &this.shared.robot.domain);
        let decide = async {
            while let Some((caller, request)) = queue.recv().await {
                this.send(caller, request).await;
            }
        };
        tokio::join!(
            decide,
            send_goal.each(|caller, request| drop(arrivals.try_send((caller, small(request))))),
            get_result.each(|caller, request| this.give_result(caller, &request)),
            cancel.each(|caller, request| cancel.reply(caller, &this.cancel(&request))),
            robot.follow(&feedback_topic, &feedback_type, |sample| {
                if sample.read().is_ok_and(|id| this.shows(&id)) {
                    let _ = feedback.write(sample);
                }
            }),
            robot.follow(&status_topic, status_type, |sample| {
                let mut all: Vec<(GoalId, Time, i8)> = sample.read().unwrap_or_default();
                all.retain(|(id, ..)| this.shows(id));
                let _ = status.write(encode(&all));
            }),
        );
    });
    Ok(())
}

impl Navigation {
    async fn send(self: &Arc<Self>, caller: Caller, request: Result<Bytes, String>) {
        let (guard, [server, ..]) = (&self.shared.guard, &self.servers);
        let sent = async {
            let (id, mut goal): (GoalId, NavigationGoal) = request?.read()?;
            if id == GoalId::default() || self.goals.lock().contains_key(&id) {
                return Err(Refusal::lasting("a goal needs an id of its own"));
            }
            goal.pose.default_to(guard.senses.frame.as_deref());
            let (operation, mut reply) = (Operation::navigation(guard.settings.navigation.clone(), &goal)?, None);
            let send = || self.send_goal.call(&encode(&(id, &goal))).map(|awaited| reply = Some(awaited));
            let activity = guard.perform(&operation, sender(), send).await?;
            Ok((id, activity, reply.ok_or_else(|| Refusal::lasting("the goal was not sent"))?))
        };
        match sent.await {
            Ok((id, activity, reply)) => {
                let ((ended, result), asked_to_cancel) = (watch::channel(None), Arc::new(Notify::new()));
                self.goals.lock().insert(id, Goal { result, asked_to_cancel: asked_to_cancel.clone() });
                let this = self.clone();
                tokio::spawn(async move {
                    let mut result = NO_RESULT;
                    let ending = async {
                        result = this.until_ended(id, caller, reply, &asked_to_cancel).await?;
                        Some(result.first() == Some(&SUCCEEDED))
                    };
                    let cancel = || drop(this.shared.robot.cancel.call(&encode(&(id, Time::default()))));
                    activity.follow_goal(ending, &asked_to_cancel, cancel).await;
                    ended.send_replace(Some(result));
                    this.retire(id);
                });
            }
            Err(refusal) => {
                self.shared.tell(&guard.settings.navigation, &refusal.message);
                server.reply(caller, &rejection());
            }
        }
    }

    /// Passes on the robot's acceptance, and returns its result, if that can be had.
    async fn until_ended(
        &self,
        id: GoalId,
        caller: Caller,
        mut reply: oneshot::Receiver<Bytes>,
        cancel: &Notify,
    ) -> Option<Bytes> {
        let [server, ..] = &self.servers;
        let timely = timeout(ACCEPTANCE, &mut reply).await.ok().map(Result::ok);
        server.reply(caller, timely.as_ref().and_then(Option::as_ref).unwrap_or(&rejection()));
        let acceptance = match timely {
            Some(acceptance) => acceptance?,
            None => {
                cancel.notify_one();
                reply.await.ok()?
            }
        };
        if !acceptance.read::<bool>().ok()? {
            return Some(NO_RESULT);
        }
        self.get_result.call(&id).ok()?.await.ok()
    }

    fn retire(&self, id: GoalId) {
        let mut ended = self.ended.lock();
        ended.push_back(id);
        if ended.len() > REMEMBERED {
            ended.pop_front().map(|oldest| self.goals.lock().remove(&oldest));
        }
    }

    fn shows(&self, id: &GoalId) -> bool {
        self.shared.guard.condition.borrow().may_look() && self.goals.lock().contains_key(id)
    }

    fn give_result(self: &Arc<Self>, caller: Caller, request: &Bytes) {
        let awaited = request.read::<GoalId>().ok().and_then(|id| Some(self.goals.lock().get(&id)?.result.clone()));
        let this = self.clone();
        tokio::spawn(async move {
            let result = match awaited {
                Some(mut result) => result.wait_for(Option::is_some).await.ok().and_then(|result| result.clone()),
                None => None,
            };
            let [_, server, _] = &this.servers;
            server.reply(caller, &result.unwrap_or(NO_RESULT));
        });
    }

    /// Cancelling one's own goal always passes. An id of zeros means all of them.
    fn cancel(&self, request: &Bytes) -> Bytes {
        let (asked, goals) = (request.read::<GoalId>().ok(), self.goals.lock());
        let running = goals.iter().filter(|(id, goal)| {
            goal.result.borrow().is_none() && asked.is_some_and(|asked| asked == **id || asked == GoalId::default())
        });
        let cancelling: Vec<_> = running
            .inspect(|(_, goal)| goal.asked_to_cancel.notify_one())
            .map(|(id, _)| (*id, Time::default()))
            .collect();
        encode(&(if cancelling.is_empty() { UNKNOWN_GOAL } else { CANCELLING }, cancelling))
    }
}

fn rejection() -> Bytes {
    encode(&(false, Time::default()))
}
