//! Filling the registry from what already describes a service.

mod mcp;
mod openapi;

use std::collections::BTreeMap;
use std::sync::Arc;

use countersign_engine::Share;
use countersign_gate::Caller;
use countersign_protocol::sip::IoSchema;
use countersign_protocol::{Label, Problem, Role, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Broker;

/// So much of a description is kept.
const MAX_WORDS_BYTES: usize = 2000;

/// What to make capabilities of: one of `openapi` and `mcp`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Import {
    /// An OpenAPI 3 document. Each operation becomes a capability.
    pub openapi: Option<Value>,
    /// A server in the configuration. Each tool becomes the capability `SERVER.tool`.
    pub mcp: Option<String>,
    /// For `openapi`: where the API is, in place of the document's first server.
    pub base_url: Option<String>,
    /// For `openapi`: where the document came from, which a relative server is relative to.
    pub document_url: Option<String>,
    /// For `openapi`: ids become `PREFIX.operationId`.
    pub prefix: Option<Label>,
    /// For `openapi`: sent with every call, and kept secret.
    pub headers: BTreeMap<String, String>,
    /// For `openapi`: sends those headers beyond this machine without TLS.
    pub dangerous_plain_http: bool,
}

/// What an import did.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Imported {
    pub registered: Vec<Label>,
    /// What could not be made a capability, and why.
    pub skipped: Vec<String>,
}

impl Broker {
    /// Registers every operation of an OpenAPI document, or every tool of an MCP server.
    pub async fn import(&self, caller: &Arc<Caller>, import: Import) -> Result<Imported, Problem> {
        caller.require(&[Role::Admin])?;
        let (capabilities, skipped) = match (&import.openapi, &import.mcp) {
            (Some(_), None) => Share::heavy(caller).compute(move || openapi::capabilities(&import)).await?,
            (None, Some(server)) => (mcp::capabilities(self, caller, server).await?, Vec::new()),
            _ => return Err(Problem::invalid("openapi", "give either this or `mcp`")),
        };
        let registered = capabilities.iter().map(|capability| capability.capability_id.clone()).collect();
        self.register(caller, capabilities).await?;
        Ok(Imported { registered, skipped })
    }
}

/// Adds a member to a descriptor's schema, which has only words for its type.
fn describe(members: &mut IoSchema, name: &str, schema: &Value, about: Option<&str>, is_required: bool) {
    let alternatives = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema.get(key)?.as_array()).flatten();
    let types = [schema].into_iter().chain(alternatives).filter_map(|schema| schema.get("type"));
    let types = types.flat_map(|named| named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice));
    let types: Vec<_> = types.filter_map(Value::as_str).filter(|name| *name != "null").collect();
    let mut words = if types.is_empty() { "any".into() } else { types.join(" or ") };
    words.extend(schema.get("enum").map(|values| format!(", one of {values}")));
    words.push_str(if is_required { "" } else { " (optional)" });
    words.extend(about.or(string(schema, "description")).map(|about| format!(": {about}")));
    members.properties.insert(name.into(), text::excerpt(&words, MAX_WORDS_BYTES).into());
    members.required_fields.extend(is_required.then(|| name.to_owned()));
}

/// An object schema's members, each with whether it is required.
fn members(schema: &Value) -> impl Iterator<Item = (&String, &Value, bool)> {
    let required: std::collections::HashSet<_> = list(schema, "required").filter_map(Value::as_str).collect();
    let all = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    all.map(move |(name, member)| (name, member, required.contains(name.as_str())))
}

fn string<'a>(value: &'a Value, name: &str) -> Option<&'a str> {
    value.get(name)?.as_str().filter(|text| !text.trim().is_empty())
}

fn list<'a>(value: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value.get(name).and_then(Value::as_array).into_iter().flatten()
}
