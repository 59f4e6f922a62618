"""Where `exserve serve` puts what Ray, its workers and other libraries have to say."""

import os
import sys
import tempfile
import time
from pathlib import Path

from exserve.cli import terminal


def divert_to_file() -> Path:
    """From now on, only the consoles of `terminal` reach the user. Return the file for the rest.

    The descriptors themselves are swapped, which catches native code and child processes too.
    """
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    prefix = time.strftime("exserve-%Y%m%d-%H%M%S-")
    log, path = tempfile.mkstemp(prefix=prefix, suffix=".log")
    for console, stream in (terminal.stdout, sys.stdout), (terminal.stderr, sys.stderr):
        stream.flush()
        console.size = console.size  # rich would go on measuring the swapped descriptors.
        copy = os.dup(stream.fileno())
        console.file = os.fdopen(copy, "w", encoding=stream.encoding, errors="backslashreplace")
        os.dup2(log, stream.fileno())
    os.close(log)
    return Path(path)


def silence() -> None:
    """Ray's native code would complain about each process that it loses."""
    sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
