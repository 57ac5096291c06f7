//! Proofs, keys, backups, reports and retention, as their users meet them.

use std::sync::Arc;
use std::time::SystemTime;

use countersign_engine::{DataFolder, Engine, Options};
use countersign_gate::Caller;
use countersign_ledger::{Batch, Cached, Location, Store};
use countersign_protocol::{Period, SintRequest, Timestamp, json};
use serde_json::{Value, json};

use crate::support::{Agent, Gateway, Ran, command, eventually, post, problem, run};

const PAY: &str = "[[tool]]\nmatch = 'pay'\ntier = 2\n";

/// A command on a machine that has no gateway and no data folder.
fn outsider(gateway: &Gateway, arguments: &[&str]) -> Ran {
    run(command(&gateway.path(""), arguments).env("COUNTERSIGN_DATA_DIR", gateway.path("elsewhere")), "")
}

fn key(gateway: &Gateway) -> String {
    gateway.json(&["key", "show"])["publicKey"].as_str().unwrap().into()
}

fn seq(decision: &Value) -> String {
    decision["evidence"]["sequenceNumber"].to_string()
}

fn keep_checkpoint(gateway: &Gateway, name: &str) {
    gateway.write(name, gateway.run(&["ledger", "checkpoint"]).out);
}

/// A request that the admin approves, with a vote signed by their passphrase, and that then completes.
async fn approved(gateway: &Gateway, agent: &Agent, more: &[&str]) -> Value {
    let passphrase = "a few words will do\n";
    let waiting = agent.ask("pay", json!({ "amount": 5 })).await;
    let approve =
        [&["approvals", "approve", waiting["approvalId"].as_str().unwrap(), "--passphrase-stdin"], more].concat();
    for arguments in [&["operator", "enrol", "--passphrase-stdin"][..], &approve] {
        let ran = run(&mut gateway.command(arguments), passphrase);
        assert_eq!(ran.status, 0, "{ran:?}");
    }
    let outcome = format!("/v1/requests/{}/outcome", waiting["requestId"].as_str().unwrap());
    post(&agent.client, &outcome, json!({ "status": "completed" })).await;
    waiting
}

#[tokio::test]
async fn a_proof_tells_one_request_to_someone_with_only_the_key() {
    let mut gateway = Gateway::start(PAY);
    let root = gateway.agent("root", json!({})).await;
    let delegation = json!({ "parentTokenId": root.id(), "agentDID": "did:sint:agent:child" });
    let child = gateway.holder(post(&root.client, "/v1/tokens/delegate", delegation).await);
    root.ask("unrelated", json!({})).await;
    let waiting = approved(&gateway, &child, &["--lease", "60"]).await;
    let leased = child.ask("pay", json!({ "amount": 6 })).await;
    assert_eq!(problem(child.client.post("/v1/ledger/prove", &json!({})).await).status, 403);
    assert_eq!(gateway.run(&["ledger", "prove", "999"]).status, 1);
    gateway.json(&["ledger", "prove", &seq(&waiting), "-o", "proof.json"]);
    let key = key(&gateway);
    gateway.stop("TERM");
    gateway.write("leased.json", gateway.run(&["ledger", "prove", &seq(&leased)]).out);

    let check = |file| outsider(&gateway, &["ledger", "verify", "--proof", file, "--key", &key, "--json"]);
    let story = check("proof.json").json()["request"].take();
    assert_eq!((&story["decision"], &story["rationale"]["matchedRule"]), (&json!("ALLOW"), &json!("human_approved")));
    assert_eq!(
        (&story["tokens"][0]["tokenId"], &story["tokens"][1]["tokenId"]),
        (&json!(child.id()), &json!(root.id()))
    );
    assert_eq!((&story["votes"][0]["name"], &story["votes"][0]["signed"]), (&json!("admin"), &json!(true)));
    assert_eq!(story["outcome"]["state"], "COMPLETED");
    let leased = check("leased.json").json()["request"].take();
    assert_eq!((&leased["coveredBy"], &leased["votes"]), (&waiting["approvalId"], &story["votes"]));
    assert_eq!(
        (&leased["outcome"], &leased["request"]["requestedAction"]["parameters"]["amount"]),
        (&Value::Null, &json!(6))
    );

    let written = gateway.read("proof.json");
    assert!(!written.contains("unrelated") && written.len() < 20_000);
    let without = |kind: &str| {
        let mut proof: Value = serde_json::from_str(&written).unwrap();
        proof["events"].as_array_mut().unwrap().retain(|one| one["event"]["eventType"] != kind);
        proof.to_string()
    };
    let cut = ["HUMAN_VOTED", "HUMAN_APPROVED", "OPERATOR_ENROLLED", "TOKEN_ISSUED"].map(without);
    for forged in cut
        .into_iter()
        .chain([written.replace("\"amount\":5", "\"amount\":4"), written.replace("\"tier\":2", "\"tier\":1")])
    {
        gateway.write("forged.json", forged);
        assert_eq!(check("forged.json").status, 1);
    }
    let other = self::key(&Gateway::start(""));
    assert!(
        outsider(&gateway, &["ledger", "verify", "--proof", "proof.json", "--key", &other])
            .out
            .starts_with("NOT VERIFIED")
    );
}

