//! Asking for a token: a new one, or a narrower child of one.

use std::borrow::Cow;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::json::{self, Object};
use crate::{Did, Extensions, HumanSponsor, Id, ModelBinding, PhysicalConstraints, Problem, Scope, Tier, Timestamp};

/// The members of a token that its issuer chooses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TokenSpec {
    #[serde(rename = "$schema", default, skip_serializing)]
    pub schema: Option<String>,
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub scope: Scope,
    pub expires_at: Option<Timestamp>,
    /// Seconds from now; 3600 if neither this nor `expiresAt` is given.
    pub expires_in: Option<u64>,
    #[serde(default)]
    pub tier: Tier,
    #[serde(default, deserialize_with = "json::or_default")]
    pub physical_constraints: PhysicalConstraints,
    #[serde(default, deserialize_with = "json::or_default")]
    pub human_sponsor: HumanSponsor,
    #[serde(default, deserialize_with = "json::or_default")]
    pub model_binding: ModelBinding,
    #[serde(default, deserialize_with = "json::or_default")]
    pub extensions: Extensions,
}

impl TokenSpec {
    /// Checks the rules that span members.
    pub fn validate(&self) -> Result<(), Problem> {
        crate::token::check_members(
            &self.agent_did,
            self.tier,
            &self.scope,
            &self.physical_constraints,
            &self.human_sponsor,
            &self.model_binding,
            &self.extensions,
        )
    }
}

/// A child of a token. What it leaves out is inherited.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Delegation {
    pub parent_token_id: Id,
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub expires_at: Option<Timestamp>,
    /// Seconds from now.
    pub expires_in: Option<u64>,
    pub tier: Option<Tier>,
    #[serde(default)]
    pub scope: Overlay<Scope>,
    #[serde(default)]
    pub physical_constraints: Overlay<PhysicalConstraints>,
    #[serde(default)]
    pub human_sponsor: Overlay<HumanSponsor>,
    #[serde(default)]
    pub model_binding: Overlay<ModelBinding>,
    #[serde(default)]
    pub extensions: Overlay<Extensions>,
}

/// Some of the members of a `T`. It keeps a member that was left out apart from one that was set to null.
#[derive(Clone, Debug, Default)]
pub struct Overlay<T>(Object, PhantomData<T>);

impl<T: Serialize + DeserializeOwned + Clone> Overlay<T> {
    /// `base` with these members in place of its own.
    pub fn over(&self, base: &T) -> Result<T, Problem> {
        if self.0.is_empty() {
            return Ok(base.clone());
        }
        let mut merged = json::to_value(base);
        if let Some(members) = merged.as_object_mut() {
            members.extend(self.0.clone());
        }
        json::typed(merged)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Overlay<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let members: Object = json::or_default(deserializer)?;
        json::typed::<T>(Value::Object(members.clone())).map_err(D::Error::custom)?;
        Ok(Self(members, PhantomData))
    }
}

impl<T: JsonSchema> JsonSchema for Overlay<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}
