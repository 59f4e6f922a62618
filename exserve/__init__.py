"""An LLM server on Ray Serve for EXL3, EXL2, GPTQ, AWQ, FP8 and plain models."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from exserve.errors import (
    ConfigError,
    DeadEndError,
    DeadlineError,
    ExserveError,
    GenerationError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
)
from exserve.outputs import Choice, Chunk, Completion, Echo, Logprob, Timings, ToolCall, Usage
from exserve.status import ReplicaStatus

if TYPE_CHECKING:
    from exserve.client.client import Client, connect
    from exserve.config import ModelConfig
    from exserve.deployments.replica.deployment import ModelReplica
    from exserve.llm import LLM
    from exserve.request import Request

# In a checkout, `deployments`, `engine` and `kernels` lie beside this package, not inside it.
_root = Path(__file__).parent.parent
if not (Path(__file__).parent / "engine").is_dir():
    __path__.append(str(_root))

__all__ = [
    "LLM",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "ConfigError",
    "DeadEndError",
    "DeadlineError",
    "Echo",
    "ExserveError",
    "GenerationError",
    "InvalidRequestError",
    "Logprob",
    "ModelConfig",
    "ModelLoadError",
    "ModelNotFoundError",
    "ModelReplica",
    "OverloadedError",
    "ReplicaStatus",
    "Request",
    "Timings",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "connect",
]

# These import pydantic, which is slow, or Ray, which also reads its environment variables at once.
_LAZY = {
    "Client": "exserve.client.client",
    "LLM": "exserve.llm",
    "ModelConfig": "exserve.config",
    "ModelReplica": "exserve.deployments.replica.deployment",
    "Request": "exserve.request",
    "connect": "exserve.client.client",
}


def __getattr__(name: str) -> object:
    if name in ("config", "request", "validation"):
        return import_module(f"exserve.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'exserve' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
