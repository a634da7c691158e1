"""Pods join with tokens that a real API server made. The agents are real, and in this process."""

import shutil
from contextlib import ExitStack, closing, contextmanager

import pytest

from audit.models import Event
from gpuledger.integrations.kubernetes.rbac import READ_RULES
from gpuledger.integrations.kubernetes.tasks import retire_departed_nodes
from gpuledger_agent import agent as agent_module
from gpuledger_agent import pod, wire
from gpuledger_agent.errors import AgentError
from gpuledger_agent.options import Options
from inventory.enrolment.authority import authority
from inventory.enrolment.pods import SETTLING
from inventory.models import Agent, Gpu, Node
from scheduling.verification import hardware_findings
from tests.api_client import Api, gpu_uuid
from tests.kubernetes import objects
from tests.kubernetes.api_server import api_server, path_of

HOST = wire.Host(cpu_mhz=8000, memory_mib=16384, disk_mib=100_000)


class Pods:
    """A cluster whose mirror lets the account gpuledger/agent join."""

    def __init__(self, kubernetes, api, mirror="prod"):
        self.kubernetes, self.mirror = kubernetes, mirror
        settings = {
            "url": kubernetes.url,
            "token": kubernetes.token("mirror", READ_RULES),
            "ca_certificate": kubernetes.ca,
            "join_account": "gpuledger/agent",
        }
        api.post("/mirrors", {"name": mirror, "kind": "kubernetes", **settings})

    def token(self, node="n1", account="agent", audience=None, is_bound=True):
        """What the kubelet of that node gets for its pod, as the agent sends it."""
        addresses = [{"type": "InternalIP", "address": "127.0.0.1"}]
        made = objects.pod(f"{account}-{node}")
        made["spec"] |= {"nodeName": node, "serviceAccountName": account}
        stored = self.kubernetes.apply(
            {"kind": "Node", "metadata": {"name": node}, "status": {"addresses": addresses}},
            {"kind": "ServiceAccount", "metadata": {"name": account, "namespace": "gpuledger"}},
            objects.in_namespace("gpuledger", made),
        )
        spec = {"audiences": [audience or f"gpuledger/{self.mirror}/{authority().pin}"]}
        if is_bound:
            names = {key: stored["metadata"][key] for key in ("name", "uid")}
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", **names}
        path = f"{path_of('ServiceAccount', account, 'gpuledger')}/token"
        token = self.kubernetes.call("POST", path, {"spec": spec})["status"]["token"]
        return f"{token}.{authority().pin}"


@pytest.fixture
def api(transactional_db):
    return Api("ops", "admin")


@pytest.fixture
def pods(kubernetes_api, api):
    return Pods(kubernetes_api, api)


@pytest.fixture
def start(live_server, tmp_path, monkeypatch):
    """Starts an agent with one card. A machine keeps its card, and a disk its key."""
    url = f"http://127.0.0.1:{live_server.thread.port}"
    monkeypatch.setattr(agent_module.CheckIns, "start", lambda *_, **__: None)

    def start(token, name="n1", disk="first", machine="a", card="", **options):
        monkeypatch.setattr(agent_module, "machine_id", lambda: machine * 64)
        gpu = wire.Gpu(gpu_uuid(card or machine), "NVIDIA L4", memory_mib=23034)
        reply = wire.PollReply("test", wire.Fingerprint(HOST, (gpu,)))
        options = Options(tmp_path / disk, url, token, name, 0, **options)
        return stack.enter_context(closing(agent_module.start_agent(options, lambda: reply)))

    with ExitStack() as stack:
        yield start


def refusal(start, token, **options):
    before = list(Agent.objects.values_list("node", "identity"))
    with pytest.raises(AgentError) as raised:
        start(token, **{"disk": "refused", **options})
    assert list(Agent.objects.values_list("node", "identity")) == before
    return str(raised.value)


def states():
    return dict(Node.objects.values_list("name", "state"))


