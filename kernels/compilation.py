"""Finding the kernels that a step would have to compile, so that another thread can do that."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from triton import JITFunction

from exserve.kernels.hopper.nvrtc import Kernel


@contextmanager
def deferred_compilation() -> Iterator[dict[Hashable, Callable[[], object]]]:
    """Skips each launch whose kernel is not loaded yet, so results are undefined.

    It collects a compilation for each such kernel, which any thread may run afterwards.
    """
    compilations: dict[Hashable, Callable[[], object]] = {}
    # Triton's public hook writes a kernel's constants as JSON, which not all of ours are.
    do_compile = JITFunction._do_compile

    def defer(function: JITFunction, key: Hashable, *arguments: Any) -> None:
        compilations[function, key] = partial(do_compile, function, key, *arguments)

    JITFunction._do_compile, Kernel.deferred = defer, compilations
    try:
        yield compilations
    finally:
        JITFunction._do_compile, Kernel.deferred = do_compile, None
