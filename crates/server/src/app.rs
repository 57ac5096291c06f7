//! What every handler shares, and the checks that come before any of them.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use countersign_broker::Broker;
use countersign_engine::Engine;
use countersign_gate::Caller;
use countersign_mcp::Hub;
use countersign_protocol::{Code, Problem, text};
use countersign_traces::Tracer;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use hyper::{HeaderMap, Method};
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::connections::{Connections, Owner};
use crate::console::{self, Door};
use crate::front::Parts;
use crate::http::{Api, BodyBudget, Response, problem};
use crate::relay::Relay;
use crate::{Limits, routes};

/// The gateway as its handlers see it.
pub struct App {
    pub engine: Engine,
    pub broker: Broker,
    pub mcp: Arc<Hub>,
    pub limits: Limits,
    pub(crate) api: Api,
    pub(crate) large_bodies: BodyBudget,
    pub(crate) connections: Arc<Connections>,
    /// The runtime of whatever a handler starts.
    pub(crate) actions: Handle,
    pub(crate) unauthenticated: AtomicU64,
    pub(crate) closing: watch::Sender<bool>,
    pub(crate) door: Door,
    /// The tenure as writer that the broker and the MCP servers belong to. Without one they do nothing.
    pub(crate) tenure: Option<u64>,
    pub(crate) relay: Arc<Relay>,
    pub(crate) tracer: Option<Tracer>,
    hosts: Vec<String>,
    /// The certificate already says which names are the gateway's.
    any_host: bool,
}

impl App {
    pub(crate) fn new(
        parts: &Parts,
        tenure: Option<u64>,
        broker: Broker,
        mcp: Arc<Hub>,
        relay: Arc<Relay>,
    ) -> Arc<Self> {
        let Parts { ref engine, ref config, limits, address, .. } = *parts;
        Arc::new(Self {
            door: Door::new(config, address, engine.did()),
            engine: engine.clone(),
            tenure,
            relay,
            tracer: parts.tracer.clone(),
            broker,
            mcp,
            limits,
            api: routes::api(),
            large_bodies: BodyBudget::new(limits.request_bytes as usize),
            connections: parts.connections.clone(),
            actions: parts.lanes.actions().clone(),
            unauthenticated: AtomicU64::new(0),
            closing: watch::Sender::new(false),
            hosts: config.hosts.iter().cloned().chain(config.public_host().map(String::from)).collect(),
            any_host: config.hosts.is_empty() && config.tls_certificate.is_some(),
        })
    }

    /// Returns when the gateway starts to shut down, or its duty changes. Whatever waits or streams should end then.
    pub async fn closing(&self) {
        let _ = self.closing.subscribe().wait_for(|closing| *closing).await;
    }

    /// The caller behind a request's bearer credential, or else its console's cookie and key. Failures are counted, not recorded one by one.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Caller>, Problem> {
        self.caller(headers).ok_or_else(|| {
            // Another gateway may have issued it since this one last read the ledger.
            if self.engine.is_out_of_touch() {
                return Problem::new(
                    Code::Unavailable,
                    "the credential cannot be checked without the database; try again",
                );
            }
            self.unauthenticated.fetch_add(1, Ordering::Relaxed);
            let fault = if bearer(headers).is_some() {
                "the credential is unknown, or was a sign-in that has ended"
            } else {
                "there is no credential"
            };
            Problem::new(
                Code::Unauthenticated,
                format!("{fault}; send `Authorization: Bearer CREDENTIAL` (a token's id is not one)"),
            )
        })
    }

    pub(crate) fn caller(&self, headers: &HeaderMap) -> Option<Arc<Caller>> {
        match bearer(headers) {
            Some(credential) => self.engine.authenticate(credential),
            None => self.door.credentials(headers).find_map(|credential| self.engine.authenticate(&credential)),
        }
    }

    /// Whose a request is, and whether anyone may ask it of the control lane.
    pub(crate) fn owner_of(&self, request: &hyper::Request<Incoming>) -> (Owner, bool) {
        let path = request.uri().path();
        let owner = match self.caller(request.headers()).as_deref().map(Caller::authority) {
            None => Owner::Stranger,
            Some(None) if path == "/v1/context" => Owner::Sensor,
            Some(None) => Owner::Operator,
            Some(Some(own)) if path == "/v1/halts" || (path == "/v1/estop" && request.method() == Method::POST) => {
                Owner::HaltsOf(own.tree())
            }
            Some(Some(own)) => Owner::Tree(own.tree()),
        };
        (owner, path == "/v1/health")
    }

    pub(crate) async fn respond(self: Arc<Self>, request: hyper::Request<Incoming>) -> Response {
        match self.check_origin(request.headers()) {
            Ok(()) => match console::file(&request) {
                Some(file) => file,
                None => self.api.dispatch(&self, request).await,
            },
            Err(refusal) => problem(&refusal),
        }
    }

    /// Keeps web pages out: by Host against DNS rebinding, and by Origin against other sites.
    fn check_origin(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let host = header(HOST).unwrap_or_default();
        let name = name_of(host);
        let is_listed = |name: &str| self.hosts.iter().any(|known| name_of(known).eq_ignore_ascii_case(name));
        if !(name.parse::<IpAddr>().is_ok()
            || name.eq_ignore_ascii_case("localhost")
            || self.any_host
            || is_listed(name))
        {
            let remedy = format!(
                "`{}` is not a name of this gateway; add it to `hosts` under [server]",
                text::excerpt(name, 100)
            );
            return Err(Problem::at(Code::Forbidden, "Host", remedy));
        }
        let is_own = |origin: &str| match origin.split_once("://") {
            Some(("https", site)) if is_listed(name_of(site)) => true,
            Some(("http" | "https", site)) => site.eq_ignore_ascii_case(host),
            _ => false,
        };
        match header(ORIGIN) {
            Some(origin) if !is_own(origin) => {
                Err(Problem::at(Code::Forbidden, "Origin", "pages from other sites may not call the gateway"))
            }
            _ => Ok(()),
        }
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, credential) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| credential.trim())
}

/// A host without its port or brackets.
fn name_of(host: &str) -> &str {
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
        .map_or(host, |(name, _)| name);
    name.trim_start_matches('[').trim_end_matches(']')
}