def test_a_pod_joins_as_its_own_node_and_as_no_other(pods, start, api):
    start(pods.token("n1"))
    assert api.post("/nodes/n1/poll")["state"] == "ready"
    assert Event.objects.get(kind="node.joined").actor == "pod:gpuledger/agent-n1 via mirror:prod"
    for name in "n1", "N1", "n3":
        assert "runs on n2, and can join as no other" in refusal(start, pods.token("n2"), name=name)


def test_a_pod_cannot_move_another_node_with_that_nodes_key(pods, start, tmp_path):
    start(pods.token("n1")).close()
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    said = refusal(start, pods.token("n2"), disk="copy", listen="127.0.0.1", advertise="127.0.0.1")
    assert "not of this pod's node, n2" in said


def test_a_token_is_of_no_use_away_from_its_node(pods, start):
    said = refusal(start, pods.token(), listen="127.0.0.2")
    assert "127.0.0.2 is not an address that Kubernetes lists for n1: 127.0.0.1" in said


def test_only_a_live_pod_of_the_join_account_may_join(pods, start, clock):
    assert "not the mirror's join_account" in refusal(start, pods.token(account="tenant"))
    assert "not bound to a pod" in refusal(start, pods.token(is_bound=False))
    token = pods.token()
    pods.kubernetes.delete("Pod", "agent-n1", "gpuledger")
    newer = pods.token()  # of another pod with the same name
    assert "no longer on any node" in refusal(start, token)
    clock(hours=2)
    assert "has expired" in refusal(start, newer)


def test_tokens_that_are_not_for_this_mirror_and_server_all_get_one_answer(pods, start, api):
    good, pin = pods.token(), authority().pin
    header, _, signature, _ = good.split(".")
    tokens = [
        pods.token(audience="https://kubernetes.default.svc"),
        pods.token(audience=f"gpuledger/prod/{'0' * 64}"),
        pods.token(audience=f"gpuledger/other/{pin}"),
        f"{header}.{pods.token('n2').split('.')[1]}.{signature}.{pin}",
        f"eyJhbGciOiJub25lIn0.{good.split('.')[1]}..{pin}",  # "alg": "none"
        f"eyJ.{pin}",
    ]
    for token in tokens:
        assert "token was not accepted" in refusal(start, token)
    api.call("PATCH", "/mirrors/prod", {"join_account": ""})
    assert "token was not accepted" in refusal(start, good)


def test_a_pods_token_does_nothing_but_join(pods, client):
    headers = {"Authorization": f"Bearer {pods.token()}"}
    for path in "/nodes", "/agent.pyz":
        assert client.get(f"/api/v1{path}", headers=headers).status_code == 401


def test_a_reimaged_node_joins_again_and_its_old_key_is_void(pods, start, api, clock):
    old = start(pods.token())
    assert "joined just now" in refusal(start, pods.token())
    clock(seconds=11)
    start(pods.token(), disk="new")
    assert api.post("/nodes/n1/poll")["state"] == "ready"
    with pytest.raises(AgentError, match="revoked or replaced"):
        old.check_in()


@pytest.mark.parametrize(("machine", "missing"), [("a", True), ("b", False)])
def test_only_the_same_machine_is_expected_to_have_the_old_cards(
    pods, start, api, clock, machine, missing
):
    start(pods.token())
    api.post("/nodes/n1/poll")
    clock(seconds=11)
    start(pods.token(), disk="new", machine=machine, card="another")
    api.post("/nodes/n1/poll")
    assert Gpu.objects.filter(present=True).count() == 1
    assert bool(api.items("/findings?open=true")) == missing


def test_a_retired_nodes_pod_joins_again_by_itself(pods, start, api, live_server, tmp_path):
    url = f"http://127.0.0.1:{live_server.thread.port}"
    (file := tmp_path / "token").write_text(pods.token().rpartition(".")[0])
    identities = []

    @contextmanager
    def running(options):
        with closing(start(options.token, on_disowned=options.on_disowned)) as agent:
            identities.append(Agent.objects.get().identity)
            if len(identities) == 2:
                raise InterruptedError  # nothing else ends the pod's loop
            api.delete("/nodes/n1")
            agent.check_in()
            yield

    with pytest.raises(InterruptedError):
        pod.stay_joined(Options(tmp_path / "first", url, name="n1"), file, running)
    assert len(set(identities)) == 2


