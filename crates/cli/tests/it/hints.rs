//! What a bridge says of a tool over HTTP only tightens, unless its token is trusted.

use countersign_protocol::Code;
use serde_json::{Value, json};

use crate::support::{Gateway, post, problem, request};

fn call(tool: &str, hints: Value) -> Value {
    json!({ "request": request(tool, json!({})), "hints": hints })
}

#[tokio::test]
async fn hints_tighten_for_anyone_and_loosen_only_for_a_trusted_bridge() {
    let gateway = Gateway::start("[[tool]]\nmatch = 'pay'\ntier = 2");
    let plain = gateway.agent("plain", json!({})).await;
    let trusted = gateway.agent("trusted", json!({ "extensions": { "trustedBridge": true } })).await;
    let ask = async |tool, hints| post(&plain.client, "/v1/calls", call(tool, hints)).await;
    assert_eq!(ask("erase", json!({ "defaultTier": 2 })).await["decision"], "ESCALATE");
    assert_eq!(ask("pay", json!({ "defaultTier": 0 })).await["decision"], "ESCALATE");
    let objection = json!({ "objection": { "rule": "estop", "message": "it names the data folder" } });
    assert_eq!(ask("read", objection).await["rationale"]["matchedRule"], "bridge:estop");

    let longer = call("work", json!({ "maxDuration": "30m" }));
    assert_eq!(problem(plain.client.post("/v1/calls", &longer).await).code, Code::Forbidden);
    assert_eq!(
        post(&trusted.client, "/v1/calls", longer.clone()).await["executionBudget"]["maxDuration_ms"],
        1_800_000
    );

    let delegation = json!({ "parentTokenId": trusted.id(), "agentDID": "did:sint:agent:child" });
    let child = gateway.holder(post(&trusted.client, "/v1/tokens/delegate", delegation).await);
    assert_eq!(problem(child.client.post("/v1/calls", &longer).await).code, Code::Forbidden);
    let promotion = json!({ "parentTokenId": plain.id(), "agentDID": "did:sint:agent:heir", "extensions": { "trustedBridge": true } });
    assert_eq!(problem(plain.client.post("/v1/tokens/delegate", &promotion).await).code, Code::Widened);
}
