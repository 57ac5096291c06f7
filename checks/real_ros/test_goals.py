"""Velocities and goals, and what a stop does to them."""

from action_msgs.msg import GoalStatus

from checks.harness import eventually
from checks.real_ros.site import ROVER, linger


def outcome(future):
    eventually(future.done)
    return future.result()


def until_ready(site):
    """A command has crossed, so the bridge knows both sides, and no stream runs."""
    site.drive(0.1)
    site.drive(0.0)
    linger(0.5)  # A match is not seen by both sides at once, and a call is not repeated.


def test_an_agent_drives_and_navigates_until_a_stop(site):
    agent, robot = site.agent, site.robot
    robot.listen("/estop")
    with site.bridge("--hold", "/cmd_vel=5s"):
        until_ready(site)
        result = outcome(agent.send_goal(2.0)).get_result_async()
        assert eventually(lambda: agent.feedback)[0].distance_remaining == 2
        robot.arrives = True
        assert (outcome(result).status, outcome(result).result.error_msg) == (GoalStatus.STATUS_SUCCEEDED, "there")

        robot.arrives = False
        result = outcome(agent.send_goal(3.0)).get_result_async()
        site.drive(0.2)
        site.stop()
        # The agent goes on, so the zero is not one for its silence.
        eventually(lambda: agent.command(0.2) or robot.speeds[-1] == 0)
        assert eventually(lambda: robot.cancelled) == [3]
        assert outcome(result).status == GoalStatus.STATUS_CANCELED


def test_a_goal_that_is_accepted_long_after_a_stop_is_cancelled_and_unconfirmed_until_then(site):
    agent, robot = site.agent, site.robot
    robot.listen("/estop")
    with site.bridge():
        until_ready(site)
        eventually(lambda: agent.node.count_publishers("/countersign/status"))
        robot.accepts, told_before = False, len(agent.status)
        agent.send_goal(2.0)
        eventually(lambda: robot.asked)
        site.stop()
        eventually(site.unconfirmed)

        linger(7)
        unconfirmed = site.unconfirmed()
        assert {halt["agentDID"] for halt in unconfirmed} == {ROVER}
        assert all(halt["what"] and halt["since"] for halt in unconfirmed)
        assert "not confirmed" in site.gateway.run("estop", "status").stdout.lower()
        assert not [line for line in agent.status[told_before:] if "the robot was halted" in line]

        robot.accepts = True
        assert eventually(lambda: robot.cancelled) == [2]
        eventually(lambda: site.unconfirmed() == [])
        assert "not confirmed" not in site.gateway.run("estop", "status").stdout.lower()
