"""The token's e-stop binding, and the robot's own button."""

import pytest
from std_msgs.msg import Bool

from checks.harness import eventually
from checks.real_ros.nodes import BEST_EFFORT, TRANSIENT_LOCAL, VOLATILE
from checks.real_ros.site import ROVER, linger

SHARED = ["--hardware-estop", "/estop"]


def test_a_topic_binding_reaches_every_kind_of_subscriber_at_each_stop(site):
    volatile, best_effort, lasting = (
        site.robot.listen("/estop", qos) for qos in (VOLATILE, BEST_EFFORT, TRANSIENT_LOCAL)
    )
    with site.bridge():
        for speed in (0.1, 0.2):
            site.drive(speed)
            linger(0.5)
            for heard in (volatile, best_effort, lasting):
                assert False not in heard
                heard.clear()
            site.stop()
            eventually(lambda: True in volatile)
            eventually(lambda: True in best_effort)
            eventually(lambda: True in lasting)
            site.clear()


def test_a_topic_binding_is_latched_only_while_the_stop_holds(site):
    early = site.robot.listen("/estop")
    with site.bridge():
        site.drive(0.1)
        site.stop()
        eventually(lambda: early)
        during = site.robot.listen("/estop", TRANSIENT_LOCAL)
        assert eventually(lambda: during)[0] is True

        site.clear()
        site.drive(0.2)
        after = site.robot.listen("/estop", TRANSIENT_LOCAL)
        linger()
        assert not after

        site.stop()
        assert eventually(lambda: after)[0] is True
        assert all(early + during + after)


@pytest.mark.parametrize("cleared", ["after the answer", "before the answer"])
def test_a_slow_service_binding_is_called_once(site, cleared):
    calls = site.robot.serve_stop(seconds=1.5)
    with site.bridge(binding="service:/estop"):
        site.drive(0.1)
        site.stop()
        eventually(lambda: calls.came)
        if cleared == "after the answer":
            eventually(lambda: calls.answered)
            assert calls.came == 1
            eventually(lambda: site.unconfirmed() == [])
        site.clear()
        eventually(lambda: calls.answered)
        linger()
        assert calls.came == 1


def test_a_service_binding_that_reports_failure_stays_unconfirmed(site):
    calls = site.robot.serve_stop(success=False)
    with site.bridge(binding="service:/estop"):
        site.drive(0.1)
        site.stop()
        eventually(lambda: calls.answered)
        eventually(site.unconfirmed)
        linger()
        assert {halt["agentDID"] for halt in site.unconfirmed()} == {ROVER}


def subscriber(robot):
    return robot.listen("/estop")


def server(robot):
    return robot.serve_stop()


def button(robot):
    return robot.button("/button")


def shared_button(robot):
    return robot.button("/estop")


@pytest.mark.parametrize(
    ("binding", "options", "present", "missing"),
    [
        pytest.param("topic:/estop", [], [], subscriber, id="no subscriber"),
        pytest.param("service:/estop", [], [], server, id="no server"),
        pytest.param("topic:/estop", ["--hardware-estop", "/button"], [subscriber], button, id="no button"),
        pytest.param("topic:/estop", SHARED, [subscriber], shared_button, id="only the bridge publishes"),
        pytest.param("topic:/estop", SHARED, [shared_button], subscriber, id="only the bridge subscribes"),
    ],
)
def test_motion_is_deferred_until_the_other_side_of_the_estop_appears(site, binding, options, present, missing):
    for add in present:
        add(site.robot)
    with site.bridge(*options, binding=binding):
        eventually(site.agent.velocity.get_subscription_count)
        for _ in range(20):
            site.agent.command(0.1)
        assert not any(site.robot.speeds)
        eventually(lambda: site.verdict() == ("DEFER", "sensors_failed"))
        missing(site.robot)
        site.drive(0.2)


@pytest.mark.parametrize("qos", [VOLATILE, TRANSIENT_LOCAL], ids=["volatile", "transient-local"])
def test_a_button_on_the_topic_of_the_binding_stops_the_agent(site, qos):
    site.robot.listen("/estop")
    button = site.robot.button("/estop", qos)
    with site.bridge(*SHARED):
        site.drive(0.1)
        eventually(lambda: button.get_subscription_count() > 1)  # The robot's own, and the bridge's.
        assert not site.is_stopped()
        button.publish(Bool(data=True))
        eventually(site.is_stopped)
        eventually(lambda: site.agent.command(0.1) or site.robot.speeds[-1] == 0)

        # The bridge must not take its own `true` for the button's.
        button.publish(Bool(data=False))
        linger(0.5)
        site.clear("--agent", ROVER)
        site.drive(0.2)
        assert not site.is_stopped()


def test_a_latched_button_that_was_pressed_before_the_bridge_started_stops_the_agent(site):
    site.robot.listen("/estop")
    site.robot.button("/estop", TRANSIENT_LOCAL).publish(Bool(data=True))
    with site.bridge(*SHARED):
        eventually(site.is_stopped)
