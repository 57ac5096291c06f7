//! What a server offers: the tier that a tool's definition suggests, and whether a token could use it at all.

use countersign_protocol::cbor::Raw;
use countersign_protocol::{Action, Digest, Label, Tier};
use serde_json::Value;

use super::Pin;
use crate::policy::{Policy, classes};
use crate::{Assessment, Authority, Refusal, scope};

const RUNNING_VERBS: &str = "run runs execute executes exec evaluate evaluates eval";
const RUNNABLE_NOUNS: &str = "shell command commands code script scripts bash python javascript program";
const RUNNABLE_PARAMETERS: &str = "command commands cmd code script shell";

/// A tool as its server defines it.
pub struct Offer {
    pub(super) name: Label,
    pub(super) pin: Pin,
}

impl Offer {
    /// Reads an MCP tool definition. `None` if it has no name that a person could be shown.
    pub fn new(server: &str, definition: &Value, stateless: bool) -> Option<Self> {
        let name: Label = definition.get("name")?.as_str()?.parse().ok()?;
        let (tier, definition) = (default_tier(server, &name, definition), Raw::of(definition));
        Some(Self { name, pin: Pin { digest: Digest::of(definition.bytes()), tier, stateless, definition } })
    }

    /// The tool's own name.
    pub fn name(&self) -> &Label {
        &self.name
    }

    /// The digest of the definition's canonical CBOR.
    pub fn digest(&self) -> Digest {
        self.pin.digest
    }
}

impl Authority {
    /// Whether an action is in scope and under no rule that always blocks it. A list shows no other.
    pub fn could_use(&self, policy: &Policy, action: &Action) -> bool {
        scope::tool(self, action).is_ok_and(|tool| {
            let profile = policy.profile(tool);
            scope::check(self, action, tool, &profile.content).is_ok() && !profile.is_always_blocked()
        })
    }

    /// Whether the scope could admit any name that starts with `prefix`.
    pub fn reaches(&self, prefix: &str) -> bool {
        let overlaps = |pattern: &String| match pattern.split_once(['*', '?']) {
            Some((fixed, _)) => fixed.starts_with(prefix) || prefix.starts_with(fixed),
            None => pattern.starts_with(prefix),
        };
        self.chain().all(|link| link.token.scope.allowed_tools.iter().any(overlaps))
    }
}

impl Assessment {
    /// [`Authority::could_use`], from what was found already.
    pub(crate) fn is_usable(&self) -> bool {
        let is_out_of_scope = |refusal: &Refusal| ["scope", "denied_pattern"].contains(&refusal.rule());
        !(self.finding.as_ref().is_err_and(is_out_of_scope) || self.profile.is_always_blocked())
    }
}

fn default_tier(server: &str, name: &str, definition: &Value) -> Tier {
    let hint = |name| definition.get("annotations").and_then(|hints| hints.get(name)).and_then(Value::as_bool);
    let has = |list: &str, word: &str| list.split(' ').any(|known| known.eq_ignore_ascii_case(word));
    let description = definition.get("description").and_then(Value::as_str).unwrap_or_default();
    let mut words = description.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).take(8);
    let says_so = words.next().is_some_and(|verb| has(RUNNING_VERBS, verb)) && words.any(|w| has(RUNNABLE_NOUNS, w));
    if says_so || classes::executes(name) {
        return Tier::T3;
    }
    // The weaker signs yield to the annotation: a look-up can take a country's `code`.
    if hint("readOnlyHint") == Some(true) {
        return Tier::T0;
    }
    let parameters = definition.pointer("/inputSchema/properties").and_then(Value::as_object);
    if classes::executes(&format!("{server}.{name}"))
        || parameters.is_some_and(|parameters| parameters.keys().any(|name| has(RUNNABLE_PARAMETERS, name)))
    {
        return Tier::T3;
    }
    if hint("destructiveHint") == Some(false) { Tier::T1 } else { Tier::T2 }
}
