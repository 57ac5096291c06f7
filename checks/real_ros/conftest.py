import itertools

import pytest

from checks.harness import Gateway
from checks.real_ros.nodes import Agent, Robot
from checks.real_ros.site import Site
from checks.ros2.rig import WITHOUT_SCORE, require_only_loopback

require_only_loopback()

DOMAINS = itertools.count(1)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("ROS_HOME", str(tmp_path / "ros"))
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_fastrtps_cpp")
    # Shared memory would reach out of the network namespace.
    monkeypatch.setenv("FASTDDS_BUILTIN_TRANSPORTS", "UDPv4")
    with (
        Gateway(tmp_path / "data", WITHOUT_SCORE) as gateway,
        Agent(next(DOMAINS)) as agent,
        Robot(next(DOMAINS)) as robot,
    ):
        yield Site(gateway, agent, robot)
        assert gateway.run("ledger", "verify").returncode == 0
