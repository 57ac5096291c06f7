//! A standby's line to the writer. Requests go as they came, credentials and all, and the writer checks them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use countersign_engine::{Duty, Engine, Pulse, StopStatus, Stopped};
use countersign_gate::StopRequest;
use countersign_protocol::{Code, Problem, json};
use futures_util::{StreamExt, future};
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Request, Version};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::http::{Response, SMALL_BODY_BYTES, problem};

/// Marks a request that a standby has passed on, so that it is never passed on again.
const RELAYED: &str = "countersign-relayed";

const CONNECT_PATIENCE: Duration = Duration::from_secs(1);

/// A stop waits no longer than this for the writer before it takes effect here.
const STOP_PATIENCE: Duration = Duration::from_millis(250);

/// How long a reply is waited for by a standby that cannot see whether the writer still is one.
const BLIND_PATIENCE: Duration = Duration::from_secs(3);

type Sender = SendRequest<Either<Incoming, Full<Bytes>>>;

/// What a writer says of itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contact {
    /// A host and port.
    pub(crate) address: String,
    /// With TLS: the one certificate to accept there.
    pub(crate) certificate: Option<Vec<u8>>,
}

pub(crate) struct Relay {
    engine: Engine,
    duty: watch::Receiver<Duty>,
    closing: watch::Receiver<bool>,
    /// Each with the writer that it leads to, and when it was last used.
    idle: Mutex<Vec<(i64, Instant, Sender)>>,
    /// Under the writer's own limit, so that a request never meets a closing connection.
    idle_limit: Duration,
}

