"""Making new LoRA slots, with their kernels and CUDA graphs, while steps go on with the old."""

import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.layers.lora import LoraStacks, Slots
from exserve.engine.runners.input_batch import BatchShape
from exserve.errors import ModelLoadError

ADAPTER_SLACK_BYTES = 256 * 2**20
"""For the CUDA graphs of steps with adapters."""

Compilations = list[Callable[[], object]]
AddGraph = Callable[[], None]


class NewSlots:
    """Every rank does the same pieces in the same order, so their collectives match."""

    def __init__(
        self,
        stacks: LoraStacks,
        limits: LoraLimits,
        shapes: list[BatchShape],
        launch: Callable[[BatchShape], object],
        capture: Callable[[BatchShape], AddGraph | None],
        is_parallel: bool,
    ) -> None:
        """shapes: of the steps with adapters. Both functions take a step that is all padding."""
        self._stacks, self._slots, self._shapes = stacks, Slots(limits, {}), shapes
        self._launch, self._capture = launch, capture
        self._is_parallel, self._can_recover = is_parallel, True
        self._graphs: dict[BatchShape, AddGraph | None] = {}
        self._compiler = ThreadPoolExecutor(1, "compiler")
        self._pieces = self._each_piece()

    def advance(self) -> Future[bool]:
        """Whether the slots are complete. Any compiling happens in another thread."""
        outcome: Future[bool] = Future()
        try:
            if compilations := next(self._pieces):
                return self._compiler.submit(_compile, compilations)
            outcome.set_result(False)
        except StopIteration:
            outcome.set_result(True)
        except Exception as error:
            if not self._can_recover:
                raise
            is_full = isinstance(error, torch.OutOfMemoryError)
            reason = "the GPU has too little memory left" if is_full else str(error)
            outcome.set_exception(
                ModelLoadError(
                    f"cannot make slots for an adapter while the model runs ({reason}); set "
                    f"max_lora_rank to {max(self._slots.limits.ranks.values())}, which restarts it"
                )
            )
        return outcome

    def end(self, has_succeeded: bool) -> None:
        self._pieces.close()  # Or it would keep unused slots until a collection.
        if has_succeeded:
            self._stacks.slots = self._slots
            for add in filter(None, map(self._graphs.get, self._shapes)):
                add()

    def _each_piece(self) -> Generator[Compilations, None, None]:
        """After each piece, what the next one needs compiled."""
        if self._stacks.num_bytes(self._slots.limits) > spare_bytes(self._stacks.device):
            raise torch.OutOfMemoryError
        for _ in self._stacks.fill(self._slots):
            yield []
        self._can_recover = not self._is_parallel  # A step that fails leaves ranks out of step.
        for shape in sorted(self._shapes, reverse=True):
            # Only a GPU has such shapes, and only there is Triton installed.
            from exserve.kernels.compilation import deferred_compilation

            with self._tried(), deferred_compilation() as compilations:
                self._launch(shape)
            yield list(compilations.values())  # One piece, since ranks may lack different kernels.
            with self._tried():
                self._graphs[shape] = self._capture(shape)
            yield []

    @contextmanager
    def _tried(self) -> Iterator[None]:
        in_force, self._stacks.slots = self._stacks.slots, self._slots
        try:
            yield
        finally:
            self._stacks.slots = in_force


def spare_bytes(device: torch.device) -> float:
    """Without the blocks in torch's cache, which long steps need."""
    if device.type == "cpu":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] - ADAPTER_SLACK_BYTES


def _compile(compilations: Compilations) -> bool:
    """It never completes the slots."""
    for compile_kernel in compilations:
        compile_kernel()
    return False
