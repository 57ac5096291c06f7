//! One client's dealings with its servers, whatever carries them.

mod calls;
mod desk;
mod greeting;
mod intake;
mod listen;
mod lists;
mod merged;
mod questions;
mod relay;
mod replies;
mod tasks;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use countersign_engine::{run_large, without_panic};
use futures_util::future::join_all;
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use serde_json::json;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::watch;

pub(crate) use desk::Desk;
pub(crate) use intake::Incoming;

use self::questions::Questions;
use crate::config::{Limits, Name, ServerSpec};
use crate::guard::Kind;
use crate::task::Owned;
use crate::upstream::{Hello, Link, Said};
use crate::wire::{MODERN, Members, Message, Raw, Sink, code, meta};

/// The methods that the stateless revision has dropped.
const SESSION_METHODS: [&str; 7] = [
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    "tasks/list",
    "tasks/result",
];

/// What does not depend on the client.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) hold: Duration,
    pub(crate) notify: bool,
    pub(crate) limits: Limits,
}

pub(crate) struct Session {
    pub(crate) desk: Arc<Desk>,
    modern: bool,
    /// The one server that is offered under its own names. With `None`, all are offered as one.
    only: Option<Name>,
    links: Vec<Arc<Link>>,
    bases: HashMap<Name, Vec<PathBuf>>,
    /// For messages that belong to no request.
    outbox: Sink,
    /// By the client's id.
    in_flight: Mutex<HashMap<Raw, Owned>>,
    questions: Questions,
    /// Which server has a resource.
    routes: Mutex<HashMap<String, Name>>,
    background: Mutex<Vec<Owned>>,
    /// By server: the review that is being watched.
    reviews: Mutex<HashMap<Name, (countersign_protocol::Id, Owned)>>,
    /// Set when no more requests will come, so that those which only wait can end.
    draining: watch::Sender<bool>,
}

/// The client's end of one request.
#[derive(Clone)]
struct Client {
    session: Arc<Session>,
    sink: Sink,
    /// The request's `_meta`.
    meta: Members,
}

impl Client {
    fn is_modern(&self) -> bool {
        self.meta.has(meta::VERSION)
    }

    /// The client of a task, whose request has been answered. If it is stateless, nothing can be sent to it.
    fn absent(&self) -> Self {
        let sink = if self.is_modern() { tokio::sync::mpsc::channel(1).0 } else { self.session.outbox.clone() };
        Self { sink, ..self.clone() }
    }

    fn capabilities(&self) -> Members {
        self.meta.object(meta::CAPABILITIES)
    }
}

