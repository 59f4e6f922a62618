"""Several ways of running the same requests on one loaded model, taken in turns."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.workload import TEMPERATURE, TOP_K, TOP_P, Workload
from exserve.config import ModelConfig, SpeculationConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.core import EngineCore
from exserve.engine.loading import load_runner
from exserve.engine.runners.base import Runner
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.types import EngineCoreRequest

Round = Callable[[], float]
"""Runs once, and gives its output tokens per second."""


def load(folder: Path, speculation: SpeculationConfig | None = None) -> tuple[Runner, int]:
    """The runner and its vocabulary's size. Only its newest engine core may be used."""
    checkpoint = Checkpoint.open(folder)
    vocab_size = checkpoint.architecture.vocab_size
    config = ModelConfig(model=str(folder), speculation=speculation)
    runner = load_runner(checkpoint, config, vocab_size)
    gc.freeze()  # As in the engine process.
    return runner, vocab_size


def random_requests(
    workload: Workload, rng: random.Random, vocab_size: int
) -> list[EngineCoreRequest]:
    return [
        EngineCoreRequest(
            number,
            stream.prompt_ids,
            stream.max_tokens,
            SamplingParams(stream.seed, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P),
        )
        for number, stream in enumerate(workload.sample(rng, vocab_size))
    ]


def tokens_per_s(core: EngineCore, requests: Sequence[EngineCoreRequest]) -> float:
    """Over the wall time, prefill included. Every request must run to its `max_tokens`."""
    began, num_tokens = time.monotonic(), 0
    for request in requests:
        core.add_request(request)
    while not core.is_idle:
        for output in core.step():
            if output.error:
                raise RuntimeError(output.error)
            num_tokens += len(output.token_ids)
    if num_tokens != sum(request.max_tokens for request in requests):
        raise RuntimeError("a request ended early")
    return num_tokens / (time.monotonic() - began)


def medians(rounds: Mapping[str, Round], repeats: int) -> dict[str, float]:
    """After one more turn, as a warm-up."""
    _, *turns = ([play() for play in rounds.values()] for _ in range(repeats + 1))
    return dict(zip(rounds, map(statistics.median, zip(*turns, strict=True)), strict=True))
