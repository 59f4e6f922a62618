"""How a replica's process says what it is doing, even before Serve has constructed the replica."""

from collections.abc import Callable
from dataclasses import dataclass

from exserve.errors import UnavailableError
from exserve.status import ReplicaStatus

LAUNCHING = "starting a process"


@dataclass
class _ThisReplica:
    describe: Callable[[], ReplicaStatus | str] = lambda: LAUNCHING


this_replica = _ThisReplica()
"""A replica's process sets `describe`: to its phase while it starts, and then to its status."""


def describe(actor: object) -> ReplicaStatus | str | None:
    """To be run inside the replica's actor."""
    try:
        return this_replica.describe()
    except UnavailableError:
        return None
