"""Eclipse Cyclone DDS on both sides of the DDS bridge."""

import itertools
import math
import threading
import time

import pytest

from checks.harness import eventually
from checks.ros2 import idl
from checks.ros2.idl import LATCHED, NOW, SENSOR, Header, Node, matched, pose, twist
from checks.ros2.rig import bridge, fence, square

DOMAINS = itertools.count(1, 2)
ACTION = "/navigate_to_pose/_action"


class Site:
    """Two domains, with a robot that says where it is."""

    def __init__(self):
        self.domain = next(DOMAINS)
        self.agent, self.robot = Node(self.domain), Node(self.domain + 1)
        self.x, self.running = 0.0, True
        self.status = self.agent.inbox("rt/countersign/status", idl.String)
        self.estop = self.robot.inbox("rt/estop", idl.Bool)
        self.tf = self.robot.writer("rt/tf_static", idl.Transforms, LATCHED)
        self.tf.write(idl.Transforms([idl.Link(Header(NOW, "map"), "odom", pose(1))]))
        threading.Thread(target=self.publish_odometry, daemon=True).start()

    def publish_odometry(self):
        writer = self.robot.writer("rt/odom", idl.Odometry, SENSOR)
        while self.running:
            header, covariance = Header(NOW, "odom"), [0.0] * 36
            writer.write(idl.Odometry(header, "base_link", pose(self.x), covariance, twist(0), covariance))
            time.sleep(0.02)

    def bridge(self, gateway, *options, **limits):
        domains = ["--agent-domain", str(self.domain), "--robot-domain", str(self.domain + 1)]
        arguments = ["dds", *domains, "--odometry", "/odom", *options]
        return bridge(gateway, arguments, geofence=fence(square(-5, 5)), **limits)

    def was_told(self, words):
        return eventually(lambda: any(words in line.data for line in self.status()))

    def until_sensed(self, gateway):
        parameters = {"topic": "/x", "linear": {"x": 0.1}}
        request = {
            "agentDID": "did:sint:agent:rover",
            "requestedAction": {"toolName": "ros2.publish", "parameters": parameters},
        }
        eventually(lambda: gateway.admin().post("/v1/check", request)["decision"] == "ALLOW")
        self.status.matched()


@pytest.fixture
def site():
    site = Site()
    yield site
    site.running = False


def test_only_permitted_velocities_cross_and_each_halt_reaches_the_robot(gateway, site):
    wheels, estop = site.robot.inbox("rt/cmd_vel", idl.Twist), site.estop
    stamped = site.robot.inbox("rt/base/cmd_vel", idl.TwistStamped, SENSOR)
    secret, chatter = site.robot.inbox("rt/secret_vel", idl.Twist), site.robot.inbox("rt/chatter", idl.String)
    button = site.robot.writer("rt/button", idl.Bool)
    site.agent.writer("rt/chatter", idl.String, LATCHED).write(idl.String("hello"))

    def speeds():
        return [command.linear.x for command in wheels()]

    def drive(speed):
        eventually(lambda: commands.write(twist(speed)) or speeds()[-1:] == [speed])

    with site.bridge(gateway, "--hardware-estop", "/button", "--hold", "/cmd_vel=5s"):
        site.until_sensed(gateway)
        commands = matched(site.agent.writer("rt/cmd_vel", idl.Twist))
        for reckless, words in [(99, "over the limit"), (math.nan, "not finite")]:
            drive(0.2)
            commands.write(twist(reckless))
            site.was_told(words)
            eventually(lambda: speeds()[-1] == 0)

        other = matched(site.agent.writer("rt/secret_vel", idl.Twist))
        eventually(lambda: other.write(twist(0.1)) or any("denied pattern" in line.data for line in site.status()))

        other = matched(site.agent.writer("rt/base/cmd_vel", idl.TwistStamped, SENSOR))
        eventually(
            lambda: (
                other.write(idl.TwistStamped(Header(NOW, "base"), twist(0.3)))
                or any(c.twist.linear.x for c in stamped())
            )
        )
        eventually(lambda: stamped()[-1].twist == twist(0))
        assert stamped()[-1].header.stamp.sec > 0

        drive(0.1)
        site.x = 4.5  # 5.5 in the map
        site.was_told("outside its geofence")
        eventually(lambda: speeds()[-1] == 0)
        site.x = 0
        site.until_sensed(gateway)

        drive(0.15)
        matched(button)
        eventually(lambda: button.write(idl.Bool(True)) or gateway.admin().get("/v1/estop")["stopped"])
        eventually(lambda: speeds()[-1] == 0 and estop() and estop()[0].data)
    assert set(speeds()) == {0, 0.1, 0.15, 0.2}
    assert not secret() and not chatter()


