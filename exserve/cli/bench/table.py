"""A report on the terminal."""

from dataclasses import astuple

from exserve.cli.bench.figures import Level, Percentiles, Report
from exserve.cli.terminal import Part, note, print_table

_MAX_REASONS = 3


def print_report(report: Report) -> None:
    header = ["Clients", "Failed", "Tokens/s"]
    header += [f"{name}\np50/p90/p99" for name in ("First token, ms", "Per token, ms", "Reply, s")]
    print_table(header, map(_row, report.levels))
    if count := sum(level.num_requests - level.num_failures for level in report.levels):
        prompt, cached, output = (
            sum(getattr(level, f"{kind}_tokens") for level in report.levels) / count
            for kind in ("prompt", "cached", "output")
        )
        note()
        note(
            f"The mean request had {prompt:,.0f} prompt tokens, {cached:,.0f} of them cached, "
            f"and {output:,.0f} output tokens."
        )
    if "ignore_eos" not in report.request:
        note("The server refuses ignore_eos, so a reply could end before --max-tokens.")
    for level in report.levels:
        for reason, count in list(level.failures.items())[:_MAX_REASONS]:
            note((f"At concurrency {level.concurrency}, {count:,} failed: ", "red"), reason)


def _row(level: Level) -> list[Part]:
    return [
        f"{level.concurrency:,}",
        (f"{level.num_failures:,}/{level.num_requests:,}", "red" if level.failures else ""),
        _number(level.output_tokens_per_s),
        _spread(level.time_to_first_token_s, 1000),
        _spread(level.time_per_token_s, 1000),
        _spread(level.latency_s, 1),
    ]


def _spread(seconds: Percentiles | None, scale: int) -> str:
    return "/".join(_number(each * scale) for each in astuple(seconds)) if seconds else "-"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