#[tokio::test]
async fn after_a_rotation_old_tokens_checkpoints_and_keys_still_serve() {
    let mut gateway = Gateway::start("");
    let (agent, old_key, old_file) =
        (gateway.agent("a", json!({})).await, key(&gateway), gateway.read("data/gateway.key"));
    keep_checkpoint(&gateway, "old.txt");
    gateway.json(&["ledger", "backup", "before.db"]);
    assert_eq!(problem(agent.client.post("/v1/keys/rotate", &json!({})).await).status, 403);
    let rotated = gateway.json(&["key", "rotate"]);
    let (new_key, decision) = (key(&gateway), agent.ask("t", json!({})).await);
    assert_eq!((&rotated["earlierPublicKeys"], &decision["decision"]), (&json!([old_key]), &json!("ALLOW")));
    let newer = gateway.agent("b", json!({})).await;
    for (token, key) in [(&agent.token, &old_key), (&newer.token, &new_key)] {
        gateway.write("token.json", token.to_string());
        gateway.json(&["validate", "token.json", "--key", key]);
    }
    keep_checkpoint(&gateway, "new.txt");
    assert_eq!(gateway.read("old.txt").lines().next(), gateway.read("new.txt").lines().next());
    gateway.write("export.jsonl", gateway.run(&["ledger", "export"]).out);
    gateway.json(&["ledger", "prove", &seq(&decision), "--extends", "old.txt", "-o", "proof.json"]);
    gateway.json(&["ledger", "prove", "1", "--checkpoint", "old.txt", "-o", "by-old.json"]);
    for key in [&old_key, &new_key] {
        for checkpoint in ["old.txt", "new.txt"] {
            let ran = outsider(
                &gateway,
                &["ledger", "verify", "--file", "export.jsonl", "--checkpoint", checkpoint, "--key", key],
            );
            assert_eq!(ran.status, 0, "{ran:?}");
        }
        assert_eq!(outsider(&gateway, &["ledger", "verify", "--proof", "proof.json", "--key", key]).status, 0);
    }
    // Whoever holds the new key takes no proof on the old one's word.
    assert_eq!(outsider(&gateway, &["ledger", "verify", "--proof", "by-old.json", "--key", &new_key]).status, 1);

    gateway.restart(&["--new-admin"]);
    assert_eq!(
        (key(&gateway), gateway.json(&["operator", "list"])["operators"].as_array().unwrap().len()),
        (new_key.clone(), 1)
    );
    gateway.stop("TERM");
    gateway.write("stale.key", old_file);
    assert!(gateway.run(&["serve", "--listen", "127.0.0.1:0", "--key-file", "stale.key"]).err.contains("rotated"));
    remove_ledger(&gateway);
    gateway.json(&["ledger", "restore", "before.db"]);
    gateway.restart(&[]);
    assert_eq!(gateway.events("KEY_ROTATED")[0]["detail"]["to"], new_key);
}

/// The gate itself on a stopped gateway's folder, with a clock that stands still, and its admin.
fn engine_at(gateway: &Gateway, time: Timestamp) -> (Engine, Arc<Caller>) {
    let options = Options { clock: Arc::new(move || time), ..Options::new(DataFolder::new(gateway.path("data"))) };
    let engine = Engine::open(options).unwrap();
    let admin = engine.authenticate(gateway.read("data/admin.key").trim()).unwrap();
    (engine, admin)
}

