//! A permit is the only way to act, and looks again when it is used.

use std::time::Duration;

use countersign_engine::{Gated, Permit};
use countersign_protocol::{State, Verdict};
use serde_json::json;

use crate::world::{World, request, typed};

pub(crate) fn permit(gated: Gated) -> Permit {
    match gated {
        Gated::Allowed(permit) => permit,
        other => panic!("no permit: {:?}", other.decision()),
    }
}

#[tokio::test]
async fn a_permit_holds_the_exact_action_and_a_repeat_gets_none() {
    let world = World::new("");
    let agent = world.agent("a", json!({})).await;
    let mut asked = request("login", json!({ "password": "hunter2" }));
    asked.request_id = "r1".parse().ok();
    let first = permit(world.engine.request(&agent, asked.clone()).await.unwrap());
    let again = world.engine.request(&agent, asked.clone()).await.unwrap();
    assert!(matches!(&again, Gated::Refused(decision) if decision.repeat && decision.decision == Verdict::Allow));
    let running = first.begin().await.unwrap();
    assert_eq!(*running.action(), asked.requested_action);
    assert_eq!(running.finish(typed(json!({ "status": "completed" }))).await.unwrap(), State::Completed);
}

#[tokio::test]
async fn a_permit_is_void_after_a_stop_a_revocation_or_its_budget() {
    let world = World::new("");
    let mut permits = Vec::new();
    for name in ["stopped", "revoked", "untouched", "slow"] {
        let agent = world.agent(name, json!({})).await;
        permits.push((permit(world.engine.request(&agent, request("work", json!({}))).await.unwrap()), agent));
    }
    let stopped = json!({ "agentDID": "did:sint:agent:stopped" });
    world.engine.stop(&world.admin(), typed(stopped.clone())).await.unwrap();
    world.engine.clear_stops(&world.admin(), typed(stopped)).await.unwrap();
    let revocation = typed(json!({ "tokenId": permits[1].1.authority().unwrap().token().token_id }));
    world.engine.write(&world.admin(), |gate, caller| gate.revoke(caller, revocation)).await.unwrap();

    assert!(permits.remove(0).0.begin().await.err().unwrap().contains("e-stop"));
    assert!(permits.remove(0).0.begin().await.err().unwrap().contains("revoked"));
    assert!(permits.remove(0).0.begin().await.is_ok());
    world.advance(600_001).await;
    assert!(permits.remove(0).0.begin().await.err().unwrap().contains("budget"));
}

#[tokio::test]
async fn a_ticket_becomes_a_permit_and_a_stop_halts_it() {
    let world = World::new("[[tool]]\nmatch = 'pay'\ntier = 2");
    let (agent, admin) = (world.agent("a", json!({})).await, world.admin());
    let Gated::Waiting(ticket) = world.engine.request(&agent, request("pay", json!({}))).await.unwrap() else {
        panic!()
    };
    let vote =
        world.engine.vote(&admin, ticket.decision().approval_id.unwrap(), typed(json!({ "decision": "approved" })));
    let (gated, _) = tokio::join!(ticket.wait(Duration::from_secs(300)), vote);
    let mut running = permit(gated.unwrap()).begin().await.unwrap();
    let (why, _) = tokio::join!(running.halted(), world.engine.stop(&admin, Default::default()));
    assert!(why.contains("e-stop"), "{why}");
    assert_eq!(running.finish(typed(json!({ "status": "failed" }))).await.unwrap(), State::Rolledback);
}

#[tokio::test]
async fn running_motion_is_checked_at_every_sensor_report() {
    let world = World::new("");
    let limits = json!({ "physicalConstraints": { "proximityGuard_m": 1, "eStopBinding": "service" } });
    let (agent, sensor) = (world.agent("a", limits).await, world.operator("lidar", "sensor").await);
    let report = async |distance: f64| {
        let context = json!({ "environmentClass": "outdoor", "nearestHuman_m": distance });
        let report = typed(json!({ "agentDID": agent.did(), "contextSnapshot": context, "validFor_ms": 1000 }));
        world.engine.report(&sensor, report).await.unwrap();
    };
    report(5.0).await;
    let mut running = permit(world.engine.request(&agent, request("drive", json!({ "speed": 1 }))).await.unwrap())
        .begin()
        .await
        .unwrap();
    tokio::join!(running.halted(), async {
        report(2.0).await;
        report(0.5).await;
    });
    let last = world.events().pop().unwrap();
    assert_eq!(last["eventType"], "ACTION_ROLLEDBACK");
    assert!(last["detail"]["message"].as_str().unwrap().contains("0.5 m away"), "{last}");
}
