//! An intent as the broker holds it: read, with its ids filled in.

use std::sync::Arc;
use std::time::Duration;

use countersign_engine::Engine;
use countersign_gate::{Account, Deal, IntentKey};
use countersign_protocol::json::{self, Object};
use countersign_protocol::sip::{Determinism, IntentEnvelope};
use countersign_protocol::{Digest, Label, Problem, cbor};
use serde_json::Value;

use crate::broker::fresh_id;

/// What may differ between a message and its repeat.
const PER_MESSAGE: [&str; 4] = ["timestamp", "trace_id", "span_id", "integrity"];

/// A well-formed intent.
pub struct Intent {
    /// Without its parameters.
    pub(crate) envelope: IntentEnvelope,
    pub(crate) parameters: Object,
    /// As it was sent, which is what its signature covers.
    pub(crate) written: Value,
    /// The contract under which a peer has sent it.
    pub(crate) sale: Option<Arc<Deal>>,
}

impl Intent {
    /// Reads an envelope, or names every fault in its shape.
    pub fn read(written: Value) -> Result<Self, Vec<Problem>> {
        let mut envelope = IntentEnvelope::read(&written)?;
        for id in [&mut envelope.intent_id, &mut envelope.trace_id, &mut envelope.span_id] {
            id.get_or_insert_with(|| fresh_id().to_string());
        }
        Ok(Self { parameters: std::mem::take(&mut envelope.intent.parameters), envelope, written, sale: None })
    }

    /// Puts it in the trace of the request that brought it, unless it names its own.
    pub fn join_trace(&mut self, trace_id: String, span_id: String) {
        if self.written.get("trace_id").is_none_or(Value::is_null) {
            (self.envelope.trace_id, self.envelope.span_id) = (Some(trace_id), Some(span_id));
        }
    }

    /// Whether a pass over it takes long enough to hold up others.
    pub(crate) fn is_large(&self) -> bool {
        json::is_large_value(&self.written, 64 << 10)
    }

    pub(crate) fn id(&self) -> &str {
        self.envelope.intent_id.as_deref().unwrap_or_default()
    }

    /// Its id, as one that runs must have it.
    pub(crate) fn label(&self) -> Result<Label, Problem> {
        self.id().parse().map_err(|fault| Problem::invalid("intent_id", format_args!("to run, it {fault}")))
    }

    pub(crate) fn trace_id(&self) -> &str {
        self.envelope.trace_id.as_deref().unwrap_or_default()
    }

    pub(crate) fn span_id(&self) -> &str {
        self.envelope.span_id.as_deref().unwrap_or_default()
    }

    pub(crate) fn time_budget(&self) -> Option<Duration> {
        self.envelope.constraints.time_budget_ms.map(|budget| Duration::from_millis(budget.unsigned_abs()))
    }

    pub(crate) fn time_left(&self, spent: Duration) -> Option<Duration> {
        self.time_budget().map(|budget| budget.saturating_sub(spent))
    }

    /// Whether a near tie may be settled without asking.
    pub(crate) fn allows_guess(&self) -> bool {
        self.envelope.negotiation.allow_fallback.unwrap_or(true)
    }

    /// Whether another responder may stand in for one that has failed.
    pub(crate) fn allows_fallback(&self) -> bool {
        self.allows_guess() && self.envelope.constraints.determinism_required != Determinism::Strict
    }

    /// What the ledger will hold of it.
    pub(crate) fn account(&self, engine: &Engine, key: Option<IntentKey>) -> Account {
        Account::new(self.id(), &self.members(), key, &|secret| engine.keyed_hash(secret))
    }

    /// What a repeat must repeat. The hash is keyed, since the parameters may hold secrets.
    pub(crate) fn content(&self, engine: &Engine) -> Digest {
        let mut members = self.members();
        members.retain(|name, _| !PER_MESSAGE.contains(&name.as_str()));
        engine.keyed_hash(&cbor::encode(&(members, &self.parameters)))
    }

    /// The envelope with its ids and parameters, from which [`Self::read`] gives it back.
    pub(crate) fn whole(&self) -> IntentEnvelope {
        let mut envelope = self.envelope.clone();
        envelope.intent.parameters.clone_from(&self.parameters);
        envelope
    }

    fn members(&self) -> Object {
        if let Value::Object(members) = json::to_value(&self.envelope) { members } else { Object::new() }
    }
}
