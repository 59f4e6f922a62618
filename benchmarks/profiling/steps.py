"""Timing and tracing the engine core's real steps."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.profiling.attribution import KernelSpan, attribute
from benchmarks.subjects.engine import Engine
from benchmarks.workload import Workload

_NUM_WARM_UPS = 3
_NUM_TIMED = 12
_NUM_TRACED = 5
_NUM_STEPS = _NUM_WARM_UPS + _NUM_TIMED + 2 * _NUM_TRACED
# The first stream keeps decoding for as long as the others prefill.
_OUTPUT_LEN = 2048


@dataclass(frozen=True)
class Step:
    num_streams: int
    context_len: int
    """The streams' mean, halfway through the measurement."""
    step_s: float
    """Outside the profiler, which slows launches and so widens idle gaps."""
    host_s: float
    """The host's own work, which overlaps the GPU's."""
    kernels_s: dict[str, dict[str, float]]


class Steps:
    def __init__(self, engine: Engine, vocab_size: int, device: torch.device) -> None:
        self._engine = engine
        self._vocab_size = vocab_size
        self._is_gpu = device.type == "cuda"
        self._rng = random.Random(0)

    def decode(self, num_streams: int, context_len: int) -> Step:
        workload = Workload(num_streams, context_len - _NUM_STEPS // 2, _OUTPUT_LEN)
        for number, stream in enumerate(workload.sample(self._rng, self._vocab_size)):
            self._engine.submit(number, stream)
        num_tokens = 0
        while len(outputs := self._engine.step()) < num_streams:
            num_tokens += len(outputs)
            if self._engine.is_idle:
                raise RuntimeError(f"{workload} never all decoded in one step")
        return self._measure(
            num_streams, context_len + num_tokens // num_streams, self._engine.step
        )

    def prefill(self, prompt_len: int) -> Step:
        streams = Workload(_NUM_STEPS, prompt_len, 1).sample(self._rng, self._vocab_size)

        def advance() -> None:
            while not self._engine.is_idle:
                self._engine.step()
            self._engine.submit(0, streams.pop())
            self._engine.step()

        return self._measure(1, prompt_len, advance)

    def _measure(self, num_streams: int, context_len: int, advance: Callable[[], object]) -> Step:
        step_times = [_time(advance) for _ in range(_NUM_WARM_UPS + _NUM_TIMED)][_NUM_WARM_UPS:]
        host_times = []
        for _ in range(_NUM_TRACED):
            if self._is_gpu:
                torch.cuda.synchronize()  # So the step has nothing to wait for.
            host_times.append(_time(advance))
        events = _trace(advance) if self._is_gpu else []
        self._engine.reset()
        return Step(
            num_streams,
            context_len,
            statistics.median(step_times),
            statistics.median(host_times),
            attribute(events, _NUM_TRACED),
        )


def _time(advance: Callable[[], object]) -> float:
    began = time.perf_counter()
    advance()
    return time.perf_counter() - began


def _trace(advance: Callable[[], object]) -> list[KernelSpan]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_NUM_TRACED):
            advance()
        torch.cuda.synchronize()
    return [
        KernelSpan(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
        for event in profiler.events() or ()
        if event.device_type.name == "CUDA"
    ]