fn store(gateway: &Gateway) -> Store {
    Store::open(&Location::file(gateway.path("data/ledger.db"))).unwrap()
}

fn remove_ledger(gateway: &Gateway) {
    for ending in ["", "-wal", "-shm"] {
        let _ = std::fs::remove_file(gateway.path(&format!("data/ledger.db{ending}")));
    }
}

#[tokio::test]
async fn a_backup_restores_only_if_it_verifies_and_kept_checkpoints_show_the_rollback_and_the_fork() {
    let mut gateway =
        Gateway::start(&format!("{PAY}[ledger]\ncheckpoint_file = '../kept.txt'\ncheckpoint_every = '20ms'"));
    let agent = gateway.agent("a", json!({})).await;
    let waiting = agent.ask("pay", json!({ "password": "hunter2", "memo": "marker" })).await;
    let size = waiting["evidence"]["sequenceNumber"].as_u64().unwrap() + 1;
    eventually("a checkpoint is left", async || gateway.read("kept.txt").contains(&format!("\n{size}\n"))).await;
    assert_eq!(gateway.json(&["ledger", "backup", "backup.db"])["events"], size);
    assert!(gateway.run(&["ledger", "backup", "backup.db"]).err.contains("replaces nothing"));
    agent.ask("after", json!({})).await;
    gateway.stop("TERM");
    assert!(gateway.run(&["ledger", "restore", "backup.db"]).err.contains("already holds a ledger"));

    remove_ledger(&gateway);
    let mut edited = std::fs::read(gateway.path("backup.db")).unwrap();
    let place = edited.windows(6).position(|bytes| bytes == b"marker").unwrap();
    edited[place] = b'M';
    gateway.write("edited.db", edited);
    assert_eq!(gateway.run(&["ledger", "restore", "edited.db", "--json"]).json()["brokenAt"], size - 1);
    assert_eq!(
        gateway.run(&["ledger", "restore", "backup.db", "--checkpoint", "kept.txt", "--json"]).json()["brokenAt"],
        size
    );
    assert!(!gateway.path("data/ledger.db").exists());
    gateway.json(&["ledger", "restore", "backup.db"]);

    gateway.write("before.txt", gateway.read("kept.txt"));
    gateway.restart(&[]);
    let reveal = format!("/v1/approvals/{}/reveal", waiting["approvalId"].as_str().unwrap());
    assert_eq!(
        post(&gateway.admin(), &reveal, json!({})).await["request"]["requestedAction"]["parameters"]["password"],
        "hunter2"
    );
    let verify = ["ledger", "verify", "--checkpoint", "before.txt", "--json"];
    let remote = run(gateway.command(&verify).args(["--url", &gateway.url]), "");
    for found in [gateway.run(&verify), remote] {
        assert_eq!((found.status, &found.json()["brokenAt"]), (1, &json!(size)), "{found:?}");
    }
}

