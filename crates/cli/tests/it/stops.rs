//! Making and clearing stops, also when the gateway is crowded, frozen or gone.

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::{Gateway, eventually, get, post, run};

async fn reasons(gateway: &Gateway) -> Vec<Value> {
    let status = get(&gateway.admin(), "/v1/estop").await;
    status["stops"].as_array().unwrap().iter().map(|stop| stop["reason"].clone()).collect()
}

#[tokio::test]
async fn a_clear_lifts_only_the_stops_that_it_names() {
    let gateway = Gateway::start("");
    let (admin, agent) = (gateway.admin(), gateway.agent("a", json!({})).await);
    let stop = async |reason| post(&admin, "/v1/estop", json!({ "reason": reason })).await["stopId"].clone();
    let (smoke, seen) = (stop("smoke").await, stop("a child").await);
    let shown = gateway.run(&["estop", "status"]).out;
    assert!(shown.contains("smoke") && shown.contains("a child") && shown.contains(seen.as_str().unwrap()), "{shown}");

    // The same words again are a stop that whoever clears the first has not seen.
    stop("a child").await;
    let cleared = post(&admin, "/v1/estop/clear", json!({ "stopIds": [smoke, seen] })).await;
    assert_eq!((&cleared["cleared"], reasons(&gateway).await), (&json!(1), vec![json!("a child")]));
    assert_eq!(agent.ask("work", json!({})).await["rationale"]["matchedRule"], "estop");

    let flood = stop("flood").await;
    assert_eq!(gateway.run(&["estop", "clear", "--stop", smoke.as_str().unwrap()]).status, 1);
    let ran = gateway.run(&["estop", "clear", "--stop", &flood.as_str().unwrap()[..8]]);
    assert!(ran.out.contains("These still hold"), "{ran:?}");
    assert_eq!(reasons(&gateway).await, ["a child"]);
    let report = gateway.json(&["ledger", "report"]);
    let is_cleared: Vec<_> =
        report["stops"].as_array().unwrap().iter().map(|stop| !stop["cleared"].is_null()).collect();
    assert_eq!(is_cleared, [true, false, false, true]);

    assert_eq!(gateway.json(&["estop", "clear"])["stopped"], false);
    assert_eq!(agent.ask("work", json!({})).await["decision"], "ALLOW");
}

#[tokio::test]
async fn the_command_stops_a_gateway_that_answers_nothing() {
    let gateway = Gateway::start("");
    let agent = gateway.agent("a", json!({})).await;
    gateway.signal("STOP");
    let ran = gateway.run(&["estop", "--reason", "it hangs"]);
    let status = gateway.run(&["estop", "status"]);
    gateway.signal("CONT");
    assert!(status.status == 2 && status.err.contains("does not answer"), "{status:?}");
    assert_eq!(ran.status, 0, "{ran:?}");
    assert!(ran.err.contains("does not answer") && ran.out.contains("Not confirmed"), "{ran:?}");
    assert_eq!(agent.ask("work", json!({})).await["rationale"]["matchedRule"], "estop");
    assert!(reasons(&gateway).await.contains(&json!("it hangs")));
}

#[tokio::test]
async fn a_stop_with_no_gateway_running_holds_from_its_next_start_until_it_is_cleared() {
    let mut gateway = Gateway::start("");
    let credential = gateway.agent("a", json!({})).await.credential;
    gateway.stop("KILL");
    let stopped = gateway.json(&["estop", "--agent", "a"]);
    assert_eq!((&stopped["recorded"], &stopped["durable"]), (&json!(false), &json!(true)));
    for verdict in ["BLOCK", "ALLOW"] {
        gateway.restart(&[]);
        let agent = gateway.holder(json!({ "credential": credential }));
        assert_eq!(agent.ask("work", json!({})).await["decision"], verdict);
        gateway.json(&["estop", "clear", "--agent", "a"]);
    }
}

#[tokio::test]
async fn a_stop_that_reaches_no_gateway_says_so() {
    let mut gateway = Gateway::start("");
    let (url, key) = (gateway.url.clone(), gateway.read("data/admin.key"));
    gateway.stop("KILL");
    for options in [["--url", &url], ["--data-dir", "elsewhere"]] {
        let ran = run(gateway.command(&["estop"]).args(options).env("COUNTERSIGN_CREDENTIAL", &key), "");
        assert_eq!((ran.status, &*ran.out), (2, ""), "{ran:?}");
        assert!(ran.err.contains("NOT STOPPED"), "{ran:?}");
    }
}

#[tokio::test]
async fn at_the_connection_limit_the_greediest_tree_gives_way() {
    let gateway = Gateway::start("[limits]\nconnections = 40");
    let (greedy, modest) = (gateway.agent("greedy", json!({})).await, gateway.agent("modest", json!({})).await);
    let mut halts = modest.client.events("/v1/halts", None).await.unwrap();
    let address = gateway.url.strip_prefix("http://").unwrap();
    let poll = format!(
        "GET /v1/estop?wait=300 HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {}\r\n\r\n",
        greedy.credential
    );
    let mut held = Vec::new();
    for bytes in [&*poll, ""].into_iter().cycle().take(400) {
        let mut connection = TcpStream::connect(address).await.unwrap();
        connection.write_all(bytes.as_bytes()).await.unwrap();
        held.push(connection);
    }
    assert_eq!(modest.ask("work", json!({})).await["decision"], "ALLOW");
    assert_eq!(post(&gateway.admin(), "/v1/estop", json!({ "reason": "crowded" })).await["recorded"], true);
    eventually("the stream tells of the stop", async || halts.next().await.unwrap().data.contains("crowded")).await;
}

#[tokio::test]
async fn a_bridge_s_report_is_shown_until_it_is_confirmed() {
    let gateway = Gateway::start("");
    let agent = gateway.agent("a", json!({})).await;
    for confirmed in [false, true] {
        post(&agent.client, "/v1/halts", json!({ "what": "the \u{1b}[2J arm", "confirmed": confirmed })).await;
        let shown = gateway.run(&["estop"]).out;
        assert_eq!(shown.contains("Not confirmed") && shown.contains("arm"), !confirmed, "{shown}");
        assert!(!shown.contains('\u{1b}'));
    }
}
