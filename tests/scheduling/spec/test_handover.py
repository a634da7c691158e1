"""The guard, the refusals and the pinning, on JSON that no Nomad has tidied."""

import json

import pytest

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from gpuledger_common.errors import Forbidden
from scheduling.placement.options import SubmitOptions
from scheduling.spec.handover import versions
from scheduling.spec.handover.differences import misreadings
from scheduling.spec.handover.guard import Allowances, check_allowed
from scheduling.spec.handover.hcl_for_nomad import parse_request
from scheduling.spec.handover.pinning import Pin, group_name, ids_template, nomad_job_id, pinned_job
from scheduling.spec.handover.prepared import prepared_from, read_written
from scheduling.spec.types import SpecError
from tests.nomad_jobs import nomad_job

NODE = NodeDescription(
    "n1", Labels("eu", "gpus"), Fingerprint(Host(0, 0, 0), (Gpu("A", "L4"), Gpu("B", "L4")))
)


def allowances(*allow, drivers=("docker", "podman")):
    return Allowances("prod", {"*": ["default"], "vision": ["lab"]}, drivers, allow)


def text_of(*, config=(), task=(), group=(), job=()):
    task = {
        "Name": "main",
        "Driver": "docker",
        "Config": {"image": "cuda", **dict(config)},
        "Resources": {"Devices": [{"Name": "nvidia/gpu"}]},
        **dict(task),
    }
    groups = [{"Name": "work", "Tasks": [task], **dict(group)}]
    return json.dumps({"ID": "train", "TaskGroups": groups, **dict(job)})


def prepare(text, allowed=None):
    return prepared_from(read_written(text, {}), text, allowed or allowances())


def pinned(text, instance=0, allowed=None):
    pins = [Pin("work", instance, {"main": [["B"]]}, "node-1", NODE, allocation="alloc-1")]
    return pinned_job(prepare(text, allowed).document, id="new", pins=pins)


def with_sidecar(**task):
    return {"group": {"Services": [{"Name": "a", "Connect": {"SidecarTask": task}}]}}


def with_template(**template):
    return {"task": {"Templates": [{"DestPath": "local/a", **template}]}}


