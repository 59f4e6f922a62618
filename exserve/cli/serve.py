"""`exserve serve`: check, start, report, wait, clean up.

The main thread only waits, so a signal is heard at once at every stage, even while a download or
Ray's native code blocks. The work runs in pool threads, which live until the process exits: Ray's
processes die with the thread that started them.
"""

import contextlib
import ctypes
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from types import FrameType
from typing import NoReturn, TypeVar

import psutil

from exserve.cli.console import FAILED, Progress, exit_status, note, print_error, stderr, stdout
from exserve.cli.head_start import offer_model, start_standby
from exserve.cli.preflight import check_address, preflight
from exserve.cli.settings import Flags, Settings, is_config_file, read_target
from exserve.engine.stopwatch import startup
from exserve.errors import ConfigError, ExserveError, ModelLoadError
from exserve.naming import API_KEY_VARIABLE

_T = TypeVar("_T")

_STOPPING = "Stopping. Open streams get {:g} s to finish; Ctrl-C skips the wait."
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KILL_ROUNDS = 10


def run(
    target: str,
    flags: Flags,
    address: str | None,
    *,
    detach: bool = False,
    verbose: bool = False,
    reload: bool = False,
) -> NoReturn:
    """Serve until a signal (exit status 0) or a failure (one line on stderr)."""
    status, log_file = FAILED, None
    try:
        _interrupt_on_signals()
        _adopt_orphans()
        os.environ.pop(API_KEY_VARIABLE, None)
        if detach and address is None:
            raise ConfigError("--detach needs --address: a private Ray ends with this command")
        if flags.direct_ingress and address:
            raise ConfigError("--direct-ingress needs a private Ray: leave it or --address out")
        if reload and detach:
            raise ConfigError("--reload and --detach exclude each other: choose one")
        if reload and not is_config_file(target):
            raise ConfigError("--reload needs a config file to watch, whose name ends in .yaml")
        settings = flags.override(read_target(target))
        if verbose:
            os.environ.setdefault("RAY_SERVE_LOG_TO_STDERR", "1")
        else:
            log_file = _redirect_output()
        _serve(settings, address, detach, log_file, (Path(target), flags) if reload else None)
        status = 0
    except KeyboardInterrupt:
        status = 0
    except ExserveError as error:
        status = exit_status(error)
        print_error(error)
        if log_file and log_file.stat().st_size:
            note((f"The log is in {log_file}", "dim"))
    except Exception:
        traceback.print_exc(file=stderr.file)
        stderr.file.flush()
    finally:
        try:
            _ignore_signals()
            _silence_stderr()
            _kill_descendants()
            if log_file and not log_file.stat().st_size:
                log_file.unlink()
        finally:
            # An ordinary exit would wait for the pool's threads, which may be stuck for good.
            os._exit(status)


def _serve(
    written: Settings,
    address: str | None,
    detach: bool,
    log_file: Path | None,
    watched: tuple[Path, Flags] | None,
) -> None:
    standby = None if address else start_standby(written.app)
    startup.lap("imports")
    pool, settings = ThreadPoolExecutor(), written
    # Without a log file, Ray's lines would garble the live rows.
    progress = Progress(stdout, live=log_file is not None)
    with progress:
        if address is None:
            settings = pool.submit(preflight, settings, progress).result()
            if standby:
                offer_model(standby, settings.app)
        else:
            check_address(address)
        progress.enter("Ray", "joining" if address else "starting")

        # Only now: a private Ray's environment has to be set before Ray is imported.
        from exserve.cli.launch import Launch
        from exserve.cli.reload import Reloader
        from exserve.cli.summary import print_summary

        startup.lap("checks")
        launch = Launch(settings, address, progress, may_update=detach)
        pool.submit(launch.join_ray, verbose=log_file is None).result()
    startup.lap("Ray")
    _interrupt_on_signals()  # Ray has just put its own handler on SIGTERM.
    # A private Ray that never served is simply killed.
    should_delete = address is not None
    try:
        with progress:
            summary = _wait(pool.submit(launch.deploy), launch.check_ray)
        should_delete = not detach
        if standby:
            standby.discard()
        startup.lap("replicas")
        print(f"Command ready in {startup}", file=sys.stderr, flush=True)  # That is the log.
        print_summary(summary, log_file)
        if watched:
            reloader = Reloader(
                *watched,
                launch,
                progress,
                written=written,
                running=settings.app,
                is_private=not address,
            )
            note(f"Watching {watched[0]} for changes")
            with progress:
                _wait(pool.submit(reloader.watch), launch.check_ray)
        elif not detach:
            _wait(pool.submit(launch.watch), launch.check_ray)
        elif summary.errors:
            raise ModelLoadError(f"{', '.join(summary.errors)} failed to load; the others run")
    finally:
        if should_delete and not (launch.is_update or launch.is_ray_lost):
            seconds = max(model.drain_timeout_s for model in settings.app.models.values())
            with contextlib.suppress(OSError, SystemExit):  # The terminal or the pipe may be gone.
                note(_STOPPING.format(seconds))
            with contextlib.suppress(Exception):
                _wait(pool.submit(launch.delete), launch.check_ray, seconds)


def _wait(work: Future[_T], check: Callable[[], None], timeout_s: float = math.inf) -> _T:
    """The result of `work`, unless `check` raises first. It runs each second, and at the end."""
    deadline = time.monotonic() + timeout_s
    while True:
        wait([work], min(1, max(deadline - time.monotonic(), 0)))
        check()
        if work.done() or time.monotonic() >= deadline:
            return work.result(0)


def _redirect_output() -> Path:
    """Send all output but that of our two consoles to a log file, and return its path.

    The descriptors themselves are swapped, which catches native code and child processes too.
    """
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    prefix = time.strftime("exserve-%Y%m%d-%H%M%S-")
    log, path = tempfile.mkstemp(prefix=prefix, suffix=".log")
    for console, stream in (stdout, sys.stdout), (stderr, sys.stderr):
        stream.flush()
        console.size = console.size  # rich would go on measuring the swapped descriptors.
        copy = os.dup(stream.fileno())
        console.file = os.fdopen(copy, "w", encoding=stream.encoding, errors="backslashreplace")
        os.dup2(log, stream.fileno())
    os.close(log)
    return Path(path)


def _silence_stderr() -> None:
    """Ray's native code would complain about each process that it loses."""
    sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _interrupt_on_signals() -> None:
    """Make every request to stop raise `KeyboardInterrupt` in the main thread."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, interrupt)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _adopt_orphans() -> None:
    """Become a subreaper, so that descendants whose parents die can still be found and killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_descendants() -> None:
    """SIGKILL also ends a frozen process. Later rounds catch those born during an earlier one."""
    for _ in range(_KILL_ROUNDS):
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=2)
