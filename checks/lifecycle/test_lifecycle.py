"""One life cycle: whatever runs an action halts it for the same causes, and for no others."""

import contextlib
import functools
import signal

import pytest

from checks.lifecycle.adapters import ADAPTERS, BareHttp, Rosbridge
from checks.lifecycle.agents import halts
from checks.lifecycle.scene import WORKER, Overtaken, eventually

INSIDE = [adapter for adapter in ADAPTERS if adapter.in_gateway]
OUTSIDE = [adapter for adapter in ADAPTERS if not adapter.in_gateway]
TAKES = 4

# More than the silence that halts a physical action, and than that which halts any other.
PAST_PHYSICAL_SILENCE, PAST_ANY_SILENCE = 7, 33


def scenario(adapters=ADAPTERS):
    """Runs a test with each adapter.

    A machine that pauses for half a second rightly halts motion. So a scene is played again if its action halts too
    early, which a fault does every time. A halt that does not come is never given another try.
    """

    def decorate(test):
        @functools.wraps(test)
        def play(**arguments):
            for _ in range(TAKES - 1):
                with contextlib.suppress(Overtaken):
                    return test(**arguments)
            return test(**arguments)

        return pytest.mark.parametrize("adapter", adapters, ids=lambda adapter: adapter.__name__)(play)

    return decorate


@scenario()
def test_a_stop_halts_motion_which_is_unconfirmed_until_the_far_side_says(stage, adapter):
    scene = stage(adapter, physical=True).begin()
    scene.marks.add("hold")
    scene.stop()
    scene.halts()
    [halt] = eventually("the halt was listed as unconfirmed", scene.unconfirmed)
    assert halt["agentDID"] == WORKER and halt["what"] and halt["since"]
    scene.beats(3)
    assert len(scene.unconfirmed()) == 1
    if adapter.confirms:
        scene.marks.remove("hold")
    else:
        scene.admin.post("/v1/estop/clear", {})
    eventually("the halt left the list", lambda: not scene.unconfirmed())


@scenario()
def test_a_stop_that_is_cleared_at_once_still_halts(stage, adapter):
    scene = stage(adapter, physical=False).begin()
    admin = scene.admin
    admin.post("/v1/estop", {"agentDID": WORKER})
    admin.post("/v1/estop/clear", {"agentDID": WORKER})
    scene.halts()


@scenario()
def test_a_revocation_halts(stage, adapter):
    scene = stage(adapter, physical=False).begin()
    scene.admin.post("/v1/tokens/revoke", {"tokenId": scene.token, "reason": "a check"})
    scene.halts()


@scenario()
def test_a_person_inside_the_guard_halts_motion(stage, adapter):
    scene = stage(adapter, physical=True).begin()
    scene.sense(nearest_m=0.1)
    scene.halts()
    scene.reads("ROLLEDBACK")


@scenario()
def test_sensors_that_fall_silent_halt_motion(stage, adapter):
    scene = stage(adapter, physical=True).begin()
    scene.sense(valid_for_ms=200)
    scene.halts()


@scenario()
def test_a_revoked_lease_halts_motion(stage, adapter):
    scene = stage(adapter, physical=True, leased=True)
    lease = scene.lease(600)
    scene.begin()
    assert scene.admin.call("DELETE", lease)[0] < 300
    scene.halts()


@scenario()
def test_an_expired_lease_halts_motion(stage, adapter):
    scene = stage(adapter, physical=True, leased=True)
    scene.lease(2 ** (stage.takes - 1))
    scene.begin().halts()


@scenario()
def test_an_ended_lease_halts_nothing_but_motion(stage, adapter):
    scene = stage(adapter, physical=False, leased=True)
    lease = scene.lease(600)
    scene.begin()
    assert scene.admin.call("DELETE", lease)[0] < 300
    scene.goes_on(beats=3)
    scene.stop()
    scene.halts()


