"""What a container may use and reach, as the engine is told it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from docker.types import LogConfig, Mount, Ulimit

from whiffletree.harness_space.sandbox import Limits
from whiffletree.rollout.sandboxes.container import Container

_OWN_PROCESSES = 8  # Init, the idle shell, and the threads with which runc starts a command.
# What package managers, `su` and servers need of root.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"]
_CAPABILITIES += ["NET_BIND_SERVICE"]
# With a link-local address of its own, a container looks for all others on its bridge, and sends
# none to the gateway and so to a cloud's metadata service. Its root cannot change routes.
_OWN_LINK_LOCAL = {"bridge": {"IPAMConfig": {"LinkLocalIPs": ["169.254.254.1"]}}}
_DOCKERS_OWN_RESOLVERS = "nameserver 8.8.8.8\nnameserver 8.8.4.4\n"


def has_network(container: Container, limits: Limits) -> bool:
    policy = {"if_asked": container.network, "unless_refused": container.network is not False}
    return bool(policy.get(limits.docker_network))


def networking_config(container: Container, limits: Limits) -> dict[str, Any] | None:
    return {"EndpointsConfig": _OWN_LINK_LOCAL} if has_network(container, limits) else None


def reachable_resolvers(resolv_conf: str) -> str:
    """Some clouds resolve names at a link-local address too."""
    kept = re.sub(r"(?m)^nameserver\s+169\.254\..*\n?", "", resolv_conf)
    if kept == resolv_conf or re.search(r"(?m)^nameserver\s", kept):
        return kept
    return _DOCKERS_OWN_RESOLVERS + kept


def cores_of(container: Container, limits: Limits, engine_cores: int) -> float:
    return min(container.cpus or limits.cpus, engine_cores)


def host_config(
    container: Container, limits: Limits, mounts: Mapping[str, Path], cores: int
) -> dict[str, Any]:
    largest_file = container.disk_bytes or limits.disk_bytes
    return {
        "init": True,
        "network_mode": "bridge" if has_network(container, limits) else "none",
        "cap_drop": ["ALL"],
        "cap_add": _CAPABILITIES,
        "security_opt": ["no-new-privileges"],
        "nano_cpus": int(cores_of(container, limits, cores) * 1e9),
        "mem_limit": limits.memory_bytes,
        "memswap_limit": limits.memory_bytes,
        "oom_score_adj": 1000,  # If the machine runs out of memory, sandboxes go first.
        "pids_limit": limits.processes + _OWN_PROCESSES,
        "ulimits": [
            Ulimit(name="fsize", soft=largest_file, hard=largest_file),
            Ulimit(name="core", soft=0, hard=0),
        ],
        "log_config": LogConfig(type="none"),
        "mounts": [
            Mount(inside, str(source.absolute()), type="bind", read_only=True)
            for inside, source in mounts.items()
        ],
    }
