//! The ways to a responder. A binding translates and calls; it never decides.

mod a2a;
pub(crate) mod credentials;
mod folder;
#[cfg(feature = "grpc")]
mod grpc;
mod http;
pub(crate) mod mcp;
mod rag;
mod rest;
pub(crate) mod template;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use countersign_engine::{Share, without_panic};
use countersign_gate::{Caller, Effect, FaultCode, IntentFault};
use countersign_protocol::json::Object;
use countersign_protocol::sip::{Binding, Endpoint};
use countersign_protocol::{Digest, Period, Problem, json, text};
use parking_lot::Mutex;
use reqwest::RequestBuilder;
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::http::Clients;
use crate::answer::Answer;
use crate::matching::Choice;
use crate::{Broker, Intent};

const DEFAULT_REPLY_BYTES: u32 = 4 << 20;
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// How long a responder gets to take a cancellation.
const WITHDRAWAL: Duration = Duration::from_secs(5);

/// So much of a responder's words about a failure is passed on.
const MAX_SAID_BYTES: usize = 2000;

/// What a capability's bindings keep between calls.
#[derive(Default)]
pub(crate) struct Cache {
    folder: Arc<Mutex<Option<folder::Folder>>>,
    #[cfg(feature = "grpc")]
    method: Mutex<Option<(Instant, prost_reflect::MethodDescriptor)>>,
}

/// One use of a permit.
pub(crate) struct Call<'a> {
    pub(crate) broker: &'a Broker,
    pub(crate) caller: &'a Arc<Caller>,
    pub(crate) intent: &'a Intent,
    pub(crate) choice: &'a Choice,
    pub(crate) endpoint: &'a Endpoint,
    /// The MCP tool's definition when the gate was asked.
    pub(crate) tool: Option<Digest>,
    /// The permit's own.
    pub(crate) parameters: &'a Object,
    pub(crate) deadline: Instant,
    pub(crate) withdrawal: Mutex<Withdrawal>,
}

/// What tells a responder to stop.
#[derive(Default)]
pub(crate) enum Withdrawal {
    /// It has nothing to stop.
    #[default]
    Needless,
    /// It is being given the work, and has yet to name it.
    Due,
    By(Box<RequestBuilder>),
}

/// Work on a larger reply is heavy.
const LARGE_BYTES: usize = 8 << 10;

/// What a binding brings back.
struct Returned {
    result: Value,
    is_markdown: bool,
}

/// A call that gave no answer.
pub(crate) struct Miss {
    pub(crate) fault: IntentFault,
    /// The responder's own words. They may quote a secret parameter, so they stay out of the ledger.
    pub(crate) said: Option<String>,
    /// The same call might succeed in a moment.
    transient: bool,
}

impl Call<'_> {
    /// Makes the call, until it ends, its time runs out or it is `halted`. Whatever it leaves running is told to stop.
    pub(crate) async fn finish(&self, retries: u8, halted: impl Future<Output = String>) -> Result<Answer, Miss> {
        let (allowed_ms, mut making) = (self.time_left().as_micros().div_ceil(1000), pin!(self.make(retries)));
        let mut outcome = tokio::select! {
            biased;
            outcome = &mut making => outcome,
            why = halted => Err(Miss::halted(&why)),
            () = sleep_until(self.deadline) => {
                let message = format!("`{}` gave no answer within {allowed_ms} ms", self.choice.entry.id());
                Err(Miss::new(FaultCode::TimedOut, Effect::Unknown, message))
            }
        };
        // A task that is just being handed over can be cancelled only once the responder has named it.
        let is_due = || matches!(*self.withdrawal.lock(), Withdrawal::Due);
        let named = poll_fn(|context| match is_due().then(|| making.as_mut().poll(context)) {
            Some(Poll::Ready(ended)) => Poll::Ready(ended.ok()),
            _ if is_due() => Poll::Pending,
            _ => Poll::Ready(None),
        });
        if let Ok(Some(answer)) = tokio::time::timeout(WITHDRAWAL, named).await {
            outcome = Ok(answer);
        }
        let withdrawal = std::mem::take(&mut *self.withdrawal.lock());
        if let (Withdrawal::By(request), Err(_)) = (withdrawal, &outcome) {
            // Whether or not it listens, the effect is reported as unknown.
            let _ = request.timeout(WITHDRAWAL).send().await;
        }
        outcome
    }

    /// Calls the responder, and again after each of so many passing failures.
    async fn make(&self, mut retries: u8) -> Result<Answer, Miss> {
        let (mut effect, mut backoff) = (Effect::DidNotHappen, FIRST_BACKOFF);
        let secrets = credentials::Secrets::of(self.endpoint);
        let Returned { mut result, is_markdown } = loop {
            let mut miss = match self.once_without_panic().await {
                Ok(returned) => break returned,
                Err(miss) => miss,
            };
            // A refused retry does not undo what an earlier try may have done.
            effect = if miss.fault.effect == Effect::DidNotHappen { effect } else { miss.fault.effect };
            if !miss.transient || retries == 0 || Instant::now() + backoff >= self.deadline {
                miss.fault.effect = effect;
                miss.said = miss.said.map(|said| text::excerpt(secrets.hide_in(said).trim(), MAX_SAID_BYTES).into());
                return Err(miss);
            }
            sleep(backoff).await;
            (retries, backoff) = (retries - 1, LONGEST_BACKOFF.min(backoff * 2));
        };
        let (id, format) = (self.intent.id().to_owned(), self.intent.envelope.desired_outcome.output_format.clone());
        let answer = self.compute(json::is_large_value(&result, LARGE_BYTES), move || {
            secrets.hide_within(&mut result);
            Answer::of_result(result, is_markdown, &id).map(|answer| answer.in_format(format.as_deref()))
        });
        answer.await?.map_err(|fault| Miss::unusable("its Response Envelope is not valid").saying(fault.detail))
    }

    /// Does `work` on what a responder gave: if that is large, on the threads of the caller's tree.
    async fn compute<T: Send + 'static>(
        &self,
        is_large: bool,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Miss> {
        let done = if is_large { Share::heavy(self.caller).compute(|| Ok(work())).await } else { Ok(work()) };
        done.map_err(|problem| Miss::upstream(Effect::Unknown, problem.detail))
    }

    /// A responder's words go through other people's parsers.
    async fn once_without_panic(&self) -> Result<Returned, Miss> {
        let returned = without_panic(async { Ok(self.once().await) }).await;
        returned.unwrap_or_else(|problem| Err(Miss::upstream(Effect::Unknown, problem.detail)))
    }

    async fn once(&self) -> Result<Returned, Miss> {
        match self.choice.binding {
            Binding::Rest => rest::call(self).await,
            #[cfg(feature = "grpc")]
            Binding::Grpc => grpc::call(self).await.map(Returned::from),
            Binding::Mcp => mcp::call(self).await.map(Returned::from),
            Binding::A2a => a2a::call(self).await.map(Returned::from),
            Binding::Rag => rag::call(self).await.map(Returned::from),
            binding => Err(Miss::upstream(Effect::DidNotHappen, format!("this build cannot call by {binding}"))),
        }
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn too_large(&self) -> Miss {
        Miss::unusable(format!(
            "its reply is over the limit of {} bytes (max_reply_bytes)",
            max_reply_bytes(self.endpoint)
        ))
    }
}

