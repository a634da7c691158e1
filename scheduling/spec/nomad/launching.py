"""Turns one task of a Nomad job into a Launch. Refuses what would not run as it does in Nomad."""

import re
from collections.abc import Iterator
from typing import Any

from gpuledger_agent.client.wire import VISIBLE_VARIABLE, Launch
from scheduling.spec.limits import MAX_JOB_BYTES
from scheduling.spec.nomad import api
from scheduling.spec.nomad.placement_rules import host_network_of, networks_of, ports_of
from scheduling.spec.text import quoted
from scheduling.spec.types import SpecError

_PATH = r"/[^:]*"
_VOLUME = rf"{_PATH}:{_PATH}(?::(?:ro|rw|z|Z)(?:,(?:ro|rw|z|Z))*)?"
_WORD = r"\w[\w.-]*"
# For each key of a driver's config: the runtime's option, a pattern for its values, and advice.
# None of these options can add a device or a privilege.
_VALUES = {
    "volumes": ("volume", _VOLUME, "/HOST/PATH:/PATH, then perhaps :ro"),
    "tmpfs": ("tmpfs", _PATH, "an absolute path"),
    "work_dir": ("workdir", "/.*", "an absolute path"),
    "working_dir": ("workdir", "/.*", "an absolute path"),
    "hostname": ("hostname", _WORD, "a host name"),
    "network_mode": ("network", _WORD, "host, bridge, none or a network's name"),
    "ipc_mode": ("ipc", "host|private", "host or private"),
    "shm_size": ("shm-size", "[0-9]+[bkmgBKMG]?", "a size such as 2g"),
    "pids_limit": ("pids-limit", "[0-9]+", "a number"),
    "cap_drop": ("cap-drop", _WORD, "a capability's name"),
}
_SWITCHES = {
    "readonly_rootfs": ("read-only", "true"),
    "init": ("init", "true"),
    "tty": ("tty", "true"),
    "interactive": ("interactive", "true"),
    "force_pull": ("pull", "always"),
}
_MAPS = {"labels": "label", "ulimit": "ulimit"}
_REFERENCE = re.compile(r"\$\{([\w.-]+)\}")
_NOMADS_OWN = ("NOMAD_", "attr.", "meta.", "node.", "env.", "secret.")

NANOSECONDS = 10**9
# The API fields that need a Nomad client, Consul or Vault, with the name of each block in HCL.
UNHONOURED = {
    "artifacts": "artifact",
    "cni": "cni",
    "csi_plugin_config": "csi_plugin",
    "dispatch_payload": "dispatch_payload",
    "dns": "dns",
    "identities": "identity",
    "schedule": "schedule",
    "secrets": "secret",
    "services": "service",
    "templates": "template",
    "vault": "vault",
    "volume_mounts": "volume_mount",
}
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


class _Config:
    """A task's `config`. Each key is removed when read, so that unread keys can be refused."""

    def __init__(self, written: Any, names: dict[str, str]) -> None:
        self._left, self.names = _merged(written, "config"), names
        self._room = MAX_JOB_BYTES

    def many(self, key: str) -> list[str]:
        value, what = self._left.pop(key, ""), f"config.{key}"
        items = value if isinstance(value, list) else [] if value == "" else [value]
        return [self.filled(_text(item, what), what) for item in items]

    def one(self, key: str) -> str:
        return self.filled(_text(self._left.pop(key, ""), f"config.{key}"), f"config.{key}")

    def unread(self) -> list[str]:
        asking = (key for key, value in self._left.items() if value not in (False, "false", "", []))
        return [f"config.{quoted(key)[1:-1]}" for key in asking]

    def settings(self) -> dict[str, list[str]]:
        settings: dict[str, list[str]] = {"volume": self._bind_mounts()}
        for key, (option, pattern, advice) in _VALUES.items():
            for value in self.many(key):
                settings.setdefault(option, []).append(_checked(key, value, pattern, advice))
        for key, (option, value) in _SWITCHES.items():
            if _checked(key, self.one(key) or "false", "true|false", "true or false") == "true":
                settings[option] = [value]
        for key, option in _MAPS.items():
            found = _pairs(self._left.pop(key, None), f"config.{key}")
            settings[option] = [f"{name}={self.filled(value, key)}" for name, value in found]
        return settings

    def filled(self, value: str, what: str) -> str:
        """Substitutes ${NAME}. As in Nomad, an unknown name is left for the container's shell."""

        def known(reference: re.Match[str]) -> str:
            if reference[1].startswith(_NOMADS_OWN) and reference[1] not in self.names:
                raise SpecError(
                    f"{what}: only a Nomad client knows {quoted(reference[0])}. Write its value."
                )
            found = self.names.get(reference[1], reference[0])
            self._room -= len(found)
            if self._room < 0:
                raise SpecError(f"{what}: its variables come to over {MAX_JOB_BYTES:,} bytes.")
            return found

        return _REFERENCE.sub(known, value)

    def _bind_mounts(self) -> list[str]:
        mounts = self._left.pop("mount", [])
        return [self._bind(each) for each in (mounts if isinstance(mounts, list) else [mounts])]

    def _bind(self, written: Any) -> str:
        mount = {key: self.filled(value, "config.mount") for key, value in _pairs(written, "mount")}
        source, target = mount.pop("source", ""), mount.pop("target", "")
        mode = {"true": "ro", "false": "rw"}.get(mount.pop("readonly", "false"))
        if mount != {"type": "bind"}:
            raise SpecError("config.mount: use type bind, with only source, target and readonly.")
        return _checked("mount", f"{source}:{target}:{mode}", _VOLUME, "two absolute paths")


