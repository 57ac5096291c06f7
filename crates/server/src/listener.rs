//! Accepting connections, with TLS where it is needed, and draining them at the end.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use countersign_engine::Engine;
use countersign_mcp::McpConfig;
use countersign_protocol::json;
use countersign_traces::Tracer;
use futures_util::FutureExt;
use futures_util::future::Abortable;
use http_body_util::Either;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::connections::{Admitted, Connections};
use crate::front::{Front, Parts};
use crate::http::Socket;
use crate::lanes::{Lane, Lanes};
use crate::relay::Contact;
use crate::{App, Limits, ServerConfig};

/// How long requests in hand get to finish at shutdown.
const DRAIN: Duration = Duration::from_secs(10);

/// How long a refused body is read and thrown away, so that its sender gets to read the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// What Linux says when this process, or the whole system, may open no more files.
const OUT_OF_FILES: [i32; 2] = [24, 23];

const BACKLOG: u32 = 4096;
const MAX_HEAD_BYTES: usize = 256 << 10;

/// Why the gateway cannot listen.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot listen on {0}: {1}; choose another address with --listen, such as 127.0.0.1:3101")]
    Listen(String, io::Error),
    #[error(
        "{0} is not a loopback address, and credentials would cross the network in the clear; set `tls_certificate` and `tls_key` under [server], or `behind_tls_proxy = true`"
    )]
    NeedsTls(SocketAddr),
    #[error("the other gateways need a host and port to reach this one at, and {0} is none; give it with --advertise")]
    Unreachable(String),
    #[error("TLS needs both `tls_certificate` and `tls_key`")]
    HalfTls,
    #[error("{}: {}", .0.display(), .1)]
    Tls(PathBuf, String),
    #[error("cannot start a thread: {0}")]
    Threads(io::Error),
    #[error("the broker cannot start: {0}")]
    Broker(countersign_protocol::Problem),
}

/// A bound socket that is not being served yet.
pub struct Server {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    url: String,
    front: Arc<Front>,
}

impl Server {
    /// Binds. Any address but loopback is refused without TLS, unless a proxy is said to end it.
    pub async fn bind(
        engine: Engine,
        config: &ServerConfig,
        limits: Limits,
        mcp: McpConfig,
        tracer: Option<Tracer>,
    ) -> Result<Self, ServerError> {
        let cannot_listen = |error| ServerError::Listen(config.listen.clone(), error);
        let address =
            tokio::net::lookup_host(&config.listen).await.map_err(cannot_listen)?.min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or_else(|| cannot_listen(io::ErrorKind::AddrNotAvailable.into()))?;
        let tls = match (&config.tls_certificate, &config.tls_key) {
            (Some(certificate), Some(key)) => Some(acceptor(certificate, key)?),
            (None, None) if address.ip().is_loopback() || config.behind_tls_proxy => None,
            (None, None) => return Err(ServerError::NeedsTls(address)),
            _ => return Err(ServerError::HalfTls),
        };
        let (tls, certificate) = tls.unzip();
        let lanes = Lanes::start().map_err(ServerError::Threads)?;
        let listener = listen(address, &lanes).map_err(cannot_listen)?;
        let mut reachable = listener.local_addr().map_err(cannot_listen)?;
        if reachable.ip().is_unspecified() {
            reachable.set_ip(if reachable.is_ipv4() {
                IpAddr::V4(Ipv4Addr::LOCALHOST)
            } else {
                IpAddr::V6(Ipv6Addr::LOCALHOST)
            });
        }
        let url = format!("{}://{reachable}", if tls.is_some() { "https" } else { "http" });
        if engine.is_shared() {
            let address = advertised(config, listener.local_addr().map_err(cannot_listen)?)?;
            engine.advertise(json::to_bytes(&Contact { address, certificate: certificate.map(|own| own.to_vec()) }));
        }
        let connections = Connections::new(limits.connections as usize);
        let parts =
            Parts { engine, config: config.clone(), limits, mcp, address: reachable, tracer, lanes, connections };
        Ok(Self { listener, tls, url, front: Front::new(parts).await.map_err(ServerError::Broker)? })
    }

