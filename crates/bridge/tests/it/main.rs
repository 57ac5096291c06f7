//! The life cycle against a scripted gate, in virtual time.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod gate;

use std::time::Duration;

use countersign_gate::{Bar, Halted, Halts};
use countersign_protocol::Code;
use tokio::time::{Instant, sleep, timeout};

use gate::Gate;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(start_paused = true)]
async fn a_silent_gateway_halts_motion_after_half_a_second_and_other_work_after_three() {
    for (is_physical, silence_ms) in [(true, 500), (false, 3000)] {
        let (gate, supervisor) = Gate::start();
        let mut running = gate.permit(&supervisor, is_physical).begin().await.unwrap();
        assert!(timeout(Duration::from_millis(9_950), running.halted()).await.is_err());
        let silent_from = gate.freeze();
        assert!(running.halted().await.contains("the gateway is lost"));
        assert_eq!((Instant::now() - silent_from).as_millis(), silence_ms);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_gateway_halts_only_motion() {
    let (gate, supervisor) = Gate::start();
    let mut motion = gate.permit(&supervisor, true).begin().await.unwrap();
    let mut other = gate.permit(&supervisor, false).begin().await.unwrap();
    gate.say(Halts { stalled: Some("a slow disk".into()), ..Halts::default() });
    assert_eq!(motion.halted().await, "a slow disk");
    assert!(timeout(Duration::from_secs(10), other.halted()).await.is_err());
    gate.say(Halts { bar: Bar { stop: Some("smoke".into()), ended: None }, ..Halts::default() });
    assert_eq!(other.halted().await, "smoke");
}

#[tokio::test(start_paused = true)]
async fn a_halt_reaches_only_the_request_that_it_names_and_one_that_was_missed_is_asked_for() {
    let (gate, supervisor) = Gate::start();
    let mut named = gate.permit(&supervisor, true).begin().await.unwrap();
    let mut other = gate.permit(&supervisor, true).begin().await.unwrap();
    let halted = vec![Halted { request_id: named.decision().request_id.clone(), reason: "a person".into() }];
    gate.say(Halts { halted, ..Halts::default() });
    assert_eq!(named.halted().await, "a person");
    gate.object("a stop came and went");
    assert!(timeout(Duration::from_secs(10), other.halted()).await.is_err());
    gate.say(Halts { missed: true, ..Halts::default() });
    assert_eq!(other.halted().await, "a stop came and went");
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_has_waited_is_checked_again_and_motion_that_never_began_gets_an_outcome() {
    let (gate, supervisor) = Gate::start();
    let permit = gate.permit(&supervisor, true);
    sleep(Duration::from_secs(1)).await;
    gate.object("revoked");
    assert_eq!(permit.begin().await.err().unwrap(), "revoked");
    supervisor.settled().await;
    assert_eq!(gate.calls(), ["recheck", "cancel", "finish"]);
}

#[tokio::test(start_paused = true)]
async fn motion_that_is_dropped_under_way_is_withdrawn_and_gets_no_outcome() {
    let (gate, supervisor) = Gate::start();
    drop(gate.permit(&supervisor, true).begin().await.unwrap());
    supervisor.settled().await;
    assert_eq!(gate.calls(), ["cancel"]);
}

#[tokio::test(start_paused = true)]
async fn an_action_ends_with_its_budget() {
    let (gate, supervisor) = Gate::start();
    let mut running = gate.permit(&supervisor, false).begin().await.unwrap();
    assert_eq!(running.time_left(), gate::BUDGET);
    assert!(timeout(HOUR, running.halted()).await.unwrap().contains("budget"));
}

#[tokio::test(start_paused = true)]
async fn other_work_outlasts_a_restart_but_not_a_refused_credential() {
    let (gate, supervisor) = Gate::start();
    let mut running = gate.permit(&supervisor, false).begin().await.unwrap();
    gate.refuse(Some(Code::Unavailable));
    assert!(timeout(Duration::from_secs(2), running.halted()).await.is_err());
    gate.refuse(None);
    assert!(timeout(Duration::from_secs(10), running.halted()).await.is_err());
    gate.refuse(Some(Code::Unauthenticated));
    assert!(timeout(Duration::from_secs(1), running.halted()).await.unwrap().contains("refused"));
}

#[tokio::test(start_paused = true)]
async fn a_halt_is_reported_for_as_long_as_it_is_not_confirmed() {
    let (gate, supervisor) = Gate::start();
    supervisor.pursue("quick", sleep(Duration::from_millis(50))).await;
    supervisor.pursue("slow", sleep(Duration::from_millis(2500))).await;
    assert_eq!(gate.calls(), ["slow: false", "slow: false", "slow: false", "slow: true"]);
}
