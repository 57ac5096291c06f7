//! A SQLite ledger that has lost its last events, or has gone.

use std::fs;

use serde_json::json;

use crate::support::{Gateway, get, post};

const LEDGER: [&str; 3] = ["data/ledger.db", "data/ledger.db-wal", "data/ledger.db-shm"];

/// Revokes one agent, stops another and crashes. Then `lose` does its harm, with an older ledger at hand as `old.db`.
async fn after_a_loss(lose: impl FnOnce(&Gateway)) -> (Gateway, [String; 3]) {
    let mut gateway = Gateway::start("");
    let mut agents = Vec::new();
    for name in ["revoked", "stopped", "untouched"] {
        agents.push(gateway.agent(name, json!({})).await);
    }
    gateway.stop("TERM");
    fs::copy(gateway.path(LEDGER[0]), gateway.path("old.db")).unwrap();
    gateway.restart(&[]);
    post(&gateway.admin(), "/v1/tokens/revoke", json!({ "tokenId": agents[0].id(), "reason": "leaked" })).await;
    post(&gateway.admin(), "/v1/estop", json!({ "agentDID": "did:sint:agent:stopped" })).await;
    gateway.stop("KILL");
    lose(&gateway);
    (gateway, [0, 1, 2].map(|place| agents[place].credential.clone()))
}

fn remove(gateway: &Gateway, files: &[&str]) {
    files.iter().for_each(|file| fs::remove_file(gateway.path(file)).unwrap());
}

#[tokio::test]
async fn a_ledger_that_has_gone_back_defers_and_undoes_no_stop_or_revocation() {
    let lost_log: fn(&Gateway) = |gateway| remove(gateway, &LEDGER[1..]);
    let older_file: fn(&Gateway) = |gateway| {
        remove(gateway, &LEDGER);
        fs::copy(gateway.path("old.db"), gateway.path(LEDGER[0])).unwrap();
    };
    for lose in [lost_log, older_file] {
        let (mut gateway, credentials) = after_a_loss(lose).await;
        let verified = gateway.run(&["ledger", "verify"]);
        assert!(verified.status == 1 && verified.out.contains("gone back in time"), "{verified:?}");
        let rule = async |gateway: &Gateway, place: usize| {
            let agent = gateway.holder(json!({ "credential": credentials[place] }));
            let decision = agent.ask("work", json!({})).await;
            format!(
                "{} {}",
                decision["decision"].as_str().unwrap(),
                decision["rationale"]["matchedRule"].as_str().unwrap()
            )
        };
        // A second restart must not forget the loss.
        for _ in 0..2 {
            gateway.restart(&[]);
            assert!(rule(&gateway, 2).await.starts_with("DEFER"));
            assert_eq!(gateway.run(&["ledger", "verify"]).status, 1);
        }
        gateway.json(&["ledger", "acknowledge", "--reason", "restored"]);
        assert_eq!(rule(&gateway, 0).await, "BLOCK token_revoked");
        assert_eq!(rule(&gateway, 1).await, "BLOCK estop");
        assert!(rule(&gateway, 2).await.starts_with("ALLOW"));
    }
}

#[tokio::test]
async fn a_ledger_that_has_gone_defers_and_keeps_the_admin_s_key_and_the_stops() {
    let (mut gateway, _) = after_a_loss(|gateway| remove(gateway, &LEDGER)).await;
    assert!(gateway.run(&["ledger", "verify"]).out.contains("has gone"));
    let key = gateway.read("data/admin.key");
    gateway.restart(&[]);
    assert_eq!(gateway.read("data/admin.key"), key);
    let newcomer = gateway.agent("newcomer", json!({})).await;
    assert_eq!(newcomer.ask("work", json!({})).await["decision"], "DEFER");
    gateway.json(&["ledger", "acknowledge", "--reason", "starting anew"]);
    assert_eq!(newcomer.ask("work", json!({})).await["decision"], "ALLOW");
    assert_eq!(get(&gateway.admin(), "/v1/estop").await["stops"][0]["agentDID"], "did:sint:agent:stopped");
}

#[tokio::test]
async fn a_crash_that_loses_nothing_raises_no_alarm() {
    let (mut gateway, credentials) = after_a_loss(|_| {}).await;
    assert_eq!(gateway.run(&["ledger", "verify"]).status, 0);
    gateway.restart(&[]);
    let agent = gateway.holder(json!({ "credential": credentials[2] }));
    assert_eq!(agent.ask("work", json!({})).await["decision"], "ALLOW");
}

#[tokio::test]
async fn a_loss_says_if_the_copy_of_stops_and_revocations_is_damaged_too() {
    for is_damaged in [false, true] {
        let (mut gateway, _) = after_a_loss(|gateway| remove(gateway, &LEDGER[1..])).await;
        if is_damaged {
            gateway.write("data/safeguards.jsonl", gateway.read("data/safeguards.jsonl").replace("revoked", "revo#ed"));
        }
        gateway.restart(&[]);
        assert_eq!(gateway.read("log").contains("missing or damaged too"), is_damaged);
    }
}
