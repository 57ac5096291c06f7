//! What a handler takes: who is calling, and the body or query.

use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use countersign_engine::{Engine, Share};
use countersign_gate::Caller;
use countersign_protocol::{Code, Problem, json, text};
use countersign_traces::Span;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::http::request::Parts;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::Operation;
use super::budget::Room;
use crate::App;

/// A body up to this size needs no room in the budget. It is also all that a caller with no credential may send.
pub(crate) const SMALL_BODY_BYTES: usize = 64 << 10;

/// A larger body is heavy work, whatever is done with it.
pub(super) const LIGHT_BODY_BYTES: usize = 8 << 10;

/// A request from anyone.
pub struct Open {
    pub app: Arc<App>,
    pub head: Parts,
    parameter: Option<String>,
    caller: Option<Arc<Caller>>,
    /// Its share of the budget for large bodies, held until it is answered.
    budget: Option<Room>,
}

/// A request with a known credential.
pub struct Call {
    pub caller: Arc<Caller>,
    open: Open,
}

/// A handler's first argument.
pub trait Who: Sized + Send + 'static {
    fn identify(open: Open) -> Result<Self, Problem>;
    fn open(&mut self) -> &mut Open;
    fn describe(_: &mut Operation) {}
}

/// A handler's second argument.
pub trait Input: Sized + Send + 'static {
    /// If not, no body is read, and [`Self::read`] gets an empty one.
    const HAS_BODY: bool = false;

    fn read(open: &Open, body: Bytes) -> Result<Self, Problem>;
    fn describe(_: &mut Operation) {}
}

/// A JSON object; no body reads as an empty one.
pub struct Json<T>(pub T);

/// A body that the handler parses itself, described as a `T`.
pub struct Body<T>(pub Bytes, pub PhantomData<fn() -> T>);

/// The query string.
pub struct Query<T>(pub T);

impl Open {
    pub(super) fn new(app: Arc<App>, head: Parts, parameter: Option<String>) -> Self {
        Self { app, head, parameter, caller: None, budget: None }
    }

    /// The running gate.
    pub fn engine(&self) -> &Engine {
        &self.app.engine
    }

    /// The request's span, if traces are on and it is sampled.
    pub fn span(&self) -> Option<&Span> {
        self.head.extensions.get()
    }

    /// The path's `{parameter}`. One that is malformed names nothing, so it is not found.
    pub fn parameter<T: FromStr<Err: Display>>(&self) -> Result<T, Problem> {
        self.parameter
            .as_deref()
            .unwrap_or_default()
            .parse()
            .map_err(|fault| Problem::new(Code::NotFound, format!("the id in the path: {fault}")))
    }

    /// The query string as a type.
    pub fn query<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let pairs = form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
        serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs)).map_err(|error| {
            Problem::at(
                Code::Malformed,
                text::excerpt(&error.path().to_string(), 100),
                text::with_suggestion(&error.inner().to_string()),
            )
        })
    }

    /// The threads for a request with a body of `bytes`.
    pub(super) fn share(&self, bytes: usize) -> Share {
        match self.caller.as_deref() {
            Some(caller) if bytes > LIGHT_BODY_BYTES => Share::heavy(caller),
            caller => Share::light(caller),
        }
    }

    pub(super) async fn receive(&mut self, body: Incoming) -> Result<Bytes, Problem> {
        let patience = self.app.limits.client_timeout;
        let collected = tokio::time::timeout(patience.into(), self.collect(body)).await;
        collected.map_err(|_| Problem::new(Code::TimedOut, format!("the body did not arrive within {patience}")))?
    }

    async fn collect(&mut self, mut body: Incoming) -> Result<Bytes, Problem> {
        let limit = if self.caller.is_some() { self.app.limits.request_bytes as usize } else { SMALL_BODY_BYTES };
        let declared = body.size_hint().exact().map(|size| size as usize);
        let too_large = || {
            Problem::new(
                Code::TooLarge,
                format!("the body is over the limit of {limit} bytes (`request_bytes` under [limits])"),
            )
        };
        if declared.is_some_and(|size| size > limit) {
            return Err(too_large());
        }
        let mut whole = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Problem::new(Code::Malformed, format!("the body could not be read: {error}")))?;
            let Ok(chunk) = frame.into_data() else { continue };
            let size = whole.len() + chunk.len();
            if size > limit {
                return Err(too_large());
            }
            if size > SMALL_BODY_BYTES && self.budget.is_none() {
                self.budget = Some(self.app.large_bodies.take(self.caller.as_deref(), declared.unwrap_or(limit)).await);
                whole.reserve_exact(declared.unwrap_or(size).saturating_sub(whole.len()));
            }
            if whole.is_empty() && declared == Some(size) {
                return Ok(chunk);
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.into())
    }
}

impl Who for Open {
    fn identify(open: Open) -> Result<Self, Problem> {
        Ok(open)
    }

    fn open(&mut self) -> &mut Open {
        self
    }

    fn describe(operation: &mut Operation) {
        operation.members.insert("security".into(), json!([]));
    }
}

impl Who for Call {
    fn identify(open: Open) -> Result<Self, Problem> {
        let caller = open.app.authenticate(&open.head.headers)?;
        if let Some(span) = open.span() {
            span.identify(caller.did(), open.head.uri.path());
        }
        Ok(Self { open: Open { caller: Some(caller.clone()), ..open }, caller })
    }

    fn open(&mut self) -> &mut Open {
        &mut self.open
    }
}

impl Deref for Call {
    type Target = Open;

    fn deref(&self) -> &Open {
        &self.open
    }
}

impl Input for () {
    fn read(_: &Open, _: Bytes) -> Result<Self, Problem> {
        Ok(())
    }
}

impl<T: JsonSchema + 'static> Input for Body<T> {
    const HAS_BODY: bool = true;

    fn read(_: &Open, bytes: Bytes) -> Result<Self, Problem> {
        Ok(Self(bytes, PhantomData))
    }

    fn describe(operation: &mut Operation) {
        let body =
            json!({ "required": true, "content": { "application/json": { "schema": operation.schema::<T>() } } });
        operation.members.insert("requestBody".into(), body);
    }
}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for Json<T> {
    const HAS_BODY: bool = true;

    fn read(open: &Open, bytes: Bytes) -> Result<Self, Problem> {
        json::parse(if bytes.is_empty() { b"{}" } else { &bytes }, open.app.limits.nesting).map(Self)
    }

    fn describe(operation: &mut Operation) {
        Body::<T>::describe(operation);
    }
}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for Query<T> {
    fn read(open: &Open, _: Bytes) -> Result<Self, Problem> {
        open.query().map(Self)
    }

    fn describe(operation: &mut Operation) {
        operation.query::<T>();
    }
}
