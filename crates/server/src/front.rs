//! Where a request goes: to this gateway's handlers, or from a standby to the writer.
//!
//! The broker and the MCP servers act on the world, so they belong to one tenure as writer. Each tenure has a new
//! [`App`], as a restart would, and nothing of the one before can record or start anything.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use countersign_broker::Broker;
use countersign_engine::{Duty, Engine, Pulse};
use countersign_mcp::{Hub, McpConfig};
use countersign_protocol::{Code, Problem};
use countersign_traces::Tracer;
use hyper::body::Incoming;
use hyper::{Method, Request};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::connections::Connections;
use crate::http::{Response, problem};
use crate::lanes::Lanes;
use crate::relay::{Relay, is_relayed};
use crate::{App, Limits, ServerConfig, console};

/// A standby answers `GET` for these paths, and those below them, from the ledger.
const READS: [&str; 14] = [
    "/.well-known/sint.json",
    "/v1/approvals/events",
    "/v1/approvals/pending",
    "/v1/compliance",
    "/v1/csml",
    "/v1/estop",
    "/v1/grants",
    "/v1/halts",
    "/v1/health",
    "/v1/ledger",
    "/v1/metrics",
    "/v1/openapi.json",
    "/v1/operators",
    "/v1/tokens",
];

/// These have an answer of their own for "not now", and may carry a stop action, so they never wait for a writer.
const DECISIONS: [&str; 4] = ["/v1/intercept", "/v1/intercept/batch", "/v1/calls", "/v1/mcp/calls"];

/// How long any other request waits for a take-over.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(25);

/// A stop or a decision for someone whom the standby does not know yet waits this long for it to catch up.
const STRANGER_PATIENCE: Duration = Duration::from_millis(500);

/// What an [`App`] is made from.
pub(crate) struct Parts {
    pub(crate) engine: Engine,
    pub(crate) config: ServerConfig,
    pub(crate) limits: Limits,
    pub(crate) mcp: McpConfig,
    pub(crate) address: SocketAddr,
    pub(crate) tracer: Option<Tracer>,
    pub(crate) lanes: Arc<Lanes>,
    pub(crate) connections: Arc<Connections>,
}

pub(crate) struct Front {
    pub(crate) parts: Parts,
    duty: watch::Receiver<Duty>,
    app: RwLock<Arc<App>>,
    relay: Arc<Relay>,
    pub(crate) closing: watch::Sender<bool>,
}

impl Front {
    pub(crate) async fn new(parts: Parts) -> Result<Arc<Self>, Problem> {
        let closing = watch::Sender::new(false);
        let relay = Relay::new(parts.engine.clone(), closing.subscribe(), parts.limits.client_timeout.into());
        let app = parts.assemble(&relay).await?.into();
        Ok(Arc::new(Self { duty: parts.engine.duty(), parts, app, relay, closing }))
    }

    pub(crate) fn app(&self) -> Arc<App> {
        self.app.read().clone()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.parts.limits
    }

    /// Replaces the app whenever a tenure begins or ends. It never returns.
    pub(crate) async fn keep_up(&self) {
        let mut duty = self.duty.clone();
        loop {
            let tenure = self.app().tenure;
            let _ = duty.wait_for(|duty| duty.tenure() != tenure).await;
            match self.parts.assemble(&self.relay).await {
                Ok(app) => {
                    let old = std::mem::replace(&mut *self.app.write(), app);
                    old.closing.send_replace(true);
                    old.mcp.drain();
                    tokio::spawn(async move { old.mcp.close().await });
                }
                Err(_) => sleep(LOOK_AGAIN).await,
            }
        }
    }

    pub(crate) async fn respond(&self, request: Request<Incoming>) -> Response {
        match self.writing() {
            Some(app) => app.respond(request).await,
            None => Box::pin(self.stand_by(request)).await,
        }
    }

    /// The app, if it is that of a tenure that has not ended.
    fn writing(&self) -> Option<Arc<App>> {
        Some(self.app()).filter(|app| app.tenure.is_some() && app.tenure == self.duty.borrow().tenure())
    }

    async fn stand_by(&self, mut request: Request<Incoming>) -> Response {
        let (engine, method, path) = (&self.parts.engine, request.method(), request.uri().path());
        let is_under =
            |read: &&str| path.strip_prefix(read).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        if method == Method::GET && READS.iter().any(is_under) {
            // The caller may have been given their credential, or lost it, a moment ago.
            let _ = timeout(TAKEOVER_PATIENCE, engine.catch_up()).await;
            return self.app().respond(request).await;
        }
        if method == Method::POST && path == "/v1/estop" {
            return self.respond_alone(request).await;
        }
        if method != Method::POST && console::file(&request).is_some() {
            return self.app().respond(request).await;
        }
        let (is_decision, deadline) = (DECISIONS.contains(&path), Instant::now() + TAKEOVER_PATIENCE);
        loop {
            request = match self.relay.forward(request).await {
                Ok(response) => return response,
                Err(unsent) => unsent,
            };
            if let Some(app) = self.writing() {
                return app.respond(request).await;
            }
            if is_decision {
                return self.respond_alone(request).await;
            }
            let is_cut_off = matches!(*self.duty.borrow(), Duty::Standby { pulse: Pulse::Unknown, .. });
            if is_cut_off || is_relayed(request.headers()) || Instant::now() >= deadline || *self.closing.borrow() {
                return problem(&no_writer());
            }
            sleep(LOOK_AGAIN).await;
        }
    }

    /// Answers without the writer, and waits for the database only to learn of a new caller.
    async fn respond_alone(&self, request: Request<Incoming>) -> Response {
        if self.app().caller(request.headers()).is_none() {
            let _ = timeout(STRANGER_PATIENCE, self.parts.engine.catch_up()).await;
        }
        self.app().respond(request).await
    }
}

impl Parts {
    async fn assemble(&self, relay: &Arc<Relay>) -> Result<Arc<App>, Problem> {
        let bound = self.engine.for_this_tenure();
        let mcp = Hub::new(bound.clone(), self.mcp.clone(), self.limits.for_mcp());
        let broker = Broker::start(bound.clone(), mcp.clone()).await?;
        Ok(App::new(self, bound.tenure(), broker, mcp, relay.clone()))
    }
}

fn no_writer() -> Problem {
    Problem::new(Code::Unavailable, "this gateway is a standby, and cannot reach a writer just now; try again")
}