impl Relay {
    pub(crate) fn new(engine: Engine, closing: watch::Receiver<bool>, client_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { duty: engine.duty(), engine, closing, idle: Mutex::default(), idle_limit: client_timeout / 2 })
    }

    /// The writer's reply, or the request back if none of it has left.
    pub(crate) async fn forward(self: &Arc<Self>, request: Request<Incoming>) -> Result<Response, Request<Incoming>> {
        // The writer would allow what a stop that is still waiting here forbids.
        if self.engine.has_latched_stop() {
            return Err(request);
        }
        let Some((writer, mut sender)) = self.line(request.headers()).await else { return Err(request) };
        let (mut head, body) = request.into_parts();
        let only_reads = head.method == Method::GET;
        prepare(&mut head);
        let exchange = async {
            let reply = match sender.try_send_request(Request::from_parts(head, Either::Left(body))).await {
                Ok(reply) => reply,
                Err(mut error) => return error.take_message().and_then(restore).map(Err),
            };
            let (mut head, body) = reply.into_parts();
            drop_hop_headers(&mut head.headers);
            let body = match body.size_hint().exact() {
                Some(size) if size <= SMALL_BODY_BYTES as u64 => {
                    Either::Left(Full::new(body.collect().await.ok()?.to_bytes()))
                }
                _ => {
                    let own = self.clone();
                    let chunks = body.into_data_stream().take_while(|chunk| future::ready(chunk.is_ok()));
                    let frames = chunks.map(|chunk| Ok(Frame::data(chunk.unwrap_or_default())));
                    let frames = frames.take_until(async move { own.given_up(writer, only_reads).await });
                    Either::Right(StreamBody::new(frames).boxed_unsync())
                }
            };
            self.keep(writer, sender);
            Some(Ok(Response::from_parts(head, body)))
        };
        let outcome = tokio::select! {
            biased;
            outcome = exchange => outcome,
            () = self.given_up(writer, only_reads) => None,
        };
        let lost = "the writer's reply was lost, and it may or may not have recorded this; ask again with the same id";
        let Some(outcome) = outcome else { return Ok(problem(&Problem::new(Code::Unavailable, lost))) };
        outcome
    }

    /// The writer's answer to a stop, unless the stop has to be made here.
    pub(crate) async fn stop(
        self: &Arc<Self>,
        head: &Parts,
        request: &StopRequest,
    ) -> Option<Result<Stopped, Problem>> {
        let (is_success, body) = self.ask(head, json::to_bytes(request).into(), STOP_PATIENCE).await?;
        match is_success {
            true => serde_json::from_slice(&body).ok().filter(|stopped: &Stopped| stopped.recorded).map(Ok),
            false => serde_json::from_slice(&body).ok().filter(|refusal: &Problem| refusal.status < 500).map(Err),
        }
    }

    /// The stops as the writer has them, unless one is still waiting here.
    pub(crate) async fn stops(self: &Arc<Self>, head: &Parts) -> Option<StopStatus> {
        let (is_success, body) = self.ask(head, Bytes::new(), STOP_PATIENCE).await?;
        serde_json::from_slice(&body).ok().filter(|_| is_success && !self.engine.has_latched_stop())
    }

    /// Whether the writer can be reached from here, and answers this request with success.
    pub(crate) async fn succeeds(self: &Arc<Self>, head: &Parts) -> bool {
        self.ask(head, Bytes::new(), CONNECT_PATIENCE).await.is_some_and(|(is_success, _)| is_success)
    }

    async fn ask(self: &Arc<Self>, head: &Parts, body: Bytes, patience: Duration) -> Option<(bool, Bytes)> {
        let exchange = async {
            let ((writer, mut sender), mut head) = (self.line(&head.headers).await?, head.clone());
            prepare(&mut head);
            head.headers.remove(CONTENT_LENGTH);
            let reply = sender.send_request(Request::from_parts(head, Either::Right(Full::new(body)))).await.ok()?;
            let (is_success, body) = (reply.status().is_success(), reply.collect().await.ok()?.to_bytes());
            self.keep(writer, sender);
            Some((is_success, body))
        };
        timeout(patience, exchange).await.ok()?
    }

    /// A connection to the writer, if there is one to send to.
    async fn line(&self, headers: &HeaderMap) -> Option<(i64, Sender)> {
        let duty = self.duty.borrow().clone();
        let Duty::Standby { writer: Some((writer, contact)), pulse } = duty else { return None };
        if pulse == Pulse::Silent || is_relayed(headers) {
            return None;
        }
        while let Some((to, used, sender)) = self.idle.lock().pop() {
            if to == writer && used.elapsed() < self.idle_limit && sender.is_ready() {
                return Some((writer, sender));
            }
        }
        let connected = timeout(CONNECT_PATIENCE, connect(serde_json::from_slice(&contact).ok()?));
        Some((writer, Box::pin(connected).await.ok()??))
    }

    fn keep(self: &Arc<Self>, writer: i64, mut sender: Sender) {
        if sender.is_ready() {
            return self.idle.lock().push((writer, Instant::now(), sender));
        }
        let own = self.clone();
        tokio::spawn(
            async move { sender.ready().await.map(|()| own.idle.lock().push((writer, Instant::now(), sender))) },
        );
    }

    /// Returns when a reply is no longer worth waiting for: a writer that is frozen never closes its connections.
    async fn given_up(&self, asked: i64, at_shutdown: bool) {
        let (mut duty, mut closing) = (self.duty.clone(), self.closing.clone());
        let pulse_of = |duty: &Duty| match *duty {
            Duty::Standby { writer: Some((writer, _)), pulse } if writer == asked => Some(pulse),
            _ => None,
        };
        let lost = async {
            loop {
                let pulse = pulse_of(&duty.borrow_and_update());
                match pulse {
                    None => return,
                    Some(Pulse::Unknown) if timeout(BLIND_PATIENCE, duty.changed()).await.is_err() => return,
                    Some(Pulse::Unknown) => {}
                    Some(_) => _ = duty.changed().await,
                }
            }
        };
        // Nearly every reply comes before this, and costs no more than a timer.
        sleep(Duration::from_millis(100)).await;
        tokio::select! {
            () = lost => {}
            _ = closing.wait_for(|closing| *closing), if at_shutdown => {}
        }
    }
}

/// Whether a standby has passed this request on.
pub(crate) fn is_relayed(headers: &HeaderMap) -> bool {
    headers.contains_key(RELAYED)
}

fn prepare(head: &mut Parts) {
    drop_hop_headers(&mut head.headers);
    head.headers.insert(RELAYED, HeaderValue::from_static("1"));
    head.version = Version::HTTP_11;
}

/// A request that was never sent, as it came.
fn restore(request: Request<Either<Incoming, Full<Bytes>>>) -> Option<Request<Incoming>> {
    let (mut head, Either::Left(body)) = request.into_parts() else { return None };
    head.headers.remove(RELAYED);
    Some(Request::from_parts(head, body))
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    [CONNECTION, EXPECT, TRANSFER_ENCODING, UPGRADE].into_iter().for_each(|name| _ = headers.remove(name));
}

async fn connect(Contact { address, certificate }: Contact) -> Option<Sender> {
    let stream = TcpStream::connect(address).await.ok()?;
    stream.set_nodelay(true).ok()?;
    let Some(certificate) = certificate else { return shake_hands(stream).await };
    let tls = countersign_client::trusting_only(Some(CertificateDer::from(certificate))).ok()?;
    let name = ServerName::from(stream.peer_addr().ok()?.ip());
    shake_hands(TlsConnector::from(Arc::new(tls)).connect(name, stream).await.ok()?).await
}

async fn shake_hands(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Option<Sender> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.ok()?;
    tokio::spawn(connection);
    sender.ready().await.ok().map(|()| sender)
}
