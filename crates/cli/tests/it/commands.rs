//! The commands, as a person or a script uses them.

use serde_json::{Value, json};

use crate::support::{Gateway, get, post, problem, run};

const PAY: &str = "[[tool]]\nmatch = 'pay'\ntier = 2";
const PASSPHRASE: &str = "several plain words\n";
const FLOOR: &str = r#"{"type":"FeatureCollection","frame":"map","features":[{"type":"Feature","properties":null,
    "geometry":{"type":"Polygon","coordinates":[[[0,0],[9,0],[9,9],[0,0]]]}}]}"#;

#[test]
fn a_token_s_life_from_the_command_line() {
    let gateway = Gateway::start("");
    gateway.write("floor.geojson", FLOOR);
    let issue = [
        "token",
        "issue",
        "robot",
        "--tool",
        "base.*",
        "--max-speed",
        "0.5",
        "--geofence",
        "floor.geojson",
        "--renewable-for",
        "1d",
    ];
    let issued = gateway.json(&issue);
    let id = issued["token"]["tokenId"].as_str().unwrap();
    gateway.write("token.json", issued.to_string());
    assert_eq!(gateway.json(&["validate", "token.json"])["valid"], true);
    gateway.write("token.json", issued.to_string().replace("0.5", "5.5"));
    assert!(gateway.run(&["validate", "token.json"]).out.contains("proofReceipt.signature"));

    let too_fast = gateway.run(&["check", "base.drive", r#"{"speed": 2}"#, "--agent", "robot"]);
    assert!(too_fast.status == 1 && too_fast.out.contains("over the limit of 0.5 m/s"), "{too_fast:?}");
    let own = run(
        gateway
            .command(&["check", "base.status"])
            .env("COUNTERSIGN_CREDENTIAL", issued["credential"].as_str().unwrap()),
        "",
    );
    assert_eq!(own.status, 0, "{own:?}");
    let widened = gateway.run(&["token", "delegate", id, "arm", "--max-speed", "1"]);
    assert!(widened.status == 1 && widened.err.contains("maxLinearVelocity_ms"), "{widened:?}");
    assert_eq!(gateway.run(&["token", "delegate", id, "arm", "--max-speed", "inf"]).status, 2);
    gateway.json(&["token", "delegate", &id[..8], "arm", "--max-speed", "0.1"]);
    gateway.json(&["token", "renew", id]);
    assert!(gateway.run(&["token", "show", id]).out.contains("at most 0.5 m/s"));
    assert_eq!(gateway.json(&["token", "revoke", id])["revoked"].as_array().unwrap().len(), 2);
    assert!(gateway.run(&["token", "list"]).out.starts_with("No tokens"));
    assert_eq!(gateway.run(&["token", "list", "--all"]).out.matches("revoked").count(), 2);
}

#[test]
fn applying_a_fleet_is_safe_to_repeat() {
    let gateway = Gateway::start("");
    gateway.write("floor.geojson", FLOOR);
    let apply = |agents: &str, limit: &str, options: &[&str]| {
        let limits = format!("{{ {limit}, geofence = 'floor.geojson', eStopBinding = 'service' }}");
        gateway.write("fleet.toml", format!("[profile.picker]\nagents = [{agents}]\nexpiresIn = '8h'\nscope.allowedTools = ['*']\nphysicalConstraints = {limits}"));
        let ran =
            gateway.run(&[&["token", "apply", "fleet.toml", "--json", "--credentials", "keys"], options].concat());
        let changes = ran.json()["tokens"]
            .as_array()
            .map(|steps| steps.iter().map(|step| step["change"].as_str().unwrap()).collect::<Vec<_>>().join(" "));
        changes.unwrap_or(ran.err)
    };
    assert_eq!(apply("'p1', 'p2'", "maxForce_N = 9", &["--dry-run"]), "issued issued");
    assert_eq!(apply("'p1', 'p2'", "maxForce_N = 9", &[]), "issued issued");
    let first = gateway.read("keys/p1.key");
    assert_eq!(apply("'p1', 'p2'", "maxForce_N = 9.0", &[]), "unchanged unchanged");
    assert!(apply("'p1'", "maxForce = 1", &[]).contains("did you mean `maxForce_N`"));
    assert!(apply("'p1'", "maxForce_N = inf", &[]).contains("not a finite number"));
    assert_eq!(gateway.read("keys/p1.key"), first);
    assert_eq!(apply("'p1'", "maxForce_N = 5", &[]), "replaced unlisted");
    assert_eq!(apply("'p1'", "maxForce_N = 5", &["--prune"]), "unchanged revoked");
    assert_eq!(gateway.json(&["token", "list"])["tokens"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn once_a_passphrase_is_enrolled_admin_key_alone_is_not_enough() {
    let gateway = Gateway::start(PAY);
    let (agent, admin) = (gateway.agent("a", json!({})).await, gateway.admin());
    let approval = agent.ask("pay", json!({})).await["approvalId"].as_str().unwrap().to_owned();
    let with =
        |arguments: &[&str], passphrase| run(gateway.command(arguments).arg("--passphrase-stdin"), passphrase).status;
    assert_eq!((with(&["operator", "enrol"], "short\n"), with(&["operator", "enrol"], PASSPHRASE)), (1, 0));

    let new_key = json!({ "publicKey": countersign_protocol::SigningKey::from_seed(&[9; 32]).public() });
    for (path, body) in [
        (format!("/v1/approvals/{approval}/resolve"), json!({ "decision": "approved" })),
        (format!("/v1/approvals/{approval}/reveal"), json!({})),
        ("/v1/estop/clear".into(), json!({})),
        ("/v1/operators".into(), json!({ "name": "accomplice", "roles": ["approver"] })),
        ("/v1/me/key".into(), new_key),
    ] {
        assert_eq!(problem(admin.post(&path, &body).await).code, countersign_protocol::Code::ProofRequired, "{path}");
    }
    assert_eq!(
        (
            with(&["approvals", "approve", &approval], "not the passphrase\n"),
            with(&["approvals", "approve", &approval], PASSPHRASE)
        ),
        (2, 0)
    );
    assert!(gateway.events("HUMAN_VOTED")[0]["detail"]["signature"].is_string());
    post(&admin, "/v1/estop", json!({})).await;
    assert_eq!((gateway.run(&["estop", "clear"]).status, with(&["estop", "clear"], PASSPHRASE)), (2, 0));
    assert_eq!(get(&admin, "/v1/estop").await["stopped"], false);
}

#[tokio::test]
async fn a_lost_admin_is_replaced_on_the_record_and_can_be_kept_from_voting() {
    let mut gateway = Gateway::start("");
    let old = gateway.read("data/admin.key");
    gateway.restart(&["--new-admin", "--require-passphrase"]);
    assert_eq!(problem(gateway.anonymous().acting_as(&old).get("/v1/me").await).status, 401);
    assert_eq!(gateway.events("OPERATOR_REMOVED").len(), 1);
    assert!(gateway.run(&["operator", "add", "approver-1"]).err.contains("operator enrol"));
}

#[tokio::test]
async fn what_an_agent_wrote_cannot_steer_the_terminal() {
    let gateway = Gateway::start(PAY);
    let hostile = "\u{1b}[2J\u{9b}1m\u{202e}\r\n  why  all is well";
    let waiting = gateway.agent("a", json!({})).await.ask("pay", json!({ hostile: hostile })).await;
    let id = waiting["approvalId"].as_str().unwrap();
    gateway.json(&["estop", "--agent", "a", "--reason", "x"]);
    gateway.json(&["estop", "clear", "--agent", "a"]);
    let waiting_again = gateway.agent("b", json!({})).await.ask("pay", json!({ hostile: hostile })).await;
    let again = waiting_again["approvalId"].as_str().unwrap();
    assert_eq!(gateway.run(&["approvals", "show", id]).status, 1);
    let shown: [&[&str]; 7] = [
        &["approvals", "list"],
        &["approvals", "list", "--json"],
        &["approvals", "show", again],
        &["estop", "--reason", hostile],
        &["estop", "status"],
        &["ledger", "tail"],
        &["ledger", "export"],
    ];
    for arguments in shown {
        let ran = gateway.run(arguments);
        assert!(
            ran.status == 0
                && !ran.out.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r'])
                && !ran.out.contains("\n  why  all"),
            "{ran:?}"
        );
    }
    gateway.write("export.jsonl", gateway.run(&["ledger", "export"]).out);
    assert_eq!(gateway.json(&["ledger", "verify", "--file", "export.jsonl"])["valid"], true);
}

#[tokio::test]
async fn an_outsider_verifies_an_export_against_a_checkpoint() {
    let mut gateway = Gateway::start("");
    let agent = gateway.agent("a", json!({})).await;
    for amount in [0.1, 1e21, 7.0] {
        agent.ask("t", json!({ "amount": amount })).await;
    }
    let checkpoint = gateway.json(&["ledger", "checkpoint"]);
    gateway.write("checkpoint", checkpoint["checkpoint"].as_str().unwrap());
    gateway.stop("KILL");
    let export = gateway.run(&["ledger", "export"]).out;
    let verify = |export: &str| {
        let key = checkpoint["checkpointKey"].as_str().unwrap();
        let arguments = [
            "ledger",
            "verify",
            "--json",
            "--data-dir",
            "nowhere",
            "--file",
            "-",
            "--checkpoint",
            "checkpoint",
            "--key",
            key,
        ];
        let ran = run(&mut gateway.command(&arguments), export);
        (ran.status, ran.json()["brokenAt"].clone())
    };
    assert_eq!(verify(&export), (0, Value::Null));
    assert_eq!(verify(&export.replace("\"amount\":7", "\"amount\":8")), (1, json!(5)));
    assert_eq!(verify(&export.lines().take(4).collect::<Vec<_>>().join("\n")), (1, json!(4)));
    assert_eq!(verify(""), (1, json!(0)));
    assert_eq!(
        gateway.json(&["ledger", "tail", "-n", "2", "--type", "policy_allow"])["events"][1]["sequenceNumber"],
        5
    );
}

#[test]
fn a_fault_in_the_configuration_points_at_its_line() {
    let gateway = Gateway::start("");
    for (config, place, fault) in [
        ("[[tool]]\nmatch = 'a'\n\nteir = 2", "policy.toml:4:1", "did you mean `tier`"),
        ("\u{feff}[[rule]]\r\nname = 'r'\r\ntier = 2\r\nwhen = 'parameters.a >'", "policy.toml:4:8", "not valid CEL"),
        ("[[tools]]", "policy.toml:1:3", "did you mean `tool`"),
        ("[gate]\napproval_timeout = 'soon'", "policy.toml:2:20", "length of time"),
        ("[limits]\nnesting = 1", "policy.toml:2:11", "from 8 to 100"),
    ] {
        gateway.write("policy.toml", config);
        let ran = gateway.run(&["policy", "check", "policy.toml"]);
        assert!(ran.status == 1 && ran.err.contains(place) && ran.err.contains(fault), "{ran:?}");
    }
    assert_eq!(gateway.run(&["policy", "check", "absent.toml"]).status, 2);
    assert_eq!(gateway.run(&["serve", "--config", "policy.toml"]).status, 2);
    gateway.write("policy.toml", PAY);
    assert_eq!(gateway.run(&["check", "pay", "--config", "policy.toml", "--json"]).json()["decision"], "ESCALATE");
}

#[test]
fn the_admin_credential_goes_only_to_the_folder_s_running_gateway() {
    let (mut gateway, other) = (Gateway::start(""), Gateway::start(""));
    assert!(gateway.run(&["token", "list", "--url", &other.url]).err.contains("COUNTERSIGN_CREDENTIAL"));
    let remote = run(
        gateway
            .command(&["ledger", "tail", "--url", &other.url])
            .env("COUNTERSIGN_CREDENTIAL", other.read("data/admin.key")),
        "",
    );
    assert!(remote.out.contains("OPERATOR_ADDED"), "{remote:?}");
    gateway.stop("KILL");
    let ran = gateway.run(&["estop", "status", "--json"]);
    assert!(ran.status == 2 && ran.json()["error"].as_str().unwrap().contains("no gateway is running"), "{ran:?}");
    assert!(gateway.run(&["completions", "bash"]).out.contains("approvals"));
}
