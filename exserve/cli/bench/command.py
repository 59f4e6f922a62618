"""`exserve bench`: check, warm up, measure each concurrency, report."""

import asyncio
import contextlib
import json
import os
import resource
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from exserve.cli.bench.load import LoadGenerator, Workload
from exserve.cli.bench.report import Level, Report, print_report
from exserve.cli.console import Progress, note, stderr, write
from exserve.cli.http_client import Endpoint
from exserve.errors import ConfigError

_MAX_CONCURRENCY = 10_000
_REQUESTS_PER_CLIENT = 4
_MIN_REQUESTS = 8
_BUSY_SHARE = 0.9
_PLOT_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    """`-` is stdout, in the table's place."""
    plot: Path | None

    def check(self) -> None:
        """Fail now, and not after minutes of measuring."""
        if self.plot and self.plot.suffix.lower() not in _PLOT_FORMATS:
            raise ConfigError(f"--plot: the name should end in one of {', '.join(_PLOT_FORMATS)}")
        for flag, path in ("--json", self.json), ("--plot", self.plot):
            if path and path != Path("-") and not _is_writable(path):
                raise ConfigError(f"{flag}: cannot write {path}; name a file in a writable folder")

    def write(self, report: Report) -> None:
        text = json.dumps(asdict(report), indent=2) + "\n"
        if self.json == Path("-"):
            write(text)
        else:
            print_report(report)
        try:
            if self.json and self.json != Path("-"):
                self.json.write_text(text)
            if self.plot:
                # matplotlib takes a second to import.
                from exserve.cli.bench.plot import plot_report

                plot_report(report).savefig(self.plot, dpi=150)
        except OSError as error:
            raise ConfigError(f"cannot write the results: {error}") from None


def plan_levels(concurrency: str, num_requests: int | None) -> list[tuple[int, int]]:
    """Each concurrency, with its number of requests."""
    words = concurrency.replace(",", " ").split()
    if not words or not all(w.isdecimal() and 0 < float(w) <= _MAX_CONCURRENCY for w in words):
        raise ConfigError(
            f"--concurrency: expected numbers from 1 to {_MAX_CONCURRENCY}, as in 1,8"
        )
    counts = sorted(set(map(int, words)))
    if num_requests is not None and num_requests < counts[-1]:
        raise ConfigError(f"--requests: {counts[-1]} clients need at least as many requests")
    return [(n, num_requests or max(_MIN_REQUESTS, n * _REQUESTS_PER_CLIENT)) for n in counts]


def bench(
    endpoint: Endpoint,
    model: str | None,
    workload: Workload,
    plan: Sequence[tuple[int, int]],
    outputs: Outputs,
) -> bool:
    """Return whether every request succeeded. Ctrl-C keeps the levels that are complete."""
    outputs.check()
    _allow_many_sockets()
    model = asyncio.run(endpoint.choose_model(model))
    load = LoadGenerator(endpoint, model, workload)
    levels: list[Level] = []
    try:
        with Progress(stderr) as progress:
            progress.enter(model, "warming up")
            asyncio.run(load.warm_up())
            progress.finish(model, f"Warmed up {model}")
            for concurrency, num_requests in plan:
                levels.append(_measure(load, concurrency, num_requests, progress))
    finally:
        if levels:
            note(on=stderr)
            outputs.write(Report(load.url, model, load.fields, levels))
    return not any(level.failures for level in levels)


def _measure(load: LoadGenerator, concurrency: int, num_requests: int, progress: Progress) -> Level:
    subject = f"Concurrency {concurrency}"
    progress.enter(subject, f"sending {num_requests:,} requests")
    cpu_s = time.thread_time()
    on_end = partial(progress.count, subject, total=num_requests)
    level = asyncio.run(load.run(concurrency, num_requests, on_end))
    progress.finish(subject, f"{subject}: {level.output_tokens:,} tokens")
    if level.output_tokens and time.thread_time() - cpu_s > _BUSY_SHARE * level.duration_s:
        warning = "this command kept its core busy, so the server may be faster than it seems"
        note(("Warning: ", "bold yellow"), warning, on=stderr)
    return level


def _is_writable(path: Path) -> bool:
    try:
        if path.exists():
            return not path.is_dir() and os.access(path, os.W_OK)
        return path.parent.is_dir() and os.access(path.parent, os.W_OK)
    except OSError:
        return False


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