#[tokio::test]
async fn the_schedule_prunes_what_is_old_and_finds_a_break_by_itself() {
    let mut gateway = Gateway::start("");
    gateway.stop("TERM");
    std::fs::remove_dir_all(gateway.path("data")).unwrap();
    let (engine, admin) = engine_at(&gateway, Timestamp::from(SystemTime::now()) - Period::seconds(100 * 86_400));
    for name in ["held", "free"] {
        let spec =
            json::typed(json!({ "agentDID": format!("did:sint:agent:{name}"), "scope": { "allowedTools": ["*"] } }));
        let agent =
            engine.authenticate(&engine.issue(&admin, spec.unwrap()).await.unwrap().credential.unwrap()).unwrap();
        let request = SintRequest::new(format!("tool-of-{name}").parse().unwrap(), Default::default());
        engine.decide(&agent, vec![engine.prepare(&agent, request, None).unwrap()]).await.unwrap();
    }
    engine.close();
    drop(engine);

    gateway.write("short.toml", "[ledger]\nretention = ['30d', '89d', '180d', '365d']");
    assert!(gateway.run(&["policy", "check", "short.toml"]).err.contains("tier 1 must be kept for at least 90d"));
    gateway.write("long.toml", "[ledger]\nretention = ['30d', '101d', '180d', '365d']");
    gateway.restart(&["--config", "long.toml"]);
    assert_eq!(gateway.json(&["ledger", "prune"])["pruned"], 0);
    let hold = gateway.json(&["ledger", "hold", "add", "--agent", "held", "--reason", "case 7"]);
    gateway.write("data/countersign.toml", "[ledger]\nprune_every = '50ms'\nverify_every = '50ms'");
    gateway.restart(&[]);
    eventually("it prunes", async || !gateway.events("LEDGER_PRUNED").is_empty()).await;
    assert_eq!(gateway.json(&["ledger", "prune", "--dry-run"]), json!({ "pruned": 0, "held": 1, "dryRun": true }));
    let export = gateway.run(&["ledger", "export"]).out;
    assert!(export.contains("tool-of-held") && !export.contains("tool-of-free"));
    assert_eq!(run(&mut gateway.command(&["ledger", "verify", "--file", "-", "--json"]), &export).json()["pruned"], 1);
    assert!(gateway.run(&["ledger", "hold", "list"]).out.contains("case 7"));
    gateway.json(&["ledger", "hold", "release", &hold["holdId"].as_str().unwrap()[..8], "--reason", "closed"]);
    eventually("it prunes the rest", async || gateway.events("LEDGER_PRUNED").len() == 2).await;

    let lose_detail = async |seq: u64| {
        store(&gateway).commit(&Batch { pruned: vec![(seq, vec![0xf6])], ..Batch::default() }).unwrap();
        let found =
            async || gateway.events("AUDIT_CHAIN_VERIFIED").iter().any(|event| event["detail"]["brokenAt"] == seq);
        eventually("it finds the break", found).await;
    };
    let agent = gateway.agent("late", json!({})).await;
    lose_detail(2).await;
    assert_eq!(agent.ask("t", json!({})).await["rationale"]["matchedRule"], "ledger_broken");
    gateway.json(&["ledger", "acknowledge", "--reason", "known"]);
    lose_detail(seq(&agent.ask("t", json!({})).await).parse().unwrap()).await;
}

#[tokio::test]
async fn an_intent_is_pruned_once_it_has_long_been_over() {
    let mut gateway = Gateway::start("");
    let ask = json!({ "capability_id": "ask", "operation_class": "read", "endpoints": { "human": {} } });
    post(&gateway.admin(), "/sip/capabilities", ask).await;
    let agent = gateway.agent("a", json!({})).await;
    for summary in ["was answered", "still waits"] {
        let envelope = json!({
            "actor": { "actor_id": "a", "actor_type": "ai_agent", "name": "A" },
            "target": { "target_type": "capability" },
            "intent": { "intent_name": "ask", "intent_domain": "d", "operation_class": "read", "parameters": {} },
            "desired_outcome": { "summary": summary },
        });
        let asked = post(&agent.client, "/sip/intents", envelope).await;
        if summary == "was answered" {
            let path = format!("/sip/questions/{}/answer", asked["question_id"].as_str().unwrap());
            post(&gateway.admin(), &path, json!({ "content": "a private reply", "confidence": 0.9 })).await;
        }
    }
    gateway.stop("TERM");

    let later = Timestamp::from(SystemTime::now()) + Period::seconds(400 * 86_400);
    let mut states = Vec::new();
    for _ in 0..2 {
        let (engine, admin) = engine_at(&gateway, later);
        let timers = engine.write(&admin, |gate, _| {
            gate.tick();
            gate.tally();
            Ok(())
        });
        timers.await.unwrap();
        engine.prune(Some(&admin), false).await.unwrap();
        states.push(engine.read(&admin, |gate, _| Ok(gate.state().clone())).await.unwrap());
        engine.close();
        let cached = Some(Cached { write: Vec::new(), keep: Vec::new() });
        store(&gateway).commit(&Batch { cached, ..Batch::default() }).unwrap();
    }
    assert!(states[0] == states[1], "the pruned ledger folds to another state");
    let export = gateway.run(&["ledger", "export"]).out;
    assert!(export.contains("still waits") && !export.contains("was answered") && !export.contains("a private reply"));
    gateway.json(&["ledger", "verify"]);
}

