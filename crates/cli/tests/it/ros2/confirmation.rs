//! A halt is pursued until it is confirmed, and motion needs an e-stop that works.

use serde_json::json;

use super::rig::{HOLD, Rig, SENSES, fenced, goal, limited, odometry};
use crate::support::{eventually, post};

#[tokio::test]
async fn a_goal_that_does_not_end_is_cancelled_again_and_again_and_is_not_called_halted() {
    let rig = Rig::new(limited(json!({})), &[]).await;
    rig.until_gate_says("ALLOW", "within_limits").await;
    let mut client = rig.client().await;
    client.send(goal("stubborn", 2.0)).await;
    rig.robot.gets("send_action_goal", "/navigate_to_pose").await;
    post(&rig.gateway.admin(), "/v1/estop", json!({})).await;
    rig.robot.gets("call_service", "/navigate_to_pose/_action/cancel_goal").await;
    eventually("more cancellations", async || rig.robot.got("cancel_action_goal", "/navigate_to_pose").len() > 10)
        .await;
    rig.doubts("ros2.send_goal /navigate_to_pose", true).await;
    let told = client.refusals().await;
    assert!(matches!(&told[..], [only] if only.contains("not confirmed")), "{told:?}");
}

#[tokio::test]
async fn a_robot_that_rolls_on_gets_zeros_and_is_not_confirmed_until_it_stands() {
    let rig = Rig::new(fenced(), SENSES).await;
    rig.robot.publish("/odom", odometry("map", 0.0, 0.2));
    let _client = rig.driving().await;
    post(&rig.gateway.admin(), "/v1/estop", json!({})).await;
    rig.doubts("standstill", true).await;
    eventually("more zeros", async || rig.robot.speeds().ends_with(&[0.0; 3])).await;
    rig.robot.publish("/odom", odometry("map", 0.0, 0.0));
    rig.doubts("what", false).await;
}

#[tokio::test]
async fn a_service_binding_that_fails_is_called_until_it_works() {
    let rig = Rig::new(limited(json!({ "eStopBinding": "service:/estop" })), HOLD).await;
    rig.robot.serves("/estop", json!({ "success": false }));
    post(&rig.gateway.admin(), "/v1/estop", json!({})).await;
    rig.doubts("e-stop /estop", true).await;
    rig.robot.serves("/estop", json!({ "success": true }));
    rig.doubts("e-stop /estop", false).await;
}

#[tokio::test]
async fn an_estop_with_nobody_at_its_other_end_is_a_failed_sensor() {
    for (role, cause) in
        [("subscribers", "listens to the token's eStopBinding"), ("publishers", "publishes the hardware e-stop")]
    {
        let rig = Rig::new(limited(json!({})), &[HOLD, &["--hardware-estop", "/button"]].concat()).await;
        let mut client = rig.driving().await;
        rig.robot.serves(&format!("/rosapi/{role}"), json!({ role: [] }));
        rig.halts_because(cause).await;
        rig.until_gate_says("DEFER", "sensors_failed").await;
        rig.robot.serves(&format!("/rosapi/{role}"), json!({ role: ["/rover"] }));
        rig.drive_until_it_passes(&mut client, 0.1).await;
    }
}

#[tokio::test]
async fn a_button_on_the_binding_s_topic_is_subscribed_to_before_that_is_advertised() {
    let rig = Rig::new(limited(json!({})), &[HOLD, &["--hardware-estop", "/estop"]].concat()).await;
    rig.robot.gets("advertise", "/estop").await;
    assert_eq!(rig.robot.got("subscribe", "/estop").pop().unwrap()["qos"]["durability"], "volatile");
    let _client = rig.driving().await;
    rig.robot.publish("/estop", json!({ "data": true }));
    rig.halts_because("the hardware e-stop is pressed").await;
    rig.records("ESTOP_TRIGGERED", "hardware").await;
}

#[tokio::test]
async fn a_goal_that_an_earlier_bridge_left_is_cancelled_at_a_stop() {
    let rig = Rig::new(limited(json!({})), &[]).await;
    rig.until_gate_says("ALLOW", "within_limits").await;
    let parameters =
        json!({ "action": "/dock", "type": "nav2_msgs/action/NavigateToPose", "goal": goal("", 2.0)["args"] });
    assert_eq!(rig.agent.ask("ros2.send_goal", parameters).await["physical"], true);
    post(&rig.gateway.admin(), "/v1/estop", json!({})).await;
    rig.robot.gets("call_service", "/dock/_action/cancel_goal").await;
}

#[tokio::test]
async fn rosapi_that_stops_answering_is_a_failed_sensor() {
    let rig = Rig::new(limited(json!({})), &["--hardware-estop", "/button"]).await;
    rig.until_gate_says("ALLOW", "within_limits").await;
    rig.robot.serves("/rosapi/publishers", json!({}));
    rig.until_gate_says("DEFER", "sensors_failed").await;
}
