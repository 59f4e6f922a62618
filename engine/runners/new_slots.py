"""Making new LoRA slots, with their kernels and CUDA graphs, while steps go on with the old."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.layers.lora import LoraStacks, Slots
from exserve.engine.runners.input_batch import BatchShape
from exserve.errors import ModelLoadError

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
    ) -> None:
        """shapes: of the steps with adapters. Both functions take a step that is all padding."""
        self._stacks, self._slots, self._shapes = stacks, Slots(limits, {}), shapes
        self._launch, self._capture = launch, capture
        self._graphs: dict[BatchShape, AddGraph | None] = {}
        self._compiler = ThreadPoolExecutor(1, "compiler")
        self._pieces = self._each_piece()

    def advance(self) -> Future[bool]:
        """Whether the slots are complete. Any compiling happens in another thread."""
        outcome: Future[bool] = Future()
        try:
            if compile_kernel := next(self._pieces):
                return self._compiler.submit(_compile, compile_kernel)
            outcome.set_result(False)
        except StopIteration:
            outcome.set_result(True)
        except Exception as error:
            is_full = isinstance(error, torch.OutOfMemoryError)
            reason = "the GPU has too little memory left" if is_full else repr(error)
            outcome.set_exception(
                ModelLoadError(
                    f"cannot make slots for an adapter while the model runs ({reason}); set "
                    f"max_lora_rank to {max(self._slots.limits.ranks.values())}, which restarts it"
                )
            )
        return outcome

    def use(self) -> None:
        self._stacks.slots = self._slots
        for add in filter(None, map(self._graphs.get, self._shapes)):
            add()

    def _each_piece(self) -> Iterator[Callable[[], object] | None]:
        """After each piece, a compilation that the next one needs, if any."""
        yield from self._stacks.fill(self._slots)
        for shape in sorted(self._shapes, reverse=True):
            # Only a GPU has such shapes, and only there is Triton installed.
            from exserve.kernels.compilation import deferred_compilation

            with self._tried(), deferred_compilation() as compilations:
                self._launch(shape)
            yield from compilations.values()
            yield None
            with self._tried():
                self._graphs[shape] = self._capture(shape)
            yield None

    @contextmanager
    def _tried(self) -> Iterator[None]:
        in_force, self._stacks.slots = self._stacks.slots, self._slots
        try:
            yield
        finally:
            self._stacks.slots = in_force


def _compile(compile_kernel: Callable[[], object]) -> bool:
    """It never completes the slots."""
    compile_kernel()
    return False