impl From<Value> for Returned {
    fn from(result: Value) -> Self {
        Self { result, is_markdown: false }
    }
}

impl Miss {
    pub(crate) fn new(code: FaultCode, effect: Effect, message: impl AsRef<str>) -> Self {
        IntentFault::new(code, effect, message).into()
    }

    pub(crate) fn halted(why: &str) -> Self {
        Self::new(FaultCode::Halted, Effect::Unknown, format!("the call was halted: {why}"))
    }

    pub(crate) fn lost(problem: Problem) -> Self {
        Self::new(FaultCode::Interrupted, Effect::Happened, format!("its answer was lost: {problem}"))
    }

    /// Whether the intent allows another responder after this failure, which must have done no harm.
    pub(crate) fn allows_fallback(&self, intent: &Intent, reads: bool, spent: Duration) -> bool {
        let is_harmless = reads || self.fault.effect == Effect::DidNotHappen;
        let is_responders = matches!(self.fault.code, FaultCode::Upstream | FaultCode::TimedOut);
        intent.allows_fallback() && is_harmless && is_responders && intent.time_left(spent) != Some(Duration::ZERO)
    }

    /// Adds what the sender most needs to know of a write that may have happened.
    pub(crate) fn explained(mut self, reads: bool) -> Self {
        if !reads && self.fault.effect == Effect::Unknown {
            self.fault.message += "; whether it took effect is unknown, and it will not be sent again";
        }
        self
    }

    pub(crate) fn upstream(effect: Effect, message: impl AsRef<str>) -> Self {
        Self::new(FaultCode::Upstream, effect, message)
    }

    /// The responder says that it has done the work, and its reply is of no use.
    fn unusable(why: impl AsRef<str>) -> Self {
        Self::upstream(Effect::Happened, format!("the responder answered, but {}", why.as_ref()))
    }

    fn bad_parameters(why: impl AsRef<str>) -> Self {
        Self::new(FaultCode::BadParameters, Effect::DidNotHappen, why)
    }

    pub(crate) fn saying(self, said: impl Into<String>) -> Self {
        Self { said: Some(said.into()).filter(|said| !said.trim().is_empty()), ..self }
    }

    fn passing(self, transient: bool) -> Self {
        Self { transient, ..self }
    }

    /// The same failure of a step before or after the one that acts.
    pub(crate) fn with_effect(mut self, effect: Effect) -> Self {
        self.fault.effect = effect;
        self
    }
}

impl From<IntentFault> for Miss {
    fn from(fault: IntentFault) -> Self {
        Self { fault, said: None, transient: false }
    }
}

/// How long a responder has, unless the intent's own budget is less.
pub(crate) fn timeout(binding: Binding, endpoint: &Endpoint) -> Period {
    endpoint.timeout.unwrap_or(Period::seconds(match binding {
        Binding::Rest | Binding::Grpc | Binding::Mcp | Binding::Rag => 30,
        Binding::A2a => 300,
        Binding::Human => 3600,
    }))
}

pub(crate) fn max_reply_bytes(endpoint: &Endpoint) -> usize {
    endpoint.max_reply_bytes.unwrap_or(DEFAULT_REPLY_BYTES) as usize
}

/// Checks the members that are particular to a binding. The error names one, and its fault.
pub(crate) fn check(broker: &Broker, binding: Binding, endpoint: &Endpoint) -> Result<(), (&'static str, String)> {
    match binding {
        Binding::Rest => rest::check(endpoint),
        #[cfg(feature = "grpc")]
        Binding::Grpc => grpc::check(endpoint),
        #[cfg(not(feature = "grpc"))]
        Binding::Grpc => Err(("url", "this build has no gRPC; build it with the feature `grpc`".into())),
        Binding::Mcp => mcp::check(broker, endpoint),
        Binding::A2a | Binding::Rag | Binding::Human => Ok(()),
    }
}
