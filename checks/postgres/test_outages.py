"""When the database is down, does not answer, or has gone back in time."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from checks.harness import eventually
from checks.postgres.cluster import Cluster
from checks.postgres.gateways import Site, intent
from checks.postgres.steps import decided, issue, last_line, rule


@pytest.mark.parametrize("how", ["down", "silent"])
def test_without_the_database_it_defers_passes_stops_on_and_recovers(site, cluster, how):
    nodes = site.start(2)
    agents = [issue(node, node.name)[0] for node in nodes]
    decided(nodes[0], agents[0], requestId="earlier")
    assert not nodes[1].client(agents[1]).get("/v1/estop")["stopped"]
    if how == "down":
        cluster.stop(crash=True)
    else:
        for node in nodes:
            node.to_database.stall()
    try:
        for node, credential in zip(nodes, agents, strict=True):
            eventually(lambda node=node: node.health().get("status") == "ledger_unavailable")
            assert node.client().call("GET", "/v1/health")[0] == 503
            assert rule(node.client(credential).ask("read")) == ("DEFER", "ledger_unavailable")
            assert node.client(credential).ask("brake")["decision"] == "ALLOW"
            assert node.client(credential).call("GET", "/v1/estop")[0] == 503, "it cannot know of no stop"
            assert node.admin().call("GET", "/v1/ledger/checkpoint")[0] == 503, "it would look like a rollback"
            with ThreadPoolExecutor() as pool:
                bridge = pool.submit(node.client(credential).get, "/v1/estop?wait=60")
                stopped = node.admin().post("/v1/estop", {"agentDID": f"did:sint:agent:{node.name}"})
                assert (stopped["recorded"], stopped["durable"], stopped["everywhere"]) == (False, True, False)
                assert bridge.result()["stopped"]
        assert nodes[0].client(agents[0]).call("GET", "/v1/requests/earlier")[0] == 503
    finally:
        cluster.start() if how == "down" else [node.to_database.mend() for node in nodes]
    assert site.settled() is nodes[0]
    assert [rule(decided(nodes[0], credential)) for credential in agents] == [("BLOCK", "estop")] * 2
    assert decided(nodes[1], issue(nodes[1], "free")[0])["decision"] == "ALLOW"
    assert sum(event["detail"]["deferred"] for event in site.events("LEDGER_RECOVERED")) >= 1


def test_a_commit_whose_reply_is_lost_is_found_in_the_ledger(site):
    (node,) = site.start(1)
    credential, _ = issue(node, maxUses=1)
    node.to_database.lose_reply_to(b"POLICY_ALLOW", stay_cut=False)
    decision = decided(node, credential, requestId="r")
    assert (decision["decision"], node.to_database.replies_lost) == ("ALLOW", 1)
    assert [event["eventHash"] for event in site.events("POLICY_ALLOW")] == [decision["evidence"]["eventHash"]]


def test_an_intent_that_was_accepted_unbeknown_to_its_gateway_runs_once(site, responder):
    (node,) = site.start(1)
    node.admin().post("/sip/capabilities", responder.capability("ship"))
    agent = node.client(issue(node)[0])
    node.to_database.lose_reply_to(b"INTENT_ACCEPTED", stay_cut=True)
    assert agent.call("POST", "/sip/intents", intent("ship", "i"))[0] == 503
    assert responder.received == []
    node.to_database.mend()
    site.settled()
    assert agent.post("/sip/intents", intent("ship", "i"))["action_taken"] == "executed"
    assert responder.received == [{"job": "i"}]


@pytest.mark.parametrize("witness", ["the writer", "a restarted writer", "a standby that comes later"])
def test_a_database_that_has_gone_back_in_time_is_noticed(tmp_path, witness):
    with Cluster() as cluster, Site(cluster, tmp_path, None, ["--takeover-after", "1s"]) as site:
        (node,) = site.start(1)
        (credential, token_id), (other, _) = issue(node), issue(node)
        cluster.stop()
        backup = shutil.copytree(cluster.data, cluster.folder / "backup")
        cluster.start()
        site.settled().admin().post("/v1/tokens/revoke", {"tokenId": token_id, "reason": "check"})
        if witness != "the writer":
            node.stop()
        cluster.stop()
        cluster.restore(backup)
        cluster.start()
        if witness == "a standby that comes later":
            (innocent,) = site.start(1)
            assert decided(innocent, credential)["decision"] == "ALLOW"
        if witness != "the writer":
            node.start()
        eventually(lambda: all(each.health()["status"] == "ledger_broken" for each in site.nodes))
        assert rule(site.nodes[-1].client(other).ask("read"))[0] == "DEFER"
        assert rule(site.nodes[-1].client(credential).ask("read")) == ("BLOCK", "token_revoked")
        assert "gone back in time" in site.events("AUDIT_CHAIN_VERIFIED")[0]["detail"]["reason"]
        assert node.run("ledger", "acknowledge", "--reason", "restored on purpose").returncode == 0
        site.settled()
        node.stop(signal.SIGKILL)
        site.settled(node.start(), *site.nodes)


def test_an_emptied_database_is_not_taken_for_a_new_one(site):
    (node,) = site.start(1)
    node.stop()
    key = site.admin_key()
    site.sql(f"DROP SCHEMA countersign_{site.ledger} CASCADE")
    assert "is empty, but this gateway has seen" in last_line(node)
    assert site.admin_key() == key