def test_a_revoked_node_stays_out_until_it_is_readmitted(pods, start, api, clock):
    start(pods.token())
    api.post("/nodes/n1/revoke", {})
    clock(seconds=11)
    assert "Have an operator readmit it" in refusal(start, pods.token())
    api.post("/nodes/n1/readmit", {})
    start(pods.token(), disk="new")
    assert api.post("/nodes/n1/poll")["state"] == "ready"


def test_a_pod_cannot_take_the_name_of_a_node_outside_its_cluster(pods, start, api):
    api.add_node("n1")
    assert "not of the mirror prod" in refusal(start, pods.token("n1"))
    start(f"{api.token.rpartition('.')[0]}.{authority().pin}", name="N2")
    assert "N2 already, with another agent" in refusal(start, pods.token("n2"), name="n2")


def test_two_clusters_may_each_have_a_node_of_one_name(pods, start, api):
    start(pods.token())
    with api_server() as second:
        others = Pods(second, api, "test")
        for_prod = others.token(audience=f"gpuledger/prod/{authority().pin}")
        assert "token was not accepted" in refusal(start, for_prod)
        start(others.token(), disk="second", machine="b")
    clusters = dict(Agent.objects.values_list("node", "cluster"))
    assert clusters == {"n1": "prod", "n1.test": "test"}


def test_a_node_retires_once_it_is_silent_and_has_left_its_cluster(pods, start, api, clock):
    for name, machine in ("gone", "a"), ("down", "b"), ("answering", "c"):
        agent = start(pods.token(name), name, name, machine)
        api.post(f"/nodes/{name}/poll")
        if name != "answering":
            agent.close()
            api.post(f"/nodes/{name}/poll", status=409)
        if name != "down":
            pods.kubernetes.delete("Node", name)
    retire_departed_nodes()
    assert states() == {"gone": "retired", "down": "stale", "answering": "ready"}
    assert "prod no longer has the node gone" in Event.objects.get(kind="node.retired").reason
    hardware_findings.sweep()
    assert api.items("/findings") == []
    clock(seconds=SETTLING.total_seconds())
    hardware_findings.sweep()
    assert [each["node"] for each in api.items("/findings")] == ["down"]


def test_a_silent_node_that_has_work_is_reported_at_once(pods, start, api):
    agent = start(pods.token())
    api.post("/nodes/n1/poll")
    api.post("/jobs", {"name": "train", "gpus": 1})
    agent.close()
    api.post("/nodes/n1/poll", status=409)
    assert [each["severity"] for each in api.items("/findings")] == ["critical"]


def test_a_node_follows_its_chart_to_a_mirror_that_is_added_later(pods, start, api):
    start(pods.token()).close()
    api.delete("/mirrors/prod")
    token, owed = pods.token(audience=f"gpuledger/east/{authority().pin}"), []
    start(token, on_carrying_on=owed.append)
    Pods(pods.kubernetes, api, "east")
    [confirm] = owed
    confirm(token)
    api.post("/mirrors/east/sync")
    assert list(Node.objects.values_list("name", "mirror", "agent__cluster")) == [
        ("n1", "east", "east")
    ]


def test_in_an_outage_no_node_retires_and_a_joined_pod_restarts(pods, start, api):
    token, newcomer = pods.token(), pods.token("n2")
    start(token).close()
    pods.kubernetes.delete("Node", "n1")
    pods.kubernetes.stop()
    retire_departed_nodes()
    assert states() == {"n1": "stale"}
    assert "could not be reached" in refusal(start, newcomer, name="n2")
    start(token)
    assert api.post("/nodes/n1/poll")["state"] == "ready"
