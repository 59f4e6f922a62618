"""The seconds that each phase of this process's start took, for one line of the log."""

import time


class Stopwatch:
    def __init__(self) -> None:
        # Until now the process has only been importing, so its CPU time is about its age.
        self._began = self._last = time.monotonic() - time.process_time()
        self._seconds: dict[str, float] = {}

    def lap(self, phase: str) -> None:
        """Count the time since the last call towards this phase."""
        now = time.monotonic()
        self._seconds[phase] = self._seconds.get(phase, 0) + now - self._last
        self._last = now

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in self._seconds.items())
        return f"{self._last - self._began:.1f} s ({phases})"


startup = Stopwatch()