def test_chosen_topics_flow_back_with_matching_qos_until_the_token_ends(gateway, site):
    picture = idl.Picture(Header(NOW, "map"), "png", [byte % 251 for byte in range(200_000)])
    latched = [
        site.robot.writer(topic, idl.Picture, LATCHED) for topic in ("rt/map/image", "rt/diary", "rt/secret/image")
    ]
    for writer in latched:
        writer.write(picture)
    with site.bridge(gateway, "--forward", "/odom", "--forward", "*/image"):
        unchosen = [site.agent.inbox(topic, idl.Picture, LATCHED) for topic in ("rt/diary", "rt/secret/image")]
        assert eventually(site.agent.inbox("rt/map/image", idl.Picture, LATCHED))[0] == picture
        for qos in (SENSOR, idl.RELIABLE):
            odometry = site.agent.inbox("rt/odom", idl.Odometry, qos)
            assert eventually(odometry)[0].child_frame_id == "base_link"
        site.until_sensed(gateway)
        assert not any(inbox() for inbox in unchosen)

        token = gateway.admin().get("/v1/tokens")["tokens"][0]["token"]["tokenId"]
        gateway.admin().post("/v1/tokens/revoke", {"tokenId": token, "reason": "check"})
        eventually(lambda: not odometry.reader.get_subscription_matched_status().current_count)


def test_goals_and_poses_are_checked_and_cancelled_by_a_stop(gateway, site):
    parts = {"send_goal": idl.SendGoal, "get_result": idl.GetResult, "cancel_goal": idl.Cancel}
    servers = {part: site.robot.server(f"{ACTION}/{part}", types) for part, types in parts.items()}
    clients = {part: site.agent.client(f"{ACTION}/{part}", types) for part, types in parts.items()}
    servers["stop"], parts["stop"] = site.robot.server("/stop", idl.Trigger), idl.Trigger
    progress, feedback = (
        site.robot.writer(f"rt{ACTION}/feedback", idl.Feedback),
        site.agent.inbox(f"rt{ACTION}/feedback", idl.Feedback),
    )
    poses = site.robot.inbox("rt/goal_pose", idl.PoseStamped)
    numbers = itertools.count(1)

    def ask(part, *fields):
        number = next(numbers)
        clients[part][0].write(parts[part][0](77, number, *fields))
        return lambda: eventually(
            lambda: [reply for reply in clients[part][1]() if (reply.client, reply.number) == (77, number)]
        )[0]

    def serve(part, *fields):
        request = eventually(servers[part][0]).pop(0)
        servers[part][1].write(parts[part][1](request.client, request.number, *fields))
        return request

    def target(x):
        return idl.PoseStamped(Header(NOW, "map"), pose(x))

    def start(goal):
        reply = ask("send_goal", goal, target(2), "")
        assert serve("send_goal", True, NOW).pose == target(2)
        assert reply().accepted
        return ask("get_result", goal)

    with site.bridge(gateway, eStopBinding="service:/stop"):
        site.until_sensed(gateway)
        for inbox, writer in [*servers.values(), *(pair[::-1] for pair in clients.values())]:
            inbox.matched(), matched(writer)
        time.sleep(0.5)  # A match is not seen by both sides at once.

        assert not ask("send_goal", bytes([1] * 16), target(9), "")().accepted
        site.was_told("outside the geofence")
        assert ask("get_result", bytes([1] * 16))().status == 0

        result = start(bytes([2] * 16))
        eventually(lambda: [progress.write(idl.Feedback(bytes([goal] * 16), 3)) for goal in (9, 2)] and feedback())
        assert {bytes(message.goal_id) for message in feedback()} == {bytes([2] * 16)}
        serve("get_result", 4, 0, "there")
        assert (result().status, result().why) == (4, "there")

        result = start(bytes([3] * 16))
        assert ask("cancel_goal", idl.GoalInfo(bytes([9] * 16), NOW))().code == 2
        assert ask("cancel_goal", idl.GoalInfo(bytes(16), NOW))().code == 0
        assert bytes(serve("cancel_goal", 0, []).goal.goal_id) == bytes([3] * 16)
        serve("get_result", 5, 0, "")
        assert result().status == 5

        start(bytes([4] * 16))
        publisher = matched(site.agent.writer("rt/goal_pose", idl.PoseStamped))
        publisher.write(target(9))
        eventually(lambda: publisher.write(target(1)) or poses())
        assert {command.pose.position.x for command in poses()} == {1}
        gateway.run("estop")
        serve("stop", True, "")
        eventually(
            lambda: (
                {bytes(16), bytes([4] * 16)} <= {bytes(request.goal.goal_id) for request in servers["cancel_goal"][0]()}
            )
        )
    assert not servers["send_goal"][0]()
