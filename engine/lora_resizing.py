"""Giving a running model larger LoRA slots, in short pieces of work between its steps."""

import time
from concurrent.futures import Future
from typing import Any

from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.runners.base import Runner
from exserve.engine.scheduling.scheduler import Scheduler

TURN_S = 0.01
"""No further piece starts after this, until a step has run."""
PAUSE_RATIO, MAX_PAUSE_S = 4, 0.25
"""After a turn, running sequences have the engine to themselves for so many times as long."""


class SlotResizing:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, limits: LoraLimits, after: Future[Any]
    ) -> None:
        """It begins once `after` has succeeded. If anything fails, the old slots stay."""
        self.outcome: Future[None] = Future()
        self._runner, self._scheduler, self._limits = runner, scheduler, limits
        self._after = self._piece = after
        self._due_at = 0.0

    def take_turn(self, has_sequences: bool) -> None:
        began = time.monotonic()
        if has_sequences and began < self._due_at:
            return
        while self._piece.done() and not self.outcome.done() and time.monotonic() < began + TURN_S:
            self._advance()
        ended = time.monotonic()
        self._due_at = ended + min(PAUSE_RATIO * (ended - began), MAX_PAUSE_S)

    def _advance(self) -> None:
        if error := self._piece.exception():
            self._runner.end_resizing(has_succeeded=False)
            self.outcome.set_exception(error)
        elif self._piece is self._after or not self._piece.result():
            self._piece = self._runner.resize_slots(self._limits)
        else:
            self._runner.end_resizing(has_succeeded=True)
            self._scheduler.resize_lora_slots(self._limits.num_slots)
            self.outcome.set_result(None)
