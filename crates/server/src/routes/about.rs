//! What anyone may ask about the gateway.

use std::collections::BTreeMap;

use countersign_engine::Engine;
use countersign_ledger::CheckpointKey;
use countersign_protocol::{Did, PROTOCOL_VERSION, Problem, PublicKey, json};
use hyper::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::http::{Api, Json, Open, Operation, Output, Response, respond};

pub(super) fn add(api: &mut Api) {
    api.route("GET /.well-known/sint.json", "discovery", "The gateway's identity, keys and endpoints", discovery);
    api.route("GET /v1/health", "health", "Whether the gate can decide", health).quick();
    api.route("GET /v1/openapi.json", "openapi", "This document", async |open: Open, ()| {
        Ok(Json(open.app.api.document().clone()))
    });
    api.route(
        "GET /v1/compliance/tier-crosswalk",
        "tierCrosswalk",
        "Tiers against NIST AI RMF, ISO/IEC 42001 and the EU AI Act",
        crosswalk,
    );
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Discovery {
    /// The version of SINT.
    protocol_version: &'static str,
    implementation: &'static str,
    #[serde(flatten)]
    keys: Keys,
    endpoints: BTreeMap<&'static str, &'static str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Keys {
    issuer_id: Did,
    /// Verifies tokens.
    public_key: PublicKey,
    /// Verifies checkpoints.
    checkpoint_key: CheckpointKey,
    /// The keys that it signed with before, oldest first.
    earlier_public_keys: Vec<PublicKey>,
    /// Verifies `teeSignature`.
    hardware_key: Option<PublicKey>,
}

impl Keys {
    pub(super) fn of(engine: &Engine) -> Self {
        let checkpoint_key = engine.checkpoint_key().clone();
        let public_key = *checkpoint_key.public();
        let earlier_public_keys = engine.public_keys().into_iter().take_while(|key| *key != public_key).collect();
        let (issuer_id, hardware_key) = (Did::gateway(&public_key), engine.hardware_key());
        Self { issuer_id, public_key, checkpoint_key, earlier_public_keys, hardware_key }
    }
}

async fn discovery(open: Open, (): ()) -> Result<Json<Discovery>, Problem> {
    Ok(Json(Discovery {
        protocol_version: PROTOCOL_VERSION,
        implementation: concat!("countersign/", env!("CARGO_PKG_VERSION")),
        keys: Keys::of(open.engine()),
        endpoints: open.app.api.endpoints(),
    }))
}

#[derive(Serialize, JsonSchema)]
struct Health {
    /// `ok`, or why requests are deferred: `ledger_unavailable`, `ledger_broken`, `clock_behind` or `no_writer`.
    status: &'static str,
    /// `writer` or `standby`.
    role: &'static str,
}

async fn health(open: Open, (): ()) -> Result<Health, Problem> {
    let health = open.engine().health().await?;
    let is_writer = open.engine().duty().borrow().tenure().is_some();
    let status = match health.condition {
        _ if health.outage.is_some() => "ledger_unavailable",
        condition if condition.broken_at.is_some() => "ledger_broken",
        condition if condition.clock_behind => "clock_behind",
        _ if !is_writer && !open.app.relay.succeeds(&open.head).await => "no_writer",
        _ => "ok",
    };
    Ok(Health { status, role: if is_writer { "writer" } else { "standby" } })
}

impl Output for Health {
    fn into_response(self) -> Response {
        let status = if self.status == "ok" { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        respond(status, "application/json", json::to_bytes(&self))
    }

    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<Self>();
        operation.reply("200", "The gate decides.", "application/json", schema.clone());
        operation.reply("503", "The gate defers.", "application/json", schema);
    }
}

async fn crosswalk(_: Open, (): ()) -> Result<Json<Value>, Problem> {
    json::value(include_bytes!("crosswalk.json"), json::MAX_NESTING).map(Json)
}
