//! The engine checks running motion itself, and shows a halt until it is confirmed.

use std::sync::Arc;
use std::time::Duration;

use countersign_gate::Caller;
use countersign_protocol::{State, Verdict};
use serde_json::{Value, json};

use crate::permits::permit;
use crate::world::{World, request, typed};

async fn rover(world: &World) -> Arc<Caller> {
    world.agent("rover", json!({ "physicalConstraints": { "proximityGuard_m": 1, "eStopBinding": "service" } })).await
}

async fn sense(world: &World, sensor: &Arc<Caller>, context: Value) {
    let context = crate::world::merged(json!({ "environmentClass": "outdoor" }), context);
    let report = json!({ "agentDID": "did:sint:agent:rover", "contextSnapshot": context, "validFor_ms": 1000 });
    world.engine.report(sensor, typed(report)).await.unwrap();
}

async fn unconfirmed(world: &World) -> Vec<String> {
    let status = world.engine.stops(&world.admin(), Duration::ZERO).await.unwrap();
    status.unconfirmed.into_iter().map(|halt| halt.what).collect()
}

#[tokio::test]
async fn motion_that_nobody_watches_is_rolled_back_and_unconfirmed_until_its_outcome() {
    for falls_silent in [false, true] {
        let world = World::new("");
        let (agent, sensor) = (rover(&world).await, world.operator("lidar", "sensor").await);
        sense(&world, &sensor, json!({ "nearestHuman_m": 5 })).await;
        let id = world.ask(&agent, "drive", json!({ "speed": 1 })).await.request_id;
        assert!(unconfirmed(&world).await.is_empty());
        if falls_silent {
            world.advance(1001).await;
        } else {
            sense(&world, &sensor, json!({ "nearestHuman_m": 0.1 })).await;
        }
        assert_eq!(unconfirmed(&world).await, [format!("drive (request {id})")]);
        let state = world.engine.finish(&agent, id, typed(json!({ "status": "failed" }))).await.unwrap();
        assert_eq!((state, unconfirmed(&world).await), (State::Rolledback, vec![]));
        assert!(world.rebuilds().await);
    }
}

#[tokio::test]
async fn a_stop_s_halts_are_unconfirmed_through_a_restart_and_until_the_clear() {
    let mut world = World::new("");
    let (agent, sensor) = (rover(&world).await, world.operator("lidar", "sensor").await);
    sense(&world, &sensor, json!({ "nearestHuman_m": 5 })).await;
    assert_eq!(world.ask(&agent, "drive", json!({ "speed": 1 })).await.decision, Verdict::Allow);
    assert_eq!(world.ask(&agent, "note", json!({})).await.decision, Verdict::Allow);
    world.engine.stop(&world.admin(), Default::default()).await.unwrap();
    world.restart("");
    world.advance(3_000_000).await;
    assert_eq!(unconfirmed(&world).await.len(), 1);
    let cleared = world.engine.clear_stops(&world.admin(), Default::default()).await.unwrap();
    assert!(cleared.remaining.unconfirmed.is_empty());
}

#[tokio::test]
async fn motion_past_the_number_that_can_be_supervised_ends_the_oldest() {
    let world = World::new("");
    let (agent, sensor) = (rover(&world).await, world.operator("lidar", "sensor").await);
    sense(&world, &sensor, json!({ "nearestHuman_m": 5 })).await;
    let mut ids = Vec::new();
    for _ in 0..257 {
        ids.push(world.ask(&agent, "drive", json!({ "speed": 1 })).await.request_id);
    }
    let objection =
        async |place: usize| world.engine.recheck(&agent, ids[place].clone(), None).await.unwrap().objection;
    assert!(objection(0).await.is_some());
    assert_eq!(objection(1).await, None);
    assert!(world.rebuilds().await);
}

#[tokio::test]
async fn a_gateway_that_is_shutting_down_halts_motion() {
    let world = World::new("");
    let (agent, sensor) = (rover(&world).await, world.operator("lidar", "sensor").await);
    sense(&world, &sensor, json!({ "nearestHuman_m": 5 })).await;
    let gated = world.engine.request(&agent, request("drive", json!({ "speed": 1 }))).await.unwrap();
    let mut running = permit(gated).begin().await.unwrap();
    world.engine.drain();
    assert!(running.halted().await.contains("cannot check motion"));
}

#[tokio::test]
async fn motion_that_was_cancelled_or_is_too_much_to_list_is_unconfirmed_too() {
    let world = World::new("[[tool]]\nmatch = 'drive'\nphysical = true\n[gate]\nunsafe_environment_tier = 0");
    let agent = world.agent("rover", json!({ "physicalConstraints": { "eStopBinding": "service" } })).await;
    let finish = async |id| world.engine.finish(&agent, id, typed(json!({ "status": "failed" }))).await.unwrap();
    let id = world.ask(&agent, "drive", json!({})).await.request_id;
    world.engine.cancel(&agent, id.clone()).await.unwrap();
    assert_eq!(unconfirmed(&world).await.len(), 1);
    finish(id).await;

    let mut ids = Vec::new();
    for _ in 0..300 {
        ids.push(world.ask(&agent, "drive", json!({})).await.request_id);
    }
    world.engine.stop(&world.admin(), Default::default()).await.unwrap();
    for id in ids.split_off(44) {
        finish(id).await;
    }
    assert!(matches!(&unconfirmed(&world).await[..], [only] if only.contains("more physical actions")));
    assert!(world.rebuilds().await);
}

#[tokio::test]
async fn an_agent_s_later_stop_outlasts_a_clear_of_its_earlier_ones() {
    let world = World::new("");
    let (agent, admin) = (world.agent("a", json!({})).await, world.admin());
    let stop = async |reason: usize| {
        world.engine.stop(&agent, typed(json!({ "reason": reason.to_string() }))).await.unwrap().stop_id
    };
    // A repeat, and one more reason than an agent may have at once.
    for (earlier, later) in [(1, 0), (8, 8)] {
        let mut seen = Vec::new();
        for reason in 0..earlier {
            seen.extend(stop(reason).await);
        }
        assert_eq!(stop(later).await, None);
        world.advance(1000).await;
        let unseen = stop(later).await.unwrap();
        let cleared = world.engine.clear_stops(&admin, typed(json!({ "stopIds": seen }))).await.unwrap();
        assert!(matches!(&cleared.remaining.stops[..], [only] if only.stop_id == unseen));
        world.engine.clear_stops(&admin, typed(json!({ "stopIds": [unseen] }))).await.unwrap();
    }
    assert!(world.rebuilds().await);
}

#[tokio::test]
async fn one_tree_s_stops_bury_nobody_else_s() {
    let world = World::new("");
    let (root, admin) = (world.agent("root", json!({})).await, world.admin());
    let parent = root.authority().unwrap().token().token_id;
    for number in 0..110 {
        let child = json!({ "parentTokenId": parent, "agentDID": format!("did:sint:agent:child{number}") });
        let did = world.engine.delegate(&root, typed(child)).await.unwrap().token.agent_did.clone();
        world.engine.stop(&root, typed(json!({ "agentDID": did }))).await.unwrap();
        assert_eq!(world.engine.stops_of(&admin, did).await.unwrap().stops.len(), 1);
    }
    world.engine.stop(&world.agent("other", json!({})).await, Default::default()).await.unwrap();
    let status = world.engine.stops(&admin, Duration::ZERO).await.unwrap();
    assert_eq!((status.stops.len(), status.unlisted), (101, 10));
    assert!(status.stops.iter().any(|stop| stop.by.ends_with("other")));
}
