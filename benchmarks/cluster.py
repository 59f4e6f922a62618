"""A private cluster on loopback: the proxy and the ingress on its head, and nodes for replicas."""

import random
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from exserve.deployments.local import DirectIngress, start_local_ray
from exserve.naming import DEFAULT_APP_NAME, INGRESS_NAME, deployment_name
from exserve.status import ReplicaStatus

HOST = "127.0.0.1"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_WORKER = {"num_cpus": 0, "resources": {"slot": 1}}
"""The `ray_actor_options` that give each of a model's replicas a node."""

_TIMEOUT_S = 60
_REPLICA = f"ServeReplica:{DEFAULT_APP_NAME}:"
_KINDS_BY_TITLE = {
    "ray::ProxyActor": "Proxy",
    f"ray::{_REPLICA}{INGRESS_NAME}": "Ingress",
    f"ray::{_REPLICA}": "Replica",
    "benchmarks.paced": "Engine",
    "ray::ServeController": "Controller",
}
KINDS = tuple(_KINDS_BY_TITLE.values())

_WORDS = "the owl and a cat went to sea in one old green boat with some bread for their long night"


def words(rng: random.Random, count: int) -> str:
    """Each is one token of `TOKENIZER`."""
    return " ".join(rng.choices(_WORDS.split(), k=count))


def free_port() -> int:
    """From below the range that the kernel hands out, so that it stays free until it is used.

    An abstract socket marks it as given out until this process ends, even if nothing listens on it.
    """
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with suppress(OSError), socket.create_server((HOST, port)):
            with socket.socket(socket.AF_UNIX) as claim:
                claim.bind(f"\0exserve free_port {port}")
                claim.detach()
            return port


@dataclass(frozen=True)
class Cluster:
    port: int
    processes: Mapping[str, list[psutil.Process]]
    """By kind."""

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def statuses(self, model: str) -> list[ReplicaStatus]:
        from ray import serve

        handle = serve.get_deployment_handle(deployment_name(model), DEFAULT_APP_NAME)
        return handle.broadcast("status").results(timeout_s=_TIMEOUT_S)

    def count_calls(self) -> int:
        """Those that Serve has open in ingress and model replicas."""
        import ray

        names: list[Any] = ray.util.list_named_actors(all_namespaces=True)
        actors = [ray.get_actor(**each) for each in names if "SERVE_REPLICA" in each["name"]]
        counts = [actor.get_num_ongoing_requests.remote() for actor in actors]
        return sum(ray.get(counts, timeout=_TIMEOUT_S))

    def count_connections(self) -> int:
        """Those of clients that the proxy still holds."""
        (proxy,) = self.processes["Proxy"]
        sockets = proxy.net_connections("tcp")
        return sum(1 for each in sockets if each.raddr and each.laddr[1:] == (self.port,))


@contextmanager
def start_cluster(
    models: Mapping[str, Any], ingress: Mapping[str, Any], direct_ingress: bool = False
) -> Iterator[Cluster]:
    direct = DirectIngress(DEFAULT_APP_NAME, HOST, free_port()) if direct_ingress else None
    start_local_ray(direct=direct)
    import ray
    from ray import serve

    from benchmarks.nodes import WorkerNode
    from exserve.deployments.app import build

    with ExitStack() as stack:
        stack.callback(ray.shutdown, wait_for_processes=True)
        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": HOST, "port": port})
        for _ in range(sum(map(_count_nodes, models.values()))):
            stack.enter_context(WorkerNode(slot=1))
        serve.run(build({"models": models, "ingress": ingress}), name=DEFAULT_APP_NAME)
        yield Cluster(direct.port if direct else port, _find_processes())


def _count_nodes(model: Mapping[str, Any]) -> int:
    is_on_workers = "slot" in model["ray_actor_options"].get("resources", {})
    return int(model.get("replicas", 1)) if is_on_workers else 0


def _find_processes() -> dict[str, list[psutil.Process]]:
    found: dict[str, list[psutil.Process]] = {kind: [] for kind in KINDS}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            if kinds := [kind for part, kind in _KINDS_BY_TITLE.items() if part in title]:
                found[kinds[0]].append(process)
    if missing := [kind for kind in KINDS if not found[kind]]:
        raise RuntimeError(f"found no process for: {', '.join(missing)}")
    return found
