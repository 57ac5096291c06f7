//! Each cause of a halt.

use futures_util::SinkExt;
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use super::rig::{HOLD, Rig, SENSES, fenced, goal, limited, odometry};
use crate::support::{eventually, get, post};

#[tokio::test]
async fn a_blocked_command_halts_the_stream_and_cancels_goals() {
    let rig = Rig::new(limited(json!({})), HOLD).await;
    let mut client = rig.driving().await;
    client.send(goal("far", 2.0)).await;
    rig.robot.gets("send_action_goal", "/navigate_to_pose").await;
    client.drive(99.0).await;
    client.was_told("over the limit of 0.5 m/s").await;
    rig.halts_because("over the limit").await;
    assert_eq!(rig.robot.gets("cancel_action_goal", "/navigate_to_pose").await["id"], "far");
    rig.records("ACTION_FAILED", "halted").await;
    assert!(!rig.robot.speeds().contains(&99.0));
}

#[tokio::test]
async fn an_unreadable_command_halts_the_stream() {
    let rig = Rig::new(limited(json!({})), HOLD).await;
    let mut client = rig.driving().await;
    client
        .0
        .send(Message::text(r#"{"op": "publish", "topic": "/cmd_vel", "msg": {"linear": {"x": NaN}}}"#))
        .await
        .unwrap();
    rig.halts_because("a command was refused").await;
}

#[tokio::test]
async fn an_escalated_stream_halts_and_makes_one_approval_and_a_lease_lets_it_run() {
    let rig = Rig::new(fenced(), SENSES).await;
    let mut client = rig.driving().await;
    rig.robot.publish("/person", json!({ "data": 2 }));
    rig.halts_because("people are nearby").await;
    for step in 0..50 {
        client.drive(0.3 + f64::from(step) / 1000.0).await;
        client.was_told("countersign approvals approve").await;
    }
    assert_eq!(rig.events("POLICY_ESCALATE").await.len(), 1);

    let lease = rig.resolve(json!({ "decision": "approved", "lease_s": 600 })).await;
    rig.drive_until_it_passes(&mut client, 0.1).await;
    assert!(rig.robot.speeds().iter().all(|speed| *speed < 0.3), "a command that waited was sent");

    rig.gateway.admin().delete::<serde_json::Value>(&format!("/v1/grants/{lease}")).await.unwrap();
    rig.halts_because("its lease has ended").await;
}

#[tokio::test]
async fn silence_halts_a_stream() {
    let rig = Rig::new(limited(json!({})), &[]).await;
    let mut client = rig.client().await;
    client.drive(0.2).await;
    eventually("a command reaches the robot", async || {
        client.drive(0.2).await;
        rig.robot.speeds().contains(&0.2)
    })
    .await;
    rig.halts_because("no new command came in time").await;
}

#[tokio::test]
async fn a_client_that_leaves_has_its_goal_cancelled_and_the_robot_stopped() {
    let rig = Rig::new(limited(json!({})), &[]).await;
    let mut client = rig.client().await;
    client.send(goal("far", 2.0)).await;
    rig.robot.gets("send_action_goal", "/navigate_to_pose").await;
    drop(client);
    rig.robot.gets("cancel_action_goal", "/navigate_to_pose").await;
    rig.robot.stands().await;
    rig.records("ACTION_FAILED", "its client left").await;
}

#[tokio::test]
async fn a_held_command_outlasts_its_client_and_then_ends() {
    let rig = Rig::new(limited(json!({})), &["--hold", "/cmd_vel=2s"]).await;
    drop(rig.driving().await);
    rig.halts_because("no new command came in time").await;
}

#[tokio::test]
async fn a_person_inside_the_guard_halts_a_held_command() {
    let rig = Rig::new(fenced(), SENSES).await;
    let mut client = rig.driving().await;
    rig.robot.publish("/person", json!({ "data": 0.5 }));
    rig.halts_because("inside the guard").await;
    rig.records("ACTION_ROLLEDBACK", "inside the guard").await;
    while !client.next("status").await["msg"].as_str().unwrap().contains("the robot was halted") {}
}

#[tokio::test]
async fn a_revoked_token_halts_the_robot_and_ends_its_subscriptions() {
    let rig = Rig::new(limited(json!({})), HOLD).await;
    let mut client = rig.driving().await;
    client.send(json!({ "op": "subscribe", "topic": "/odom" })).await;
    client.next("publish").await;
    post(&rig.gateway.admin(), "/v1/tokens/revoke", json!({ "tokenId": rig.agent.id(), "reason": "test" })).await;
    rig.halts_because("revoked").await;
    rig.robot.gets("unsubscribe", "/odom").await;
}

#[tokio::test]
async fn an_expired_token_ends_subscriptions_and_a_renewable_one_is_renewed() {
    let mut token = limited(json!({}));
    token["expiresIn"] = json!(6);
    let expiring = Rig::new(token.clone(), &[]).await;
    let mut client = expiring.client().await;
    client.send(json!({ "op": "subscribe", "topic": "/odom" })).await;
    token["extensions"] = json!({ "renewUntil": "2999-01-01T00:00:00Z" });
    let renewable = Rig::new(token, &[]).await;
    assert!(client.next("status").await["msg"].as_str().unwrap().contains("expired"));
    eventually("two renewals", async || renewable.events("TOKEN_RENEWED").await.len() >= 2).await;
}

#[tokio::test]
async fn an_estop_halts_the_robot_and_fires_each_kind_of_binding() {
    for (binding, op) in
        [("topic", "publish"), ("service:/estop", "call_service"), ("action:/estop", "send_action_goal")]
    {
        let options = [HOLD, &["--estop-action-type", "rover/Stop"]].concat();
        let rig = Rig::new(limited(json!({ "eStopBinding": binding })), &options).await;
        let mut client = rig.driving().await;
        post(&rig.gateway.admin(), "/v1/estop", json!({ "reason": "smoke" })).await;
        rig.halts_because("smoke").await;
        let fired = rig.robot.gets(op, "/estop").await;
        assert!(fired["msg"] == json!({ "data": true }) || fired["args"] == json!({}), "{fired}");
        client.drive(0.3).await;
        client.was_told("blocked").await;
        post(&rig.gateway.admin(), "/v1/estop/clear", json!({ "reason": "aired" })).await;
        rig.drive_until_it_passes(&mut client, 0.1).await;
        assert!(!rig.robot.speeds().contains(&0.3));
    }
}

#[tokio::test]
async fn a_hardware_estop_latches_the_gateway_s() {
    let rig = Rig::new(limited(json!({})), &[HOLD, &["--hardware-estop", "/button"]].concat()).await;
    let _client = rig.driving().await;
    rig.robot.publish("/button", json!({ "data": true }));
    rig.halts_because("the hardware e-stop is pressed").await;
    rig.records("ESTOP_TRIGGERED", "hardware").await;
    post(&rig.gateway.admin(), "/v1/estop/clear", json!({ "agentDID": "did:sint:agent:rover" })).await;
    eventually("it latches again", async || rig.events("ESTOP_TRIGGERED").await.len() == 2).await;
    rig.robot.publish("/button", json!({ "data": false }));
    assert_eq!(get(&rig.gateway.admin(), "/v1/estop").await["stopped"], true);
}

#[tokio::test]
async fn a_gateway_that_freezes_or_dies_halts_the_robot_and_is_found_again() {
    let mut rig = Rig::new(limited(json!({})), HOLD).await;
    let mut client = rig.driving().await;
    rig.gateway.signal("STOP");
    assert!(client.next("status").await["msg"].as_str().unwrap().contains("the gateway is lost"));
    rig.robot.stands().await;
    rig.gateway.signal("CONT");
    rig.drive_until_it_passes(&mut client, 0.1).await;

    rig.gateway.stop("KILL");
    rig.robot.stands().await;
    client.drive(0.3).await;
    client.was_told("gateway").await;
    rig.gateway.restart(&[]);
    rig.drive_until_it_passes(&mut client, 0.1).await;
    assert!(!rig.robot.speeds().contains(&0.3));
}

#[tokio::test]
async fn the_bridge_s_shutdown_halts_the_robot() {
    let mut rig = Rig::new(limited(json!({})), HOLD).await;
    let _client = rig.driving().await;
    std::process::Command::new("sh").args(["-c", &format!("kill {}", rig.bridge.id())]).status().unwrap();
    assert!(rig.bridge.wait().unwrap().success());
    rig.robot.stands().await;
}

#[tokio::test]
async fn a_robot_that_was_lost_gets_a_zero_when_it_is_back() {
    let rig = Rig::new(limited(json!({})), HOLD).await;
    let mut client = rig.driving().await;
    rig.robot.hang_up();
    rig.halts_because("the rosbridge server is lost").await;
    rig.drive_until_it_passes(&mut client, 0.1).await;
    assert_eq!(rig.robot.got("advertise", "/cmd_vel").len(), 2);
}

#[tokio::test]
async fn a_robot_that_leaves_its_fence_is_stopped_and_an_approved_drive_back_passes() {
    let rig = Rig::new(fenced(), SENSES).await;
    let mut client = rig.driving().await;
    rig.robot.publish("/odom", odometry("map", 5.5, 0.2));
    rig.halts_because("outside its geofence").await;
    rig.records("ACTION_ROLLEDBACK", "outside its geofence").await;
    client.drive(-0.2).await;
    client.was_told("waiting for a person").await;
    rig.resolve(json!({ "decision": "approved", "lease_s": 600 })).await;
    rig.drive_until_it_passes(&mut client, -0.2).await;
}

#[tokio::test]
async fn a_robot_that_is_measured_over_its_limit_is_stopped() {
    let rig = Rig::new(fenced(), SENSES).await;
    rig.robot.publish("/odom", odometry("map", 0.0, 0.55));
    let _client = rig.driving().await;
    rig.robot.publish("/odom", odometry("map", 0.0, 0.9));
    rig.halts_because("measured at 0.90 m/s").await;
    rig.records("ACTION_ROLLEDBACK", "measured").await;
}

#[tokio::test]
async fn a_published_pose_is_halted_by_cancelling_navigation() {
    let rig = Rig::new(fenced(), SENSES).await;
    rig.until_gate_says("ALLOW", "within_limits").await;
    let mut client = rig.client().await;
    client.send(json!({ "op": "publish", "topic": "/goal_pose", "msg": { "pose": { "position": { "x": 2 } } } })).await;
    assert_eq!(rig.robot.gets("publish", "/goal_pose").await["msg"]["header"], json!({ "frame_id": "map" }));
    post(&rig.gateway.admin(), "/v1/estop", json!({})).await;
    rig.robot.gets("call_service", "/navigate_to_pose/_action/cancel_goal").await;
}