    /// Where this machine reaches the gateway.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// What its handlers share just now.
    pub fn app(&self) -> Arc<App> {
        self.front.app()
    }

    /// Serves until `shutdown`, then lets the requests in hand finish.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let Self { listener, tls, front, .. } = self;
        let accepting = front.parts.lanes.handle(Lane::Control).spawn(accept(listener, tls, front.clone()));
        tokio::select! {
            () = front.keep_up() => {}
            () = shutdown => {}
        }
        accepting.abort();
        let app = front.app();
        front.closing.send_replace(true);
        app.closing.send_replace(true);
        app.engine.drain();
        app.mcp.drain();
        let drained = async { (front.parts.connections.all_closed().await, app.broker.drain().await) };
        if timeout(DRAIN, drained).await.is_err() {
            tracing::warn!("some connections or calls did not finish in time");
        }
        app.mcp.close().await;
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, front: Arc<Front>) {
    let Parts { lanes, connections, .. } = &front.parts;
    loop {
        connections.have_room().await;
        match listener.accept().await {
            Ok((stream, _)) => {
                let (admitted, eviction) = connections.admit();
                let own = admitted.connection.clone();
                let serving = Abortable::new(connection(front.clone(), tls.clone(), stream, admitted), eviction);
                lanes.serve(own, serving.map(drop).boxed());
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                if error.raw_os_error().is_some_and(|code| OUT_OF_FILES.contains(&code)) {
                    connections.evict();
                }
                sleep(Duration::from_millis(10)).await;
            }
        }
    }
}

fn listen(address: SocketAddr, lanes: &Lanes) -> io::Result<TcpListener> {
    let _control = lanes.handle(Lane::Control).enter();
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn advertised(config: &ServerConfig, bound: SocketAddr) -> Result<String, ServerError> {
    let address = config.advertise.clone().unwrap_or_else(|| bound.to_string());
    let is_host = |host: &str| !host.is_empty() && !host.contains('/') && !["0.0.0.0", "[::]"].contains(&host);
    match address.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(address),
        _ => Err(ServerError::Unreachable(address)),
    }
}

/// Also gives the gateway's own certificate.
fn acceptor(certificate: &Path, key: &Path) -> Result<(TlsAcceptor, CertificateDer<'static>), ServerError> {
    let fault = |path: &Path, error: &dyn std::fmt::Display| ServerError::Tls(path.into(), error.to_string());
    let chain: Vec<_> = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(|error| fault(certificate, &error))?;
    let own = chain.first().cloned().ok_or_else(|| fault(certificate, &"it holds no certificate"))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| fault(key, &error))?;
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| fault(certificate, &error))?;
    Ok((Arc::new(config).into(), own))
}

async fn connection(
    front: Arc<Front>,
    tls: Option<TlsAcceptor>,
    stream: TcpStream,
    admitted: Admitted,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let patience = front.limits().client_timeout.into();
    let stream = Socket::new(stream, admitted.connection.clone(), patience);
    match tls {
        Some(tls) => {
            Box::pin(async { serve(front, timeout(patience, tls.accept(stream)).await??, &admitted).await }).await
        }
        None => serve(front, stream, &admitted).await,
    }
}

async fn serve(
    front: Arc<Front>,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    admitted: &Admitted,
) -> io::Result<()> {
    {
        let service = service_fn(|request| async {
            let (owner, may_stay) = front.app().owner_of(&request);
            admitted.begin(owner, may_stay).await;
            let response = front.respond(request).await;
            if matches!(response.body(), Either::Left(_)) {
                admitted.end();
            }
            Ok::<_, Infallible>(response)
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(Duration::from(front.limits().client_timeout))
            .max_buf_size(MAX_HEAD_BYTES);
        let mut closing = front.closing.subscribe();
        let mut connection = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        tokio::select! {
            biased;
            served = &mut connection => served.map_err(io::Error::other)?,
            () = closing.wait_for(|closing| *closing).map(drop) => {
                connection.as_mut().graceful_shutdown();
                return connection.await.map_err(io::Error::other);
            }
        }
    }
    // Closing with input unread would reset the connection, and could take the last reply with it.
    stream.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}
