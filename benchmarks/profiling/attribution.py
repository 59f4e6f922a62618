"""From a trace of the GPU's kernels to the time that each kind of them took."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MATMULS = "Matmuls of the layers"
HEAD = "Head"
ATTENTION = "Attention"
SMALL = "Norms and other small kernels"
EXPANSION = "Weight expansion"
SAMPLING = "Sampling and copies"
IDLE = "Idle"
KINDS = (MATMULS, HEAD, ATTENTION, SMALL, EXPANSION, SAMPLING, IDLE)

_PATTERNS = {
    MATMULS: r"nvjet|gemm|gemv",
    ATTENTION: r"^_decode|^_merge|^_?prefill|^_(attend|fold)_segments|flash",
    EXPANSION: r"^_dequantize|^(_fp8)?_expand$|reconstruct",
    SAMPLING: r"^_sample|^Memcpy",
}


class KernelSpan(NamedTuple):
    name: str
    start_s: float
    end_s: float


def attribute(events: Iterable[KernelSpan], num_steps: int) -> dict[str, dict[str, float]]:
    """Seconds per step, by kind and then by kernel.

    A kernel may start early and wait for its inputs, so durations overlap. Each kernel is charged
    the time from the end of the one before to its own end, less any gap in which neither ran.
    """
    ordered = sorted(events, key=lambda event: event.end_s)
    times: dict[str, dict[str, float]] = {kind: defaultdict(float) for kind in KINDS}
    last_end_s = ordered[0].start_s if ordered else 0
    for event, kind in zip(ordered, _kinds([event.name for event in ordered]), strict=True):
        if event.start_s > last_end_s:
            times[IDLE][f"before {event.name}"] += (event.start_s - last_end_s) / num_steps
        times[kind][event.name] += (event.end_s - max(event.start_s, last_end_s)) / num_steps
        last_end_s = event.end_s
    return {kind: dict(kernels) for kind, kernels in times.items()}


def _kinds(names: Sequence[str]) -> list[str]:
    """The last matmul before sampling is the head, and whatever follows it counts as sampling."""
    kinds = []
    is_after_head = False
    for name in reversed(names):
        kind = next((kind for kind, text in _PATTERNS.items() if re.search(text, name)), SMALL)
        is_after_head |= name.startswith("_sample")
        if is_after_head:
            is_after_head = kind != MATMULS
            kind = SAMPLING if is_after_head else HEAD
        kinds.append(kind)
    return kinds[::-1]
