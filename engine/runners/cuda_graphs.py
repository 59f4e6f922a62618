"""Short steps as CUDA graphs: one replay in place of hundreds of launches."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Generic, TypeVar

import torch

from exserve.engine.layers.base import ForwardBatch
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.input_batch import BatchShape, InputBatch

_T = TypeVar("_T")

DECODE_SIZES = (1, 2, 3, 4, 8, 12, 16, 24)
MIXED_SIZES = (16, 32, 64, 128, 256, 384, 512)
LONG_MIXED_ROWS = 64
MAX_PREFILLS = 8


def graph_shapes(
    limits: EngineLimits, with_prefills: bool, with_adapters: bool = False
) -> list[BatchShape]:
    """The shapes worth capturing, each before any larger one that would hold the same batch."""
    most_rows = limits.max_batch_size
    sizes = [size for size in (*DECODE_SIZES, *range(32, most_rows, 16)) if size < most_rows]
    shapes = [BatchShape(size, size, size, 0) for size in (*sizes, most_rows)]
    for size in MIXED_SIZES if with_prefills else ():
        if size <= most_rows + limits.chunk_size:
            num_rows = min(size, most_rows)
            # Attention splits the keys of few decodes, so few and many get a graph each.
            for num_decodes in sorted({min(num_rows, 8), num_rows}):
                shapes.append(BatchShape(size, num_rows, num_decodes, MAX_PREFILLS))
    num_rows = min(most_rows, LONG_MIXED_ROWS)
    for size in limits.long_graph_sizes if with_prefills else ():
        shapes.append(BatchShape(size, num_rows, num_rows, MAX_PREFILLS))
    if with_adapters:  # Graphs of their own, so that steps without an adapter pay for none.
        shapes += [shape._replace(has_adapters=True) for shape in shapes]
    return shapes


class GraphPool:
    """Captures graphs that share their memory, so a replay may overwrite any other's result.

    Unlike `torch.cuda.graph`, it empties the allocator's cache once and not for every graph.
    """

    def __init__(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._is_empty = True

    def capture(self, launch: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        """Returns the replay, and the result that it overwrites. Capture the largest first."""
        launch()  # Compiling and tuning cannot be captured.
        torch.cuda.synchronize()
        if self._is_empty:
            torch.cuda.empty_cache()
            self._is_empty = False
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), _without_collections():
            # A vision tower may allocate memory meanwhile, in a thread of its own.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                return graph.replay, launch()
            finally:
                graph.capture_end()


@contextmanager
def _without_collections() -> Iterator[None]:
    """One could destroy a dropped engine's graphs, which would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphs(Generic[_T]):
    """The forward pass, captured at a range of shapes."""

    def __init__(
        self,
        forward: Callable[[ForwardBatch], _T],
        inputs: InputBatch,
        shapes: Sequence[BatchShape],
    ) -> None:
        """It does not keep `forward`, whose runner would then be freed only by a collection."""
        self._inputs = inputs
        self._replays: dict[BatchShape, Callable[[], None]] = {}
        self.results: dict[BatchShape, _T] = {}
        captured = {shape: self.capture(forward, shape) for shape in sorted(shapes, reverse=True)}
        for shape in shapes:
            self.add(shape, *captured[shape])

    @cached_property
    def pool(self) -> GraphPool:
        return GraphPool()

    def capture(
        self, forward: Callable[[ForwardBatch], _T], shape: BatchShape
    ) -> tuple[Callable[[], None], _T]:
        """It overwrites the inputs, and no step uses it until it is added."""
        return self.pool.capture(partial(forward, self._inputs.write([], shape)))

    def add(self, shape: BatchShape, replay: Callable[[], None], result: _T) -> None:
        """In the order of `graph_shapes`, or in place of that shape's graph."""
        self._replays[shape], self.results[shape] = replay, result

    def fit(self, needed: BatchShape) -> BatchShape | None:
        """The smallest captured shape that holds a batch, if any does."""
        return next((shape for shape in self._replays if shape.holds(needed)), None)

    def replay(self, shape: BatchShape) -> _T:
        """Run on the inputs last written in this shape. The next replay overwrites the result."""
        self._replays[shape]()
        return self.results[shape]
