"""Finding the kernels that a step would have to compile, so that another thread can do that."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

from triton import JITFunction

from exserve.kernels.hopper.nvrtc import Kernel


@contextmanager
def deferred_compilation() -> Iterator[dict[Hashable, Callable[[], object]]]:
    """Skips this thread's launches of kernels that are not loaded, so results are undefined.

    It collects a compilation for each such kernel, which any thread may run afterwards.
    """
    compilations: dict[Hashable, Callable[[], object]] = {}
    # Triton's public hook writes a kernel's constants as JSON, which not all of ours are.
    do_compile, thread = JITFunction._do_compile, get_ident()

    def defer(function: JITFunction, key: Hashable, *arguments: Any, **options: Any) -> Any:
        compile_it = partial(do_compile, function, key, *arguments, **options)
        if get_ident() != thread:  # A vision tower's.
            return compile_it()
        compilations[function, key] = compile_it
        return None

    JITFunction._do_compile, Kernel.deferred = defer, compilations
    try:
        yield compilations
    finally:
        JITFunction._do_compile, Kernel.deferred = do_compile, None
