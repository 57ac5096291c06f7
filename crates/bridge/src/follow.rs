//! Following the stream of halts, and passing its word on to the actions that are running.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use countersign_gate::{Bar, Halts};
use countersign_protocol::{Code, Label, Problem};
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::Supervisor;
use crate::transport::is_passing;

/// The gateway speaks ten times a second. After this much silence a stop could have been missed, and an action halts.
/// One that is not physical gets long enough for the gateway to restart.
const SILENCE_FOR_MOTION: Duration = Duration::from_millis(500);
const SILENCE: Duration = Duration::from_secs(3);

pub(crate) const RETRY: Duration = Duration::from_millis(100);

/// The stream stays open this long after the last action, for the next.
const LINGER: Duration = Duration::from_secs(5);

/// The gateway's last word on a token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Condition {
    pub bar: Bar,
    /// Why the gateway cannot check motion, if it says so.
    pub stalled: Option<String>,
    /// Why it cannot be heard, if it cannot.
    pub lost: Option<String>,
}

/// The running actions, and what they go by.
#[derive(Default)]
pub(crate) struct Listeners {
    actions: HashMap<Label, Listener>,
    /// How many messages have said that anything must halt, or may have to.
    pub(crate) news: u64,
    heard_at: Option<Instant>,
    /// When the stream was last of use. `None` while nobody follows it.
    needed_at: Option<Instant>,
}

struct Listener {
    is_physical: bool,
    halt: watch::Sender<Option<String>>,
}

impl Listener {
    /// The first reason stands.
    fn halt(&self, why: &str) {
        self.halt.send_if_modified(|reason| reason.is_none() && reason.replace(why.into()).is_none());
    }
}

impl Supervisor {
    /// The gateway's word as it changes, once it has first spoken. The stream stays open while this is held.
    pub async fn follow(self: &Arc<Self>) -> watch::Receiver<Condition> {
        let mut condition = self.condition.subscribe();
        self.start_following();
        let _ = condition.changed().await;
        condition
    }

    pub(crate) fn listen(&self, id: Label, is_physical: bool) -> watch::Receiver<Option<String>> {
        let (halt, halted) = watch::channel(None);
        self.listeners.lock().actions.insert(id, Listener { is_physical, halt });
        halted
    }

    pub(crate) fn stop_listening(&self, id: &Label) {
        self.listeners.lock().actions.remove(id);
    }

    pub(crate) fn start_following(self: &Arc<Self>) {
        if self.listeners.lock().needed_at.replace(Instant::now()).is_none() {
            tokio::spawn(follow(Arc::downgrade(self)));
        }
    }

    /// When an action that began at `began` must halt, unless the gateway is heard first.
    pub(crate) fn silence_ends(&self, began: Instant, is_physical: bool) -> Instant {
        let heard_at = self.listeners.lock().heard_at.map_or(began, |at| at.max(began));
        heard_at + if is_physical { SILENCE_FOR_MOTION } else { SILENCE }
    }

    pub(crate) fn loss(&self) -> String {
        self.condition.borrow().lost.clone().unwrap_or_else(|| lost(&silent()))
    }

    fn hear(self: &Arc<Self>, Halts { bar, stalled, halted, missed }: Halts) {
        let mut listeners = self.listeners.lock();
        let is_first = listeners.heard_at.replace(Instant::now()).is_none();
        listeners.news += u64::from(missed || bar.reason().is_some() || !halted.is_empty());
        if let Some(why) = bar.reason() {
            listeners.actions.values().for_each(|action| action.halt(why));
        }
        for one in halted {
            listeners.actions.get(&one.request_id).inspect(|action| action.halt(&one.reason));
        }
        if let Some(why) = &stalled {
            listeners.actions.values().filter(|action| action.is_physical).for_each(|action| action.halt(why));
        }
        drop(listeners);
        if missed {
            self.missed.send_modify(|count| *count += 1);
        }
        let now = Condition { bar, stalled, lost: None };
        self.condition.send_if_modified(|known| std::mem::replace(known, now.clone()) != now || is_first);
        if self.is_renewal_due() {
            let own = self.clone();
            tokio::spawn(async move { own.keep_alive().await });
        }
    }

    fn lose(&self, problem: &Problem) {
        let (why, listeners) = (lost(problem), self.listeners.lock());
        let ended = listeners.actions.values().filter(|action| action.is_physical || !is_passing(problem));
        ended.for_each(|action| action.halt(&why));
        drop(listeners);
        self.condition.send_if_modified(|known| known.lost.replace(why.clone()) != Some(why));
    }

    /// Whether to go on following. Once it says no, the next action starts that afresh.
    fn is_needed(&self) -> bool {
        let mut listeners = self.listeners.lock();
        let is_used = !listeners.actions.is_empty() || self.condition.receiver_count() > 0;
        listeners.needed_at = if is_used { Some(Instant::now()) } else { listeners.needed_at };
        listeners.needed_at.take_if(|at| at.elapsed() > LINGER).is_none()
    }
}

/// Connects again whenever the stream ends or falls silent.
async fn follow(supervisor: Weak<Supervisor>) -> Option<()> {
    let needed = || supervisor.upgrade().filter(|supervisor| supervisor.is_needed());
    loop {
        let transport = needed()?.transport.clone();
        let problem = match timeout(SILENCE, transport.halts()).await.unwrap_or_else(|_| Err(silent())) {
            Err(problem) => problem,
            Ok(mut stream) => loop {
                match timeout(SILENCE_FOR_MOTION, stream.next()).await {
                    Ok(Some(Ok(halts))) => needed()?.hear(halts),
                    Ok(Some(Err(problem))) => break problem,
                    Ok(None) => break Problem::new(Code::Unavailable, "it closed the connection"),
                    Err(_) => break silent(),
                }
            },
        };
        needed()?.lose(&problem);
        sleep(RETRY).await;
    }
}

fn silent() -> Problem {
    Problem::new(Code::Unavailable, "it has fallen silent")
}

fn lost(problem: &Problem) -> String {
    format!("the gateway is lost: {problem}")
}
