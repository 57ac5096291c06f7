"""A gateway and a DDS bridge between the agent and the robot."""

import time
from contextlib import contextmanager
from dataclasses import dataclass

from checks.harness import Gateway, eventually
from checks.real_ros.nodes import Agent, Robot
from checks.ros2.rig import bridge

ROVER = "did:sint:agent:rover"


def linger(seconds=1.5):
    """Gives what must not happen the time to. On a slow machine a check can miss a fault by it, but never fail."""
    time.sleep(seconds)


@dataclass
class Site:
    gateway: Gateway
    agent: Agent
    robot: Robot

    @contextmanager
    def bridge(self, *options, binding="topic:/estop"):
        domains = ["--agent-domain", str(self.agent.domain), "--robot-domain", str(self.robot.domain)]
        with bridge(self.gateway, ["dds", *domains, *options], eStopBinding=binding):
            yield

    def drive(self, speed):
        """Commands a speed until the robot has it."""
        eventually(lambda: self.agent.command(speed) or self.robot.speeds[-1:] == [speed])

    def stop(self):
        self.gateway.run("estop").check_returncode()

    def clear(self, *options):
        self.gateway.run("estop", "clear", *options).check_returncode()

    def is_stopped(self):
        return self.gateway.admin().get("/v1/estop")["stopped"]

    def unconfirmed(self):
        return self.gateway.admin().get("/v1/estop")["unconfirmed"]

    def verdict(self):
        """The decision that a slow velocity would get, and its rule."""
        action = {"toolName": "ros2.publish", "parameters": {"topic": "/cmd_vel", "linear": {"x": 0.1}}}
        reply = self.gateway.admin().post("/v1/check", {"agentDID": ROVER, "requestedAction": action})
        return reply["decision"], reply["rationale"]["matchedRule"]
