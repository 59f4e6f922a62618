"""The messages between a replica and its engine process, and how they are framed.

The replica sends `LoadModel`, and the engine answers `Ready` or `Failed`, perhaps after
`WarmingUp`. From then on the replica sends requests and adapters to add and to remove, and the
engine sends one `EngineCoreOutputs` a step, or a heartbeat when idle.
"""

import pickle
import struct
from dataclasses import dataclass
from typing import Any

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.types import EngineCoreOutput, EngineCoreRequest, SchedulerStats

HEADER = struct.Struct("<Q")
"""The length of the pickle that follows."""


@dataclass(frozen=True)
class LoadModel:
    checkpoint: Checkpoint
    """As its files have it. To parse them itself, the engine would import for seconds longer."""
    config: ModelConfig
    vocabulary: tuple[bytes, ...]
    """Each token's bytes. Ids beyond these are never sampled."""
    draft: Checkpoint | None = None
    adapters: tuple[LoraAdapter, ...] = ()
    num_threads: int | None = None
    """For torch, in an engine that was started before the number was known."""


@dataclass(frozen=True)
class AddRequests:
    requests: tuple[EngineCoreRequest, ...]


@dataclass(frozen=True)
class AbortRequests:
    """Ids of requests that have ended are ignored. An aborted request gets no last output."""

    request_ids: tuple[int, ...]


@dataclass(frozen=True)
class AddAdapter:
    """One at a time: the next waits for `EngineCoreOutputs.adapter_error`."""

    number: int
    adapter: LoraAdapter
    slots: LoraLimits | None = None
    """Larger ones to make first, if it does not fit the engine's."""


@dataclass(frozen=True)
class RemoveAdapter:
    """The requests that were sent before this finish on it."""

    number: int


@dataclass(frozen=True)
class WarmingUp:
    """The weights are loaded, and kernels are being compiled. `Ready` or `Failed` follows."""


@dataclass(frozen=True)
class Ready:
    device: str
    kernels: str
    context_len: int
    page_size: int
    num_pages: int
    max_batch_size: int
    num_host_pages: int = 0
    why_no_images: str | None = None


@dataclass(frozen=True)
class Failed:
    """The model could not be loaded, or a rank was lost. `reason` is one line for its user."""

    reason: str


@dataclass(frozen=True)
class EngineCoreOutputs:
    outputs: list[EngineCoreOutput]
    stats: SchedulerStats
    adapter_error: str | None = None
    """Once for each `AddAdapter`: why it failed, or empty if the adapter can be used."""

    def __reduce__(self) -> tuple[object, ...]:
        """Plain tuples pickle several times faster than named ones."""
        return _unpickle_outputs, (list(map(tuple, self.outputs)), self.stats, self.adapter_error)


def _unpickle_outputs(
    outputs: list[tuple[Any, ...]], stats: SchedulerStats, adapter_error: str | None
) -> EngineCoreOutputs:
    return EngineCoreOutputs(list(map(EngineCoreOutput._make, outputs)), stats, adapter_error)


Command = AddRequests | AbortRequests | AddAdapter | RemoveAdapter
Message = LoadModel | Command | WarmingUp | Ready | Failed | EngineCoreOutputs


def frame(message: Message) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
