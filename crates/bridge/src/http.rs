//! The transport to a gateway in another process. It finds the gateway again after a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use countersign_client::{Client, Error, segment};
use countersign_gate::{Clearance, HaltReport, Halts, Outcome, Renewal, RequestStatus};
use countersign_protocol::{Code, Label, Period, Problem, State, Timestamp, Token};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::{Reply, Transport};

/// An ALLOW is used unchecked only this soon after it was asked for.
const FRESH: Duration = Duration::from_millis(20);

/// Gives the gateway's URL, and any certificate to trust. It is asked before each call: the port of a gateway that has
/// gone may be another program's by now.
pub type Locate = Box<dyn Fn() -> Result<(String, Option<PathBuf>), String> + Send + Sync>;

/// Whom a bridge acts as.
pub trait Credentials: Send + Sync {
    /// Those of the tokens that it holds, from the root down. It renews all of them, and acts as the last.
    fn obtain<'a>(&'a self, gateway: &'a Client) -> BoxFuture<'a, Result<Vec<String>, Error>>;
}

impl Credentials for String {
    fn obtain<'a>(&'a self, _: &'a Client) -> BoxFuture<'a, Result<Vec<String>, Error>> {
        std::future::ready(Ok(vec![self.clone()])).boxed()
    }
}

/// A bridge's line to the gateway.
pub struct Http {
    locate: Locate,
    credentials: Arc<dyn Credentials>,
    patience: Duration,
    started: (Instant, Timestamp),
    chain: Mutex<Arc<[Client]>>,
}

#[derive(Deserialize)]
struct NewState {
    state: State,
}

#[derive(Deserialize)]
struct Renewed {
    token: Arc<Token>,
}

impl Http {
    /// A gateway that takes longer than `patience` over an answer counts as unreachable.
    pub fn new(locate: Locate, credentials: Arc<dyn Credentials>, patience: Duration) -> Arc<Self> {
        let started = (Instant::now(), SystemTime::now().into());
        Arc::new(Self { locate, credentials, patience, started, chain: Mutex::default() })
    }

    /// `GET`s JSON.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Problem> {
        self.call(Duration::ZERO, async |client| client.get(path).await).await
    }

    /// `POST`s JSON.
    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, Problem> {
        self.call(Duration::ZERO, async |client| client.post(path, body).await).await
    }

    /// `POST`s JSON with another credential, such as a sensor's.
    pub async fn post_as(&self, credential: &str, path: &str, body: &impl Serialize) -> Result<(), Problem> {
        let post = async |client: Client| client.acting_as(credential).post::<IgnoredAny>(path, body).await;
        self.call(Duration::ZERO, post).await.map(drop)
    }

    /// `held` is how long the gateway is asked to hold its reply.
    async fn call<T, F>(&self, held: Duration, send: impl FnOnce(Client) -> F) -> Result<T, Problem>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let sent = async {
            let own = self.clients().await?.last().cloned();
            send(own.ok_or_else(|| Error::Other("the bridge has no credential".into()))?).await
        };
        let silent = |_| Err(Error::Other(format!("the gateway has not answered for {} s", self.patience.as_secs())));
        match timeout(self.patience + held, sent).await.unwrap_or_else(silent) {
            Ok(reply) => Ok(reply),
            Err(Error::Problem(problem)) if problem.code == Code::Superseded => Err(unavailable(problem)),
            Err(Error::Problem(problem)) => {
                if problem.code == Code::Unauthenticated {
                    std::mem::take(&mut *self.chain.lock().await);
                }
                Err(problem)
            }
            Err(other) => Err(unavailable(other)),
        }
    }

    async fn clients(&self) -> Result<Arc<[Client]>, Error> {
        let (url, certificate) = (self.locate)().map_err(Error::Other)?;
        let mut chain = self.chain.lock().await;
        if chain.first().is_none_or(|client| client.url() != url.trim_end_matches('/')) {
            let gateway = Client::new(&url, certificate.as_deref())?;
            *chain = self.credentials.obtain(&gateway).await?.iter().map(|own| gateway.acting_as(own)).collect();
        }
        Ok(chain.clone())
    }

    async fn about<T: DeserializeOwned>(&self, id: &Label, verb: &str, body: impl Serialize) -> Result<T, Problem> {
        self.post(&format!("/v1/requests/{}/{verb}", segment(id)), &body).await
    }
}

impl Transport for Http {
    /// The wall clock goes on during a sleep, and the monotonic one cannot be set back.
    fn now(&self) -> Timestamp {
        let (instant, time) = self.started;
        Timestamp::from(SystemTime::now()).max(time + Period::millis(instant.elapsed().as_millis() as u64))
    }

    fn mark(&self) -> u64 {
        self.now().micros().unsigned_abs()
    }

    fn is_fresh(&self, mark: u64) -> bool {
        self.mark().checked_sub(mark).is_some_and(|age| Duration::from_micros(age) <= FRESH)
    }

    fn status<'a>(&'a self, id: &'a Label, wait: Duration) -> Reply<'a, RequestStatus> {
        let path = format!("/v1/requests/{}?wait={}", segment(id), wait.as_secs_f64());
        self.call(wait, async move |client| client.get(&path).await).boxed()
    }

    fn recheck<'a>(&'a self, id: &'a Label, lasting: Option<Period>) -> Reply<'a, Clearance> {
        self.about(id, "recheck", json!({ "remaining_ms": lasting.map(Period::as_millis) })).boxed()
    }

    fn finish<'a>(&'a self, id: &'a Label, outcome: Outcome) -> Reply<'a, State> {
        self.about(id, "outcome", outcome).map_ok(|NewState { state }| state).boxed()
    }

    fn cancel<'a>(&'a self, id: &'a Label) -> Reply<'a, State> {
        self.about(id, "cancel", ()).map_ok(|NewState { state }| state).boxed()
    }

    fn report_halt(&self, report: HaltReport) -> Reply<'_, ()> {
        async move { self.post::<IgnoredAny>("/v1/halts", &report).await.map(drop) }.boxed()
    }

    fn renew(&self) -> Reply<'_, Arc<Token>> {
        let renew = async |client: &Client| client.post::<Renewed>("/v1/tokens/renew", &Renewal::default()).await;
        let all = async move |own: Client| {
            // A child is renewed after its parent. If that is refused, the child's own renewal says why.
            let chain = self.clients().await?;
            for ancestor in chain.split_last().map(|(_, ancestors)| ancestors).unwrap_or_default() {
                let _ = renew(ancestor).await;
            }
            Ok(renew(&own).await?.token)
        };
        self.call(Duration::ZERO, all).boxed()
    }

    fn halts(&self) -> Reply<'_, BoxStream<'static, Result<Halts, Problem>>> {
        let opened = self.call(Duration::ZERO, async |client| client.events("/v1/halts", None).await);
        let messages = |events| {
            stream::unfold(events, async |mut events: countersign_client::Events| {
                Some((serde_json::from_str(&events.next().await?.data).map_err(unavailable), events))
            })
        };
        opened.map_ok(move |events| messages(events).boxed()).boxed()
    }
}

fn unavailable(cause: impl ToString) -> Problem {
    Problem::new(Code::Unavailable, cause.to_string())
}
