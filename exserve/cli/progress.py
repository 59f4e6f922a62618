"""What is under way: rows that move on a terminal, and through a pipe a line at each change."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from exserve.cli.terminal import note, styled

_LINE_INTERVAL_S = 5
_BAR_WIDTH = 40


@dataclass
class _Row:
    began: float
    phase: str = ""
    amount: str = ""
    share: float | None = None
    said_at: float = 0
    spinner: Spinner = field(default_factory=lambda: Spinner("line", style="green"))


class Progress:
    """Any thread may report. The rows are shown inside a `with` block."""

    def __init__(
        self,
        console: Console,
        *,
        may_move: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._console = console
        self._moves = may_move and console.is_interactive
        self._clock = clock
        self._rows: dict[str, _Row] = {}
        self._lock = threading.Lock()
        self._live = Live(
            console=console,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self._moves:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def enter(self, subject: str, phase: str) -> None:
        with self._lock:
            row = self._rows.setdefault(subject, _Row(self._clock()))
            if row.phase != phase:
                row.phase, row.amount, row.share = phase, "", None
                self._say(subject, row)

    def count(
        self, subject: str, done: int, total: int, spell: Callable[[int], str] = "{:,}".format
    ) -> None:
        with self._lock:
            if (row := self._rows.get(subject)) and total:
                row.amount, row.share = f"{spell(done)} of {spell(total)}", done / total
                if self._clock() - row.said_at >= _LINE_INTERVAL_S:
                    self._say(subject, row)

    def finish(self, subject: str, outcome: str | None = None) -> None:
        """Replace the subject's row, if it has one, with the outcome and the time that it took."""
        with self._lock:
            row = self._rows.pop(subject, None)
        if self._live.is_started:
            self._live.refresh()
        if row and outcome:
            note(outcome, (f" in {self._clock() - row.began:.1f} s", "dim"), on=self._console)

    def _say(self, subject: str, row: _Row) -> None:
        row.said_at = self._clock()
        if not self._moves:
            note(f"{subject}: {row.phase}", row.amount and f", {row.amount}", on=self._console)

    def _render(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        with self._lock:
            rows = list(self._rows.items())
        for subject, row in rows:
            elapsed = (f" {self._clock() - row.began:.0f} s", "dim")
            grid.add_row(row.spinner, styled(f"{subject}: {row.phase}", elapsed))
            if row.share is not None:
                line = Table.grid(padding=(0, 1))
                line.add_row(ProgressBar(1, row.share, width=_BAR_WIDTH), row.amount)
                grid.add_row("", line)
        return grid