def nomad_launch(job: api.Job, group_name: str) -> Launch:
    """Launches the named group, or else the first group that has an instance."""
    groups = [each for each in job.task_groups or () if each.count != 0]
    group = next((each for each in groups if each.name == group_name), groups[0])
    task, *others = group.tasks or []
    if others:
        raise SpecError("`gpuledger run` starts one task, and the group has several. Split it.")
    if task.driver not in ("docker", "podman"):
        raise SpecError(
            f"`gpuledger run` starts docker and podman tasks, not {quoted(task.driver or '')}. "
            "Give the command yourself, after --."
        )
    config = _Config(task.config, _names(job, group, task))
    env = _env(job, group, task, config)
    launch = Launch(
        runtime=task.driver,
        image=re.sub("^(docker|https)://", "", config.one("image")),
        entrypoint=config.many("entrypoint"),
        command=[*config.many("command"), *config.many("args")],
        env=env,
        settings=_settings(group, task, config),
    )
    if refused := [*dict.fromkeys(_unhonoured(job, group, task)), *config.unread()]:
        raise SpecError(
            f"`gpuledger run` cannot honour {', '.join(refused[:20])}. Remove that, or start the "
            "container yourself: gpuledger run JOB -- docker run ..."
        )
    return launch


def _names(job: api.Job, group: api.Group, task: api.Task) -> dict[str, str]:
    """The names that ${...} can refer to, besides the task's own variables."""
    return {
        "NOMAD_JOB_ID": job.id or job.name or "",
        "NOMAD_JOB_NAME": job.name or job.id or "",
        "NOMAD_GROUP_NAME": group.name or "",
        "NOMAD_TASK_NAME": task.name or "",
    }


def _env(job: api.Job, group: api.Group, task: api.Task, config: _Config) -> dict[str, str]:
    env: dict[str, str] = {}
    for key, value in (item for part in (job, group, task) for item in _pairs(part.meta, "meta")):
        key = re.sub(r"[^\w.]", "_", key, flags=re.ASCII)
        env[f"NOMAD_META_{key}"] = env[f"NOMAD_META_{key.upper()}"] = config.filled(value, "meta")
    config.names |= env
    for name, value in _pairs(task.env, "env"):
        if not _VARIABLE.fullmatch(name):
            raise SpecError(f"env: {quoted(name)} is not a variable's name. Rename it.")
        env[name] = config.filled(value, "env")
    env.pop(VISIBLE_VARIABLE, None)  # in Nomad too, the allocation's GPUs override it
    config.names |= env
    return env


def _settings(group: api.Group, task: api.Task, config: _Config) -> dict[str, list[str]]:
    resources = task.resources or api.Resources()
    memory = resources.memory_max_mb or resources.memory_mb or 0
    timeout = task.kill_timeout if type(task.kill_timeout) is int else 0
    settings = config.settings() | {
        "publish": [_published(group, label) for label in config.many("ports")],
        "memory": [f"{memory}m"] if memory > 0 else [],
        "user": [config.filled(_text(task.user, "user"), "user")] if task.user else [],
        "stop-signal": [_text(task.kill_signal, "kill_signal")] if task.kill_signal else [],
        "stop-timeout": [str(-(-timeout // NANOSECONDS))] if timeout > 0 else [],
    }
    return {name: values for name, values in settings.items() if values}


def _published(group: api.Group, label: str) -> str:
    port = next((each for each in ports_of(group) if each.label == label), None)
    if port is None or not port.value or host_network_of(port):
        raise SpecError(
            f"config.ports: `gpuledger run` chooses no ports or networks. Give {quoted(label)} "
            "a static port in the group's network block, with no host_network."
        )
    return f"{port.value}:{port.to if type(port.to) is int and port.to > 0 else port.value}"


def _unhonoured(job: api.Job, group: api.Group, task: api.Task) -> Iterator[str]:
    networks = networks_of(group)
    for part in (group, task, *networks):
        yield from (block for field, block in UNHONOURED.items() if getattr(part, field, None))
    if any(network.mode not in (None, "", "host") or network.hostname for network in networks):
        yield "a network's mode or hostname"
    if _attempts(task.restart_policy, _attempts(group.restart_policy, 0)):
        yield "restart (unless attempts = 0)"
    if job.periodic is not None:
        yield "periodic"
    if job.parameterized_job is not None:
        yield "parameterized"


def _attempts(policy: Any, inherited: object) -> object:
    attempts = policy.get("Attempts") if isinstance(policy, dict) else None
    return inherited if attempts is None else attempts


def _text(value: Any, what: str) -> str:
    if isinstance(value, list | dict):
        raise SpecError(f"{what}: found a list or a map. Use text here.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _pairs(value: Any, what: str) -> list[tuple[str, str]]:
    return [(key, _text(item, what)) for key, item in _merged(value, what).items()]


def _merged(value: Any, what: str) -> dict[str, Any]:
    """Merges a block into one map. Nomad's JSON writes a block as a list of maps."""
    maps = value if isinstance(value, list) else [value or {}]
    if not all(isinstance(each, dict) for each in maps):
        raise SpecError(f"{what}: found something else than a map. Write {{ name = value }}.")
    return {key: item for each in maps for key, item in each.items() if item is not None}


def _checked(key: str, value: str, pattern: str, advice: str) -> str:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise SpecError(
            f"config.{key}: `gpuledger run` cannot honour {quoted(value)}. Use {advice}."
        )
    return value
