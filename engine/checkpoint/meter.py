"""The bytes of a download. The hub's client tells them only to its progress bars."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm

OnBytes = Callable[[int, int], object]
"""Takes the bytes that have arrived, and those of the whole download."""


def silent_bar(on_bytes: OnBytes, num_expected: int) -> type[Any]:
    """A `tqdm_class` that draws nothing.

    The client has a bar for files, one for bytes received and one for bytes written. Their totals
    grow as each file begins, hence `num_expected`.
    """
    most = 0

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self._counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            nonlocal most
            if self._counts_bytes:
                with self.get_lock():
                    self.n += n or 0
                    most = max(most, int(self.n))
                    on_bytes(most, max(most, num_expected or self.total or 0))

    return Bar