GUARDED = {
    "privileged": [
        {"config": {"privileged": True}},
        {"config": {"privileged": "true"}},
        {"config": {"privileged": 1}},
        {"config": {"Privileged": True}},
        {"config": {"privileged": "${NOMAD_META_on}"}},
        {"config": {"security_opt": ["no-new-privileges", "seccomp=unconfined"]}},
        {"config": {"sysctl": [{"kernel.core_pattern": "a"}]}},
        {"task": {"CSIPluginConfig": {}}},
    ],
    "host_mounts": [
        {"config": {"volumes": ["/:/host"]}},
        {"config": {"volumes": ["../../..:/host"]}},
        {"config": {"volumes": ["local/../../..:/host"]}},
        {"config": {"volumes": ["local/link:/host"]}},
        {"config": {"volumes": ["${NOMAD_META_path}"]}},
        {"config": {"volumes": ["local:/a:rshared"]}},
        {"config": {"volumes": ["local:/var/run/nvidia-container-devices/all"]}},
        {"config": {"mount": {"type": "bind", "source": "/", "target": "/a"}}},
        {"config": {"mount": [[{"type": "bind", "source": "/", "target": "/a"}]]}},
        {"config": {"mounts": [{"type": "volume", "source": "theirs", "target": "/a"}]}},
        {"config": {"mount": [{"type": "tmpfs", "target": "/a", "volume_options": {}}]}},
        *(
            {"config": {"image": image}, "task": {"Driver": "podman"}}
            for image in ("oci-archive:/a.tar", 'oci:${"/"}a', "dir:../a", "docker-daemon:a")
        ),
        {"group": {"Volumes": {"a": {"Type": "host", "Source": "a"}}}},
        {"task": {"VolumeMounts": [{"Volume": "a"}]}},
    ],
    "host_namespaces": [
        *({"config": {key: "host"}} for key in ("network_mode", "pid_mode", "ipc_mode")),
        *({"config": {key: "host"}} for key in ("uts_mode", "userns_mode", "userns", "cgroupns")),
        {"config": {"network_mode": "container:theirs"}},
        {"config": {"pid_mode": "%{ if true }host%{ endif }"}},
        {"group": {"Networks": [{"Mode": "cni/macvlan"}]}},
    ],
    "cap_add": [{"config": {"cap_add": ["sys_admin"]}}],
    "devices": [
        {"config": {"devices": [{"host_path": "/dev/nvidia0"}]}},
        {"config": {"runtime": "nvidia"}, "task": {"Resources": {}}},
        {"task": {"Env": {"NVIDIA_VISIBLE_DEVICES": "all"}}},
        {"task": {"Env": {"NVIDIA_VISIBLE_DEVICES=all,": "0"}}},
        with_template(Envvars=True, EmbeddedTmpl="NVIDIA_VISIBLE_DEVICES=all"),
        with_template(Envvars=True, EmbeddedTmpl="NOMAD_ALLOC_ID=theirs"),
        with_template(**ids_template(), LeftDelim="[["),
        with_template(Envvars=True, EmbeddedTmpl="export GPULEDGER_ALLOCATION = theirs"),
    ],
    "vault": [
        {"task": {"Vault": {}}},
        {"task": {"Secrets": [{"Provider": "vault"}]}},
        {"job": {"VaultNamespace": "a"}},
    ],
    "identity": [
        {"task": {"Identity": {}}},
        {"task": {"Identity": {"Name": "default", "env": True}}},
        {"task": {"Identity": {"Name": "default", "Audience": ["vault.io"]}}},
        {"task": {"Identities": [{"Name": "aws"}]}},
        {"group": {"Services": [{"Name": "a", "Identity": {}}]}},
    ],
    "variables": [
        with_template(EmbeddedTmpl='{{ nomadVar "nomad/jobs" }}'),
        with_template(EmbeddedTmpl="[[ nomadVarList ]]", LeftDelim="[["),
        with_template(SourcePath="local/fetched"),
        {"task": {"Secrets": [{"Provider": "nomad"}]}},
    ],
    "consul": [
        with_sidecar(),
        {"task": {"Consul": {}}},
        {"group": {"Consul": {"Cluster": "default"}}},
        {"task": {"Kind": "connect-native:billing"}},
        {"group": {"Consul": {"namespace": "billing"}}},
    ],
    "driver_options": [
        {"config": {"load": "image.tar"}},
        {"config": {"logging": [{"type": "syslog"}]}},
        {"config": {"privile\u0261ed": True}},
    ],
}


@pytest.mark.parametrize(
    ("allowance", "parts"), [(name, parts) for name, cases in GUARDED.items() for parts in cases]
)
def test_a_power_is_refused_until_the_mirror_allows_that_very_one(allowance, parts):
    text = text_of(**parts)
    with pytest.raises(Forbidden, match=f"add {allowance} to the mirror's"):
        prepare(text, allowances(*GUARDED.keys() - {allowance}))
    assert prepare(text, allowances(allowance))


@pytest.mark.parametrize(
    "parts",
    [
        {"job": {"namespace": "lab"}},
        {"job": {"parentid": "billing"}},
        {"job": {"ParentId": "billing"}},
        {"group": {"volumes": {"a": {}}}},
        {"group": {"Ta\u017fks": []}},  # Go folds this letter to s
        {"group": {"Services": [{"connect": {}}]}},
        {"group": {"Services": [{"Connect": {"sidecartask": {}}}]}},
        {"group": {"Networks": [{"mode": "cni/a"}]}},
        {"task": {"driver": "raw_exec"}},
        {"task": {"vault": {}}},
        {"task": {"CONFIG": {"privileged": True}}},
        {"task": {"Secrets": [{"Provider": "nomad", "provider": "vault"}]}},
        with_template(embeddedtmpl="{{ nomadVarList }}"),
        with_sidecar(driver="raw_exec"),
    ],
)
def test_a_key_that_only_nomad_would_recognise_is_refused(parts):
    with pytest.raises(SpecError, match="unknown key"):
        prepare(text_of(**parts), allowances(*GUARDED))


def test_ordinary_settings_need_no_allowance():
    config = {
        "privileged": False,
        "cap_add": [],
        "network_mode": "bridge",
        "runtime": "nvidia",
        "shm_size": 1 << 30,
        "auth": [{"username": "a"}],
        "volumes": ["local:/etc/app:ro"],
        "mount": [{"type": "tmpfs", "target": "/scratch"}],
        "logging": [{"type": "json-file", "config": [{"max-size": "1m"}]}],
    }
    template = with_template(Envvars=True, EmbeddedTmpl='A={{ env "NOMAD_ALLOC_ID" }}')
    job = pinned(text_of(config=config, **template))
    check_allowed(job, allowances(), "")
    assert job["TaskGroups"][0]["Tasks"][0]["Config"] == {"image": "cuda", **config}


