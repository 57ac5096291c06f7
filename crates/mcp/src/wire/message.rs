//! JSON-RPC messages.

use std::fmt::Display;

use bytes::Bytes;
use countersign_protocol::json;
use serde_json::json;
use tokio::sync::mpsc;

use super::{Members, Raw, meta};

/// Error codes.
pub(crate) mod code {
    pub(crate) const PARSE: i64 = -32700;
    pub(crate) const INVALID_REQUEST: i64 = -32600;
    pub(crate) const NO_METHOD: i64 = -32601;
    pub(crate) const INVALID_PARAMS: i64 = -32602;
    pub(crate) const INTERNAL: i64 = -32603;
    pub(crate) const HEADER_MISMATCH: i64 = -32020;
    pub(crate) const MISSING_CAPABILITY: i64 = -32021;
    pub(crate) const UNSUPPORTED_VERSION: i64 = -32022;
    /// Ours, outside the range that JSON-RPC reserves: the gate has not let the request through.
    pub(crate) const GATED: i64 = -31000;
}

/// A request, a notification or a reply.
#[derive(Clone, Debug)]
pub(crate) struct Message {
    /// Empty for a reply.
    pub(crate) method: String,
    pub(crate) envelope: Members,
}

/// Where messages for a client go.
pub(crate) type Sink = mpsc::Sender<Outgoing>;

/// What a client is sent.
pub(crate) enum Outgoing {
    One(Message),
    /// The replies to a batch.
    Batch(Vec<Message>),
}

impl Outgoing {
    /// The text, between `before` and `after`.
    pub(crate) fn framed(self, before: &str, after: &str) -> Bytes {
        match self {
            Self::One(message) => message.envelope.framed(before, after),
            Self::Batch(replies) => {
                let list = Raw::list(replies.into_iter().map(|reply| reply.envelope.into()));
                [before.as_bytes(), list.bytes(), after.as_bytes()].concat().into()
            }
        }
    }

    /// The line, in pieces.
    pub(crate) fn line(self) -> Vec<Bytes> {
        match self {
            Self::One(message) => message.envelope.line(),
            batch => vec![batch.framed("", "\n")],
        }
    }

    /// Whether it ends the request that it answers.
    pub(crate) fn is_last(&self) -> bool {
        !matches!(self, Self::One(message) if !message.is_reply())
    }
}

impl From<Message> for Outgoing {
    fn from(message: Message) -> Self {
        Self::One(message)
    }
}

impl Message {
    pub(crate) fn parse(text: &Bytes) -> Result<Self, serde_json::Error> {
        Members::parse(text).map(|envelope| Self { method: envelope.text("method").unwrap_or_default(), envelope })
    }

    /// A notification, or with an id a request.
    pub(crate) fn new(method: &str, params: impl Into<Raw>) -> Self {
        Self { method: method.into(), envelope: envelope().with("method", method).with("params", params) }
    }

    pub(crate) fn result(result: impl Into<Raw>) -> Self {
        Self { method: String::new(), envelope: envelope().with("result", result) }
    }

    pub(crate) fn error(code: i64, message: impl Display) -> Self {
        Self::error_with(json!({ "code": code, "message": message.to_string() }))
    }

    pub(crate) fn error_with(error: impl Into<Raw>) -> Self {
        let envelope = envelope().with("id", serde_json::Value::Null).with("error", error);
        Self { method: String::new(), envelope }
    }

    /// The reply to a request that something behind the bridge has failed.
    pub(crate) fn failure(cause: impl Display) -> Self {
        Self::error(code::INTERNAL, format_args!("Countersign: {cause}"))
    }

    pub(crate) fn with(mut self, key: &str, value: impl Into<Raw>) -> Self {
        self.envelope.set(key, value);
        self
    }

    pub(crate) fn id(&self) -> Option<&Raw> {
        self.envelope.get("id").filter(|id| !id.is_null())
    }

    /// Whether a pass over it takes long enough to hold up others.
    pub(crate) fn is_large(&self) -> bool {
        self.envelope.iter().map(|(_, value)| value.bytes().len()).sum::<usize>() > 64 << 10
    }

    pub(crate) fn is_reply(&self) -> bool {
        !self.envelope.has("method") && (self.envelope.get("result").is_some() || self.envelope.has("error"))
    }

    pub(crate) fn is_request(&self) -> bool {
        !self.method.is_empty() && self.id().is_some()
    }

    pub(crate) fn params(&self) -> Members {
        self.envelope.object("params")
    }

    pub(crate) fn meta(&self) -> Members {
        self.params().object("_meta")
    }

    pub(crate) fn with_param(mut self, key: &str, value: impl Into<Raw>) -> Self {
        self.envelope.edit("params", |params| params.set(key, value));
        self
    }

    pub(crate) fn edit_meta(&mut self, change: impl FnOnce(&mut Members)) {
        self.envelope.edit("params", |params| params.edit("_meta", change));
    }

    /// Whether it is a request of the stateless era.
    pub(crate) fn is_modern(&self) -> bool {
        self.meta().has(meta::VERSION)
    }

    /// A reply's result; or the reply itself, if it is an error.
    pub(crate) fn into_result(self) -> Result<Members, Self> {
        if self.envelope.has("error") { Err(self) } else { Ok(self.envelope.object("result")) }
    }

    pub(crate) fn error_code(&self) -> Option<i64> {
        self.envelope.object("error").read("code")
    }

    pub(crate) fn error_text(&self) -> String {
        self.envelope.object("error").text("message").unwrap_or_default()
    }
}

fn envelope() -> Members {
    Members::default().with("jsonrpc", "2.0")
}

/// JSON text with spaces for its line breaks, so that no reader of lines can find a second message inside it.
pub(crate) fn one_line(text: Bytes) -> Bytes {
    let text = text.slice_ref(json::without_bom(&text).trim_ascii());
    if memchr::memchr2(b'\n', b'\r', &text).is_none() {
        return text;
    }
    // A break inside a string is an error, and must stay one.
    if serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_err() {
        return text;
    }
    text.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }).collect()
}

pub(crate) fn too_large(what: &str, limit: usize) -> String {
    format!("{what} is over the limit of {limit} bytes for one message (`request_bytes` under [limits])")
}