impl Session {
    pub(crate) fn open<'a>(
        desk: Arc<Desk>,
        only: Option<Name>,
        servers: impl Iterator<Item = (&'a Name, &'a ServerSpec)>,
        hello: &Hello,
        outbox: Sink,
    ) -> Arc<Self> {
        let limits = desk.settings.limits;
        let (links, bases): (Vec<_>, _) = servers
            .map(|(name, spec)| {
                (Arc::new(Link::new(name.clone(), spec.clone(), limits, hello.clone())), (name.clone(), spec.bases()))
            })
            .unzip();
        Arc::new_cyclic(|session| {
            let relays = links.iter().map(|link| Owned::spawn(relay(session.clone(), link.unsolicited.subscribe())));
            let (in_flight, questions, routes, reviews, draining) = Default::default();
            let (background, modern) = (Mutex::new(relays.collect()), hello.modern);
            Self {
                desk,
                modern,
                only,
                links,
                bases,
                outbox,
                in_flight,
                questions,
                routes,
                background,
                reviews,
                draining,
            }
        })
    }

    /// Answers a request. What the servers say about it on the way goes to `sink`. Dropping this cancels it.
    pub(crate) async fn answer(self: Arc<Self>, request: Message, sink: Sink, headers: Option<HeaderMap>) -> Message {
        let client = Client { meta: request.meta(), session: self.clone(), sink };
        let (id, method) = (request.id().cloned(), request.method.clone());
        let answered = run_large(request.is_large(), self.dispatch(request, &client, headers.as_ref()));
        let reply = without_panic(async { Ok(answered.await.unwrap_or_else(|reply| reply)) }).await;
        let reply = reply.unwrap_or_else(|problem| Message::error(code::INTERNAL, problem));
        let reply = if client.is_modern() { replies::for_modern(&method, reply) } else { reply };
        reply.with("id", id.unwrap_or(Raw::of(&())))
    }

    /// Ends the requests that only wait.
    pub(crate) fn stop_waiting(&self) {
        self.draining.send_replace(true);
    }

    /// The same, and returns when the others have been answered.
    pub(crate) async fn drain(&self) {
        self.stop_waiting();
        while !self.in_flight.lock().is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Cancels what is under way and ends the servers.
    pub(crate) async fn close(&self) {
        self.stop_waiting();
        let ended = std::mem::take(&mut *self.background.lock());
        drop((ended, std::mem::take(&mut *self.in_flight.lock()), std::mem::take(&mut *self.reviews.lock())));
        // The cancellations should reach a server before the end of its input does.
        tokio::task::yield_now().await;
        join_all(self.links.iter().map(|link| link.shut_down())).await;
    }

    pub(crate) async fn draining(&self) {
        let _ = self.draining.subscribe().wait_for(|draining| *draining).await;
    }

    /// The error is a reply too: one that has cut the work short.
    async fn dispatch(
        &self,
        request: Message,
        client: &Client,
        headers: Option<&HeaderMap>,
    ) -> Result<Message, Message> {
        if let Some(fault) = intake::fault(&request) {
            return Err(self.refuse(&request, code::INVALID_REQUEST, fault).await);
        }
        check_era(&request.method, &client.meta)?;
        match request.method.as_str() {
            "initialize" | "server/discover" => self.greet(&request, client).await,
            "tools/list" => self.list_tools(&request).await,
            "prompts/list" => self.list(&request, Kind::Prompts, "prompts").await,
            "resources/list" => self.list(&request, Kind::Resources, "resources").await,
            "resources/templates/list" => self.list(&request, Kind::Resources, "resourceTemplates").await,
            "subscriptions/listen" => self.listen(&request, client).await,
            "tasks/get" | "tasks/update" | "tasks/cancel" | "tasks/result" | "tasks/list" => {
                self.task(request, client).await
            }
            "ping" | "logging/setLevel" | "resources/unsubscribe" => Ok(self.tell_all(request, client).await),
            _ => self.gated(request, client, headers).await,
        }
    }

    /// Passes on a request that reads and changes nothing but the session itself.
    async fn tell_all(&self, request: Message, client: &Client) -> Message {
        let replies = join_all(self.links.iter().map(|link| relay::forward(link, request.clone(), client))).await;
        replies.into_iter().next().filter(|_| self.only.is_some()).unwrap_or_else(|| Message::result(json!({})))
    }

    fn link(&self, server: &str) -> Option<&Arc<Link>> {
        self.links.iter().find(|link| *link.name == *server)
    }

    /// The link, where one server is offered as itself.
    fn sole_link(&self) -> Option<&Arc<Link>> {
        self.links.first().filter(|_| self.only.is_some())
    }

    fn keep(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut background = self.background.lock();
        background.retain(|task| !task.is_finished());
        background.push(Owned::spawn(work));
    }
}

/// Refuses a request whose `_meta` or method does not fit its era.
pub(crate) fn check_era(method: &str, given: &Members) -> Result<(), Message> {
    let no_such = || Err(Message::error(code::NO_METHOD, format_args!("this revision has no method {method}")));
    match given.text(meta::VERSION) {
        None if method == "server/discover" || method == "subscriptions/listen" || given.has(meta::VERSION) => {
            Err(Message::error(code::INVALID_PARAMS, format_args!("_meta lacks {}", meta::VERSION)))
        }
        Some(requested) if requested != MODERN => Err(Message::error_with(json!({
            "code": code::UNSUPPORTED_VERSION,
            "message": "Unsupported protocol version",
            "data": { "supported": [MODERN], "requested": requested },
        }))),
        Some(_) if !given.has(meta::CAPABILITIES) => {
            Err(Message::error(code::INVALID_PARAMS, format_args!("_meta lacks {}", meta::CAPABILITIES)))
        }
        Some(_) if SESSION_METHODS.contains(&method) => no_such(),
        _ => Ok(()),
    }
}

/// Passes on what a server says unasked. A stateless client hears notifications only through a subscription.
async fn relay(session: Weak<Session>, mut unsolicited: broadcast::Receiver<Said>) {
    loop {
        let said = match unsolicited.recv().await {
            Ok(said) => said,
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        let Some(session) = session.upgrade() else { return };
        if session.modern {
            session.questions.defer(said);
        } else if let Some(message) = session.questions.readdress(said) {
            // A client that has no stream open must not keep its session alive through this wait.
            let outbox = session.outbox.clone();
            drop(session);
            let _ = outbox.send(message.into()).await;
        }
    }
}