@pytest.mark.parametrize("parts", [{"task": {"Name": ".."}}, with_sidecar(Name=".")])
def test_a_task_cannot_be_named_for_a_folder_that_is_not_its_own(parts):
    with pytest.raises(Forbidden, match="a folder of its own"):
        prepare(text_of(**parts), allowances(*GUARDED))


def test_a_sidecar_is_guarded_like_any_task():
    with pytest.raises(Forbidden, match='the driver "raw_exec"'):
        prepare(text_of(**with_sidecar(Driver="raw_exec")), allowances("consul"))
    with pytest.raises(Forbidden, match=r"config\.privileged"):
        prepare(text_of(**with_sidecar(Config={"privileged": True})), allowances("consul"))


def test_another_driver_must_be_allowed_and_is_still_guarded():
    with pytest.raises(Forbidden, match='the driver "exec"'):
        prepare(text_of(task={"Driver": "exec"}))
    with_exec = allowances(drivers=["exec"])
    assert prepare(text_of(task={"Driver": "exec"}), with_exec)
    with pytest.raises(Forbidden, match=r"config\.pid_mode"):
        prepare(text_of(task={"Driver": "exec"}, config={"pid_mode": "host"}), with_exec)


@pytest.mark.parametrize("where", ["job", "envelope"])
def test_a_teams_namespace_is_closed_to_the_others(where):
    job = json.loads(text_of())
    body = job | {"Namespace": "lab"} if where == "job" else {"Job": job, "Namespace": "lab"}
    prepared = prepare(json.dumps(body))
    prepared.check(prepared.spec, "vision")
    for team in "speech", "":
        with pytest.raises(Forbidden, match='the namespace "lab"'):
            prepared.check(prepared.spec, team)


def test_a_refusal_quotes_no_value():
    with pytest.raises(Forbidden) as raised:
        prepare(text_of(config={"volumes": ["/hunter2:/a"]}, task={"Env": {"A=hunter2": ""}}))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("ParentID", {"job": {"ParentID": "billing"}}),
        ("multiregion", {"job": {"Multiregion": {}}}),
        ("parameterized", {"job": {"Payload": "YQ=="}}),
        ("Stop", {"job": {"Stop": True}}),
        ("auto_revert", {"group": {"Update": {"AutoRevert": True}}}),
        ("ephemeral_disk", {"group": {"EphemeralDisk": {"Sticky": True}}}),
        ("migrate", {"group": {"Count": 2, "Migrate": {"MaxParallel": 2}}}),
        ("not a GPU", {"task": {"Resources": {"Devices": [{"Name": "xilinx/fpga"}]}}}),
        ("0 instances", {"group": {"Count": 0}}),
        ("501 instances", {"group": {"Count": 501}}),
        ("over 4 MiB", {"group": {"Count": 500}, **with_template(EmbeddedTmpl="a" * 9000)}),
    ],
)
def test_what_would_change_is_refused_by_name(name, parts):
    with pytest.raises(SpecError, match=name):
        prepare(text_of(**parts))


@pytest.mark.parametrize("call", ['bcrypt("a", 31)', 'bcrypt /**/ ("a", 31)'])
def test_nomads_parser_is_not_asked_to_hash_a_password(call):
    with pytest.raises(SpecError, match=r"line 3: bcrypt\(\)"):
        parse_request(nomad_job("a", extra=f"meta {{ a = {call} }}"), {})
    assert parse_request(nomad_job("a", extra='meta { a = "pip install bcrypt" }'), {})


def test_a_share_is_refused():
    prepared = prepare(text_of())
    with pytest.raises(SpecError, match="A share of a GPU"):
        prepared.check(SubmitOptions(gpu_memory="10GiB").applied_to(prepared.spec), "")


def test_nothing_in_the_envelope_and_no_token_of_the_submitter_is_sent():
    job = json.loads(text_of(job={"VaultToken": "hunter2", "Region": "hunter2"}))
    envelope = {"Job": job, "SecretID": "hunter2", "PolicyOverride": True, "Region": "hunter2"}
    sent = json.dumps(pinned(json.dumps(envelope)))
    assert ("hunter2" in sent, "PolicyOverride" in sent) == (False, False)


