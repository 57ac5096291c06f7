//! Telling those who wait on a token what has happened to it. Nobody is woken by another tree's doings.

use std::sync::Arc;

use countersign_gate::{Authority, Halted, Stop};
use countersign_protocol::Id;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::time::{Instant, timeout_at};

/// A watcher that falls further behind than this is told to look again.
const BACKLOG: usize = 64;

/// A reason for a watcher to act.
#[derive(Clone)]
pub(crate) enum News {
    /// A stop has taken effect, and may not be recorded yet.
    Stop(Arc<Stop>),
    Halted(Arc<Halted>),
    ApprovalClosed(Id),
    /// Anything may have changed.
    Changed,
}

pub(crate) struct Watchers {
    /// By tree and token.
    tokens: Mutex<HashMap<usize, HashMap<usize, Watched>>>,
    operators: broadcast::Sender<News>,
}

type Watched = (Arc<Authority>, broadcast::Sender<News>);

/// The news of one token, or for an operator that of stops.
pub(crate) struct Subscription(broadcast::Receiver<News>);

impl Default for Watchers {
    fn default() -> Self {
        Self { tokens: Mutex::default(), operators: broadcast::Sender::new(BACKLOG) }
    }
}

impl Watchers {
    pub(crate) fn subscribe(&self, authority: Option<&Arc<Authority>>) -> Subscription {
        let Some(authority) = authority else { return Subscription(self.operators.subscribe()) };
        let mut trees = self.tokens.lock();
        let watched = trees.entry(authority.tree()).or_default().entry(authority.index());
        Subscription(watched.or_insert_with(|| (authority.clone(), broadcast::Sender::new(BACKLOG))).1.subscribe())
    }

    pub(crate) fn tell_token(&self, token: &Authority, news: News) {
        if let Some((_, sender)) = self.tokens.lock().get(&token.tree()).and_then(|tokens| tokens.get(&token.index())) {
            let _ = sender.send(news);
        }
    }

    /// With `None`, of every tree.
    pub(crate) fn tell_changed(&self, tree: Option<usize>) {
        let trees = self.tokens.lock();
        let tell =
            |tokens: &HashMap<_, Watched>| tokens.values().for_each(|(_, sender)| _ = sender.send(News::Changed));
        match tree {
            Some(tree) => trees.get(&tree).into_iter().for_each(tell),
            None => trees.values().for_each(tell),
        }
        let _ = self.operators.send(News::Changed);
    }

    pub(crate) fn tell_stop(&self, stop: &Stop) {
        let (news, trees) = (News::Stop(stop.clone().into()), self.tokens.lock());
        let covered = trees.values().flat_map(HashMap::values).filter(|(authority, _)| stop.covers(authority));
        covered.map(|(_, sender)| sender).chain([&self.operators]).for_each(|sender| _ = sender.send(news.clone()));
    }

    /// Forgets the tokens that nobody watches any more.
    pub(crate) fn tidy(&self) {
        self.tokens.lock().retain(|_, tokens| {
            tokens.retain(|_, (_, sender)| sender.receiver_count() > 0);
            !tokens.is_empty()
        });
    }
}

impl Subscription {
    pub(crate) async fn next(&mut self) -> News {
        match self.0.recv().await {
            Ok(news) => news,
            Err(broadcast::error::RecvError::Lagged(_)) => News::Changed,
            Err(broadcast::error::RecvError::Closed) => std::future::pending().await,
        }
    }

    /// The next news that `matters` or that anything has changed, unless the deadline comes first.
    pub(crate) async fn wait_for(&mut self, deadline: Instant, matters: impl Fn(&News) -> bool) -> Option<News> {
        loop {
            let news = timeout_at(deadline, self.next()).await.ok()?;
            if matches!(news, News::Changed) || matters(&news) {
                return Some(news);
            }
        }
    }
}