#[tokio::test]
async fn a_report_names_who_approved_what_and_what_nobody_reported() {
    let gateway = Gateway::start(PAY);
    let agent = gateway.agent("a", json!({})).await;
    gateway.operator("gone", "auditor").await;
    gateway.json(&["operator", "remove", "gone"]);
    approved(&gateway, &agent, &["--lease", "600"]).await;
    let unreported = agent.ask("pay", json!({})).await;
    post(&gateway.admin(), "/v1/estop", json!({ "reason": "smoke" })).await;
    gateway.write("data/countersign.toml", PAY.replace('2', "3"));
    gateway.signal("HUP");
    eventually("the policy is loaded", async || gateway.events("POLICY_LOADED").len() == 2).await;

    let report = gateway.json(&["ledger", "report"]);
    assert_eq!((&report["roles"][1]["name"], report["roles"][1]["removed"].is_object()), (&json!("gone"), true));
    let change = ["- [[tool]] match = \"pay\", tier = 2", "+ [[tool]] match = \"pay\", tier = 3"];
    assert_eq!(report["policyChanges"][1]["details"], json!(change));
    let action = &report["actions"][0];
    assert_eq!([&action["result"], &action["effect"], &action["votes"][0]["name"]], ["allowed", "happened", "admin"]);
    assert_eq!((&report["grants"][0]["uses"], &report["stops"][0]["reason"]), (&json!(1), &json!("smoke")));
    assert_eq!(report["grants"][0]["until"], report["stops"][0]["made"]["at"]);
    let unknown = &report["unknownOutcomes"][0];
    assert_eq!((&unknown["allowed"], unknown["examples"].to_string()), (&json!(2), format!("[{}]", seq(&unreported))));

    // A period keeps what is still in force from before it, and nothing else. An export gives the same.
    gateway.write("export.jsonl", gateway.run(&["ledger", "export"]).out);
    let since = ["ledger", "report", "--since", unreported["timestamp"].as_str().unwrap(), "--json"];
    let later = gateway.run(&since).json();
    let count = |name: &str| later[name].as_array().unwrap().len();
    assert_eq!(["roles", "actions", "grants", "policyChanges"].map(count), [1, 0, 1, 1]);
    assert_eq!(outsider(&gateway, &[&since[..], &["--file", "export.jsonl"]].concat()).json(), later);
    assert_eq!(gateway.json(&["ledger", "report", "--until", "2001-01-01"])["roles"], json!([]));
    assert!(gateway.run(&["ledger", "report"]).out.contains("admin approved"));
}

#[tokio::test]
async fn csv_keeps_what_an_agent_wrote_as_text() {
    let gateway = Gateway::start("");
    gateway.agent("a", json!({})).await.ask("=SUM(A1,\"x\")", json!({ "text": "one\ntwo" })).await;
    let csv = gateway.run(&["ledger", "export", "--format", "csv", "--agent", "a", "--type", "POLICY_ALLOW"]).out;
    let rows: Vec<_> = csv.split_terminator("\r\n").collect();
    assert_eq!((rows.len(), csv.matches('\n').count()), (2, 2));
    assert!(rows[1].contains(",\"'=SUM(A1,\"\"x\"\")\",\"within_limits\","), "{csv}");
}

#[tokio::test]
async fn an_attestation_goes_into_tokens_and_without_its_file_none_is_signed() {
    let mut gateway = Gateway::start("");
    assert_eq!(gateway.agent("plain", json!({})).await.token["proofReceipt"]["teeAttestation"], Value::Null);
    gateway.write("data/countersign.toml", "[hardware]\nattestation_file = 'attestation.cbor'");
    gateway.write("data/attestation.cbor", b"\xd2\x81\x41\x01");
    gateway.restart(&[]);
    let token = gateway.agent("a", json!({})).await.token;
    assert_eq!(token["proofReceipt"]["teeAttestation"], "0oFBAQ==");
    gateway.write("token.json", token.to_string());
    gateway.json(&["validate", "token.json"]);
    gateway.write("data/attestation.cbor", "not CBOR");
    let refused = problem(gateway.admin().post("/v1/tokens", &json!({ "agentDID": "did:a:b", "scope": {} })).await);
    assert!(refused.status == 503 && refused.detail.contains("attestation_is_raw"), "{refused:?}");
}
