"""Running work in a process of its own, so that its GPU memory is free once it ends."""

import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")

_EXIT_TIMEOUT_S = 45


class ChildError(Exception):
    """The child failed, and has printed its traceback; or it fell silent."""


def isolated(produce: Callable[[], Iterator[T]], timeout_s: float) -> Generator[T, None, None]:
    """Yield what the picklable `produce` yields in a child, waiting `timeout_s` for each item."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send_all, args=(produce, writer))
    child.start()
    writer.close()
    try:
        while reader.poll(timeout_s):
            try:
                item = reader.recv()
            except EOFError:
                child.join(_EXIT_TIMEOUT_S)
                if child.exitcode:
                    raise ChildError(f"its process ended with status {child.exitcode}") from None
                return
            if isinstance(item, ChildError):
                raise item
            yield item
        raise ChildError(f"it gave no result for {timeout_s:g} s")
    finally:
        reader.close()
        child.terminate()
        child.join(_EXIT_TIMEOUT_S)
        child.kill()
        child.join()


def unwind_on_sigterm() -> None:
    """Let `finally` blocks stop the processes that this one has started."""

    def unwind(number: int, _: object) -> None:
        # A second one, from the parent or to the whole group, would cut those blocks short.
        signal.signal(number, lambda *_: None)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)


def _send_all(produce: Callable[[], Iterator[T]], writer: Connection) -> None:
    # Ctrl-C reaches the whole group, but the parent alone decides when this process ends.
    signal.signal(signal.SIGINT, lambda *_: None)
    unwind_on_sigterm()
    try:
        for item in produce():
            writer.send(item)
    except Exception as error:
        traceback.print_exc()
        writer.send(ChildError(f"{type(error).__name__}: {error}".partition("\n")[0]))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
