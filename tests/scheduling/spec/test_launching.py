import json

import pytest

from gpuledger_agent.client.run.containers import command_of_job
from gpuledger_agent.client.wire import Launch
from scheduling.spec.launching import read_launch
from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError


def launch(text):
    return read_launch(read_job(text), text, {}, "")


def hcl(config="", task="", group="", job="", image="cuda", driver="docker"):
    return f"""job "j" {{
      {job}
      group "g" {{
        {group}
        task "t" {{
          driver = "{driver}"
          config {{
            image = "{image}"
            {config}
          }}
          {task}
        }}
      }}
    }}"""


def test_every_setting_that_is_honoured_is_one_that_the_client_allows():
    config = """
        entrypoint = ["/bin/tini", "--"]
        command = "python"
        args = ["${NOMAD_META_run}", "${NOMAD_TASK_NAME}", "${HOME}", 3]
        volumes = ["/data:/data:ro"]
        mount {
          type = "bind"
          source = "/a"
          target = "/b"
        }
        labels { team = "vision" }
        ulimit = { memlock = -1 }
        ports = ["http"]
        tmpfs = ["/scratch"]
        cap_drop = ["ALL"]
        work_dir = "/data"
        hostname = "box"
        network_mode = "host"
        ipc_mode = "host"
        shm_size = 1024
        pids_limit = 99
        readonly_rootfs = true
        init = true
        tty = true
        interactive = true
        force_pull = true
        privileged = false"""
    task = """
        user = "nobody"
        kill_signal = "SIGINT"
        kill_timeout = "1m"
        env = { A = 1, NVIDIA_VISIBLE_DEVICES = "all" }
        resources { memory = 512 }"""
    group = 'network {\nport "http" {\nstatic = 80\nto = 8000\n}\n}'
    found = launch(hcl(config, task, group, 'meta { run = "7" }'))
    assert found.env == {"A": "1", "NOMAD_META_run": "7", "NOMAD_META_RUN": "7"}
    expected = """docker run --rm=true --entrypoint=/bin/tini
        --volume=/a:/b:rw --volume=/data:/data:ro
        --tmpfs=/scratch --workdir=/data --hostname=box --network=host --ipc=host --shm-size=1024
        --pids-limit=99 --cap-drop=ALL --read-only=true --init=true --tty=true --interactive=true
        --pull=always --label=team=vision --ulimit=memlock=-1 --publish=80:8000 --memory=512m
        --user=nobody --stop-signal=SIGINT --stop-timeout=60 -- cuda -- python 7 t ${HOME} 3"""
    assert command_of_job(found, "docker").words([]) == expected.split()


def test_nomads_json_launches_like_its_hcl():
    config = {"image": "docker://cuda", "labels": [{"a": "b"}], "init": True, "args": ["x"]}
    task = {"Name": "t", "Driver": "docker", "Config": config, "Env": None, "Templates": None}
    text = json.dumps({"Job": {"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}})
    assert launch(text) == launch(hcl('labels { a = "b" }\ninit = true\nargs = ["x"]'))


def test_a_short_jobs_command_is_split_and_never_given_to_a_shell():
    text = json.dumps({"name": "x", "image": "cuda", "command": "python -c 'a; b' > c"})
    assert launch(text) == Launch(image="cuda", command=["python", "-c", "a; b", ">", "c"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (hcl(image="--privileged"), "not an image's name"),
        (hcl(image=""), "not an image's name"),
        (hcl(driver="exec"), "docker and podman tasks"),
        (hcl('privileged = true\ndevices = ["/dev/nvidia0"]'), "config.privileged, config.devices"),
        (hcl('volumes = ["local/x:/x"]'), "/HOST/PATH"),
        (hcl('network_mode = "container:other"'), "config.network_mode"),
        (hcl('args = ["${NOMAD_PORT_http}"]'), "only a Nomad client knows"),
        (hcl("args = [[1]]"), "config.args: found a list"),
        (hcl("labels = 3"), "config.labels"),
        (hcl('ports = ["http"]', group='network {\nport "http" {}\n}'), "static port"),
        (hcl(task='env = { "A=B" = "c" }'), "not a variable's name"),
        (hcl(task='env { A = file("x") }'), "line 11"),
        (hcl(task='template {\ndata = file("x")\n}\nartifact {}'), "artifact, template"),
        (hcl(group="restart { attempts = 2 }"), "restart"),
        (hcl(group='network { mode = "bridge" }'), "mode"),
        (hcl(job="vault {}"), "vault"),
        (hcl(job="periodic {}"), "periodic"),
        (hcl(f'args = ["{"${A}" * 999}"]', f'env {{ A = "{"a" * 9999}" }}'), "come to over"),
        ('{"runtime_constraints": {}}', "Arvados"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_honoured_is_named(text, cause):
    with pytest.raises(SpecError, match=cause):
        launch(text)