@scenario()
def test_a_stop_is_answered_and_heard_while_the_disk_is_stalled(stage, adapter):
    scene = stage(adapter, physical=False).begin()
    with scene.stalled_disk():
        scene.goes_on(beats=PAST_PHYSICAL_SILENCE)
        scene.stop()
        scene.halts()


@scenario()
def test_motion_halts_by_itself_while_the_disk_is_stalled(stage, adapter):
    scene = stage(adapter, physical=True).begin()
    with scene.stalled_disk():
        scene.halts()


@scenario(OUTSIDE)
@pytest.mark.parametrize("physical", [True, False], ids=["physical", "other"])
def test_an_action_halts_by_itself_when_the_gateway_is_lost(stage, adapter, physical):
    scene = stage(adapter, physical=physical).begin()
    with scene.frozen_gateway():
        scene.halts()


@scenario([*INSIDE, BareHttp])
def test_a_stop_from_the_command_line_holds_when_a_lost_gateway_comes_back(stage, adapter):
    scene = stage(adapter, physical=False).begin()
    with scene.frozen_gateway():
        assert scene.run("estop", "--reason", "it answers nothing") == 0
    admin = scene.admin
    eventually("the stop held", lambda: admin.get("/v1/estop")["stopped"])
    scene.halts()
    assert scene.client(scene.other).ask("note")["rationale"]["matchedRule"] == "estop"


@scenario()
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_restart_halts_motion(stage, adapter, how):
    scene = stage(adapter, physical=True).begin()
    scene.restart(how)
    scene.sense()
    scene.ends()


# A ROS bridge that loses the gateway halts the whole robot.
@scenario([adapter for adapter in OUTSIDE if adapter is not Rosbridge])
def test_other_work_goes_on_through_quick_restarts_and_still_hears_a_stop(stage, adapter):
    scene = stage(adapter, physical=False).begin()
    scene.restart(signal.SIGTERM)
    scene.goes_on(beats=PAST_PHYSICAL_SILENCE)
    scene.restart(signal.SIGKILL)
    scene.goes_on(beats=PAST_ANY_SILENCE)
    scene.stop()
    scene.halts()


@scenario(INSIDE)
def test_what_the_gateway_ran_is_not_run_again_after_a_crash(stage, adapter):
    scene = stage(adapter, physical=False).begin()
    scene.restart(signal.SIGKILL)
    scene.ends()
    scene.beats(5)
    assert scene.marks.count("started") == 1


@scenario()
def test_motion_goes_on_through_what_does_not_concern_it(stage, adapter):
    scene = stage(adapter, physical=True).begin()
    neighbour = scene.gateway.issue("neighbour")["token"]
    scene.stop(agentDID=neighbour["agentDID"])
    scene.admin.post("/v1/tokens/revoke", {"tokenId": neighbour["tokenId"], "reason": "a check"})
    scene.sense(nearest_m=20)
    scene.goes_on(beats=PAST_PHYSICAL_SILENCE)
    scene.reads("ACTING")
    scene.stop(agentDID=WORKER)
    scene.halts()


@scenario([BareHttp])
def test_the_stream_names_a_halted_request_and_says_when_some_may_have_been_missed(stage, adapter):
    scene = stage(adapter, physical=True).begin()
    quiet = {"stop": None, "ended": None, "stalled": None, "halted": []}
    with contextlib.closing(halts(scene.gateway.url, scene.credential)) as frames:
        first, second = next(frames), next(frames)
        scene.goes_on(beats=1)
        assert (first, second) == ({**quiet, "missed": True}, {**quiet, "missed": False})
        scene.sense(nearest_m=0.1)
        [halt] = eventually("a frame named the request", lambda: next(frames)["halted"])
    assert halt["requestId"] == scene.request and halt["reason"]
    assert scene.client(scene.credential).post(f"/v1/requests/{scene.request}/recheck", {})["objection"]
