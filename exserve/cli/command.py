"""The life of `exserve serve`: check, start, report, wait, clean up.

The main thread only waits, so a signal is heard at once at every stage, even while a download or
Ray's native code blocks. The work runs in pool threads, which live until the process exits: Ray's
processes die with the thread that started them.
"""

import contextlib
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from exserve.cli import chatter, processes
from exserve.cli.config_file import read_target
from exserve.cli.exits import FAILED, status_of
from exserve.cli.preflight import check_address, preflight
from exserve.cli.progress import Progress
from exserve.cli.settings import Flags, Settings
from exserve.cli.terminal import complain, note, stderr, stdout
from exserve.errors import ConfigError, ExserveError, ModelLoadError
from exserve.naming import API_KEY_VARIABLE

_STOPPING = "Stopping. Open streams get {:g} s to finish; Ctrl-C skips the wait."


def run(
    target: str, flags: Flags, address: str | None, *, detach: bool = False, verbose: bool = False
) -> NoReturn:
    """Serve until a signal (exit status 0) or a failure (one line on stderr)."""
    status, log_file = FAILED, None
    try:
        processes.interrupt_on_signals()
        processes.adopt_orphans()
        os.environ.pop(API_KEY_VARIABLE, None)
        if detach and address is None:
            raise ConfigError("--detach needs --address: a private Ray ends with this command")
        settings = flags.override(read_target(target))
        if verbose:
            os.environ.setdefault("RAY_SERVE_LOG_TO_STDERR", "1")
        else:
            log_file = chatter.divert_to_file()
        _serve(settings, address, detach, log_file)
        status = 0
    except KeyboardInterrupt:
        status = 0
    except ExserveError as error:
        status = status_of(error)
        complain(error)
        if log_file and log_file.stat().st_size:
            note((f"The log is in {log_file}", "dim"))
    except Exception:
        traceback.print_exc(file=stderr.file)
        stderr.file.flush()
    finally:
        try:
            processes.ignore_signals()
            chatter.silence()
            processes.kill_descendants()
            if log_file and not log_file.stat().st_size:
                log_file.unlink()
        finally:
            # An ordinary exit would wait for the pool's threads, which may be stuck for good.
            os._exit(status)


def _serve(settings: Settings, address: str | None, detach: bool, log_file: Path | None) -> None:
    pool = ThreadPoolExecutor()
    # Without a log file, Ray's lines would tear rows that move.
    progress = Progress(stdout, may_move=log_file is not None)
    with progress:
        if address is None:
            settings = pool.submit(preflight, settings, progress).result()
        else:
            check_address(address)
        progress.enter("Ray", "joining" if address else "starting")

        # Only now: a private Ray's environment has to be set before Ray is imported.
        from exserve.cli.launch import Launch
        from exserve.cli.summary import print_summary

        launch = Launch(settings, address, progress, may_update=detach)
        pool.submit(launch.join_ray, verbose=log_file is None).result()
    processes.interrupt_on_signals()  # Ray has just put its own handler on SIGTERM.
    # A private Ray that never served is simply killed.
    should_delete = address is not None
    try:
        with progress:
            summary = pool.submit(launch.deploy).result()
        should_delete = not detach
        print_summary(summary, log_file)
        if not detach:
            pool.submit(launch.watch).result()
        elif summary.errors:
            raise ModelLoadError(f"{', '.join(summary.errors)} failed to load; the others run")
    finally:
        if should_delete and not launch.is_update:
            seconds = max(model.drain_timeout_s for model in settings.app.models.values())
            with contextlib.suppress(OSError, SystemExit):  # The terminal or the pipe may be gone.
                note(_STOPPING.format(seconds))
            with contextlib.suppress(Exception):
                pool.submit(launch.delete).result(seconds)
