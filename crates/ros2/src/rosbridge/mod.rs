//! A guard in front of a rosbridge server. Clients connect to it as they would to the server.

mod calls;
mod control;
mod reach;
mod session;
mod topics;
mod upstream;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use countersign_client::is_loopback;
use reqwest::Url;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::handshake::server::{ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::http::StatusCode;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::guard::Guard;
use crate::{Access, Bridge, Settings};
use upstream::Upstream;

const MAX_CLIENTS: usize = 64;
const HANDSHAKE: Duration = Duration::from_secs(10);

/// How long the start waits for the robot's e-stop to be found, so that a first command is not deferred.
const FIRST_CHECK: Duration = Duration::from_secs(1);

/// The options of `countersign ros2 rosbridge`.
#[derive(clap::Args)]
pub struct Options {
    /// Where agents connect. Whoever can reach it acts as the token
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9091")]
    listen: String,
    /// The robot's rosbridge server
    #[arg(long, value_name = "URL", default_value = "ws://127.0.0.1:9090")]
    upstream: Upstream,
    /// Listen on an address other than loopback, on a network that only the agent can reach
    #[arg(long)]
    trust_network: bool,
    /// Let web pages of this origin connect, besides those of this machine
    #[arg(long, value_name = "ORIGIN")]
    origin: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

/// What belongs to the token, and so outlasts each connection.
struct Shared {
    guard: Arc<Guard>,
    upstream: Upstream,
    control: Arc<control::Control>,
    topics: topics::Topics,
    goals: calls::Goals,
    origins: Vec<String>,
}

/// Connects to the robot and the gateway, and starts taking clients.
pub async fn start(options: Options, access: Access) -> Result<Bridge, String> {
    let Options { listen, upstream, trust_network, origin: origins, settings } = options;
    let cannot_listen = |error| format!("cannot listen on {listen}: {error}");
    let address = tokio::net::lookup_host(&listen).await.map_err(cannot_listen)?.next();
    let address = address.filter(|address| address.ip().is_loopback() || trust_network).ok_or_else(|| {
        format!("rosbridge clients do not sign in, so anyone who reaches {listen} would act as the token; listen on loopback, or give --trust-network")
    })?;
    let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
    let address = format!("ws://{}", listener.local_addr().map_err(cannot_listen)?);

    let socket = upstream.connect().await?;
    let (control, outbox) = control::Control::new(upstream.clone());
    let guard = Guard::start(access, settings, control.clone()).await?;
    tokio::spawn(control.clone().run(guard.clone(), socket, outbox));
    let _ = timeout(FIRST_CHECK, guard.condition.subscribe().wait_for(|now| now.out_of_reach.is_none())).await;
    let (topics, goals) = Default::default();
    tokio::spawn(accept(
        listener,
        Arc::new(Shared { guard: guard.clone(), upstream, control, topics, goals, origins }),
    ));
    Ok(Bridge { guard, address })
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let room = Arc::new(Semaphore::new(MAX_CLIENTS));
    for client in 0.. {
        let Ok(place) = room.clone().acquire_owned().await else { return };
        match listener.accept().await {
            Ok((stream, _)) => {
                let shared = shared.clone();
                tokio::spawn(async move { (serve(shared, stream, client).await, place) });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a client");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve(shared: Arc<Shared>, stream: TcpStream, client: u64) {
    let _ = stream.set_nodelay(true);
    let own_address = stream.local_addr().ok().map(|address| address.ip());
    let check_origin = |request: &Request, response: Response| match request.headers().get("origin") {
        Some(origin) if !origin.to_str().is_ok_and(|origin| shared.welcomes(origin, own_address)) => {
            let mut refusal = ErrorResponse::new(Some("pages of this origin may not connect; see --origin".into()));
            *refusal.status_mut() = StatusCode::FORBIDDEN;
            Err(refusal)
        }
        _ => Ok(response),
    };
    let limits =
        WebSocketConfig::default().max_message_size(Some(wire::MAX_BYTES)).max_frame_size(Some(wire::MAX_BYTES));
    match timeout(HANDSHAKE, tokio_tungstenite::accept_hdr_async_with_config(stream, check_origin, Some(limits))).await
    {
        Ok(Ok(socket)) => session::run(shared, socket, client).await,
        Ok(Err(error)) => tracing::warn!(%error, "a client was turned away"),
        Err(_) => tracing::warn!("a client did not finish its handshake"),
    }
}

impl Shared {
    /// Any web page can open a WebSocket to loopback. Clients that are no browser send the address that they dialled.
    fn welcomes(&self, origin: &str, own_address: Option<IpAddr>) -> bool {
        let is_here = |url: Url| {
            is_loopback(&url)
                || url
                    .host_str()
                    .and_then(|host| host.trim_matches(['[', ']']).parse().ok())
                    .is_some_and(|ip| Some(ip) == own_address)
        };
        self.origins.iter().any(|welcome| welcome == origin) || Url::parse(origin).is_ok_and(is_here)
    }
}