def test_the_pins_take_the_place_of_the_jobs_own_rules():
    rule = {"Constraints": [{"LTarget": "${meta.rack}", "RTarget": "r1"}]}
    job = pinned(text_of(job=rule, group=rule, task=rule))
    [group] = job["TaskGroups"]
    assert (job["ID"], job["Name"]) == ("new", "train")
    assert (job["Datacenters"], job["NodePool"]) == (["eu"], "gpus")
    assert "meta.rack" not in json.dumps(job)
    assert [each["RTarget"] for each in group["Constraints"]] == ["node-1"]
    assert group["Tasks"][0]["Env"]["GPULEDGER_ALLOCATION"] == "alloc-1"


def test_a_task_cannot_claim_another_allocation():
    job = pinned(text_of(task={"Env": {"GPULEDGER_ALLOCATION": "alloc-theirs"}}))
    assert job["TaskGroups"][0]["Tasks"][0]["Env"]["GPULEDGER_ALLOCATION"] == "alloc-1"


def test_a_container_with_no_device_block_is_shown_no_card():
    document = prepare(text_of(task={"Resources": {}})).document
    job = pinned_job(document, id="new", pins=[Pin("work", 0, {}, "node-1", NODE)])
    assert job["TaskGroups"][0]["Tasks"][0]["Env"] == {"NVIDIA_VISIBLE_DEVICES": "void"}
    check_allowed(job, allowances(), "")


def test_services_keep_the_names_that_their_group_gave_them():
    services = {"Services": [{}, {"Name": "${BASE}-x"}, {"Name": "${JOB}-${TASKGROUP}"}]}
    [group] = pinned(text_of(group={"Count": 3, **services}, task=services), 2)["TaskGroups"]
    names = [each["Name"] for part in (group, *group["Tasks"]) for each in part["Services"]]
    assert names == [
        *("train-work", "train-work-group-x", "${JOB}-work"),
        *("train-work-main", "train-work-main-x", "${JOB}-work"),
    ]


def test_the_groups_of_instances_never_share_a_name():
    counts = {"web": 12, "web-1": 1, "web--1": 2, "web-": 2, "web-1-1": 1}
    document = {"TaskGroups": [{"Name": name, "Count": count} for name, count in counts.items()]}
    names = [group_name(document, name, at) for name in counts for at in range(counts[name])]
    assert len(set(names)) == len(names)


def test_a_jobs_name_cannot_reach_into_another_jobs_variables():
    assert nomad_job_id("billing/../api", "1f") == "gpuledger-billing-api-1f"


@pytest.mark.parametrize(
    ("build", "honours"),
    [
        *((old, False) for old in ("0.12.13", "1.3.16", "1.4.12", "1.5.8", "1.6.1:515895c7")),
        *((new, True) for new in ("1.4.13", "1.5.9+ent", "1.6.2", "1.7.0-rc.1", "1.10.0", "2.0.0")),
    ],
)
def test_which_releases_honour_a_pin(build, honours):
    assert versions.honours_pins(versions.version_in(build)) is honours


def block(left="", operand="", right="", kind="Constraints"):
    rule = {"LTarget": f"${{device.{left}}}", "Operand": operand, "RTarget": right}
    return {"Name": "nvidia/gpu", kind: [rule] if left else []}


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        ([block("attr.compute_capability", ">=", "8.0")], "missing on every card"),
        ([block("attr.driver_version", ">=", "535")], "as a number"),
        ([block("attr.driver_version", ">=", "535.1.1")], "as text"),
        ([block("ids", "=", "A", kind="Affinities")], "ignores an affinity"),
        ([block(), block("ids", "set_contains", "A")], "an earlier device block"),
        ([block("ids", "set_contains", "A"), block()], ""),
        ([block("attr.driver_version", "version", ">= 535")], ""),
        ([block("attr.memory", ">=", "16GiB"), block("ids", "!=", "A")], ""),
    ],
)
def test_only_the_rules_that_nomad_misreads_are_reported(blocks, words):
    prepared = prepare(text_of(task={"Resources": {"Devices": blocks}}))
    found = list(misreadings(prepared.document, prepared.spec))
    assert [words in each for each in found] == [True] * bool(words)
