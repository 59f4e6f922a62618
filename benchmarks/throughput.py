"""Throughput and latency of exserve's engine, its HTTP server, stock ExLlamaV2 and other servers.

The shapes: `streams` start together, each with 512 prompt tokens of its own and 128 output tokens.
`prefill` is a long prompt alone, and in `mixed` such prompts keep arriving while others decode.
`lengths` has streams of other lengths, and `long` has contexts of 32,768 and 60,000. For servers
only, `schema` puts half of 64 streams under one, `poisson` has arrivals of mixed lengths, `agents`
replays sessions that grow, and in `prefix` streams share a new prefix.
"""

import argparse
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.figures import Failure, Loading
from benchmarks.floor import Floor
from benchmarks.isolation import ChildError, isolated, unwind_on_sigterm
from benchmarks.options import given_folder, model_name, model_parser, positive, rate
from benchmarks.report import ThroughputReport
from benchmarks.rounds import measure, prepare
from benchmarks.subjects import LIBRARIES, TITLES, title_of
from benchmarks.traffic import Shape, SharedPrefix, context_needed, further_shapes
from benchmarks.workload import Arrivals, Workload
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.errors import ModelLoadError

_SHAPES = ["streams", "prefill", "mixed", *further_shapes()]
_MOST_NOISY_STREAMS = 8
# Enough to outlast the arrivals, unless a step takes less than a millisecond.
_DECODER_OUTPUT_LEN = 3584


def main() -> None:
    options = _parse_options()
    unwind_on_sigterm()
    try:
        preparation = partial(prepare, given_folder(options), options.layers)
        [(folder, machine)] = isolated(preparation, options.timeout)
        checkpoint = Checkpoint.open(folder)
        floor = Floor.of(checkpoint, options.tflops * 1e12, options.bandwidth * 1e12)
    except (ModelLoadError, ChildError) as error:
        sys.exit(f"error: {error}")

    report = ThroughputReport(model_name(options), machine, floor, peer=options.peer)
    subjects = [*options.subjects, *options.servers] or list(
        _installed_subjects(checkpoint, report)
    )
    workloads = list(_workloads(options, checkpoint.architecture.context_len, report))
    if not workloads:
        sys.exit("error: no round fits in the model's context")
    _save(report, options.json)
    try:
        for subject in subjects:
            _measure(subject, folder, workloads, report, options)
    finally:
        print(f"\n{report.markdown()}", flush=True)
    sys.exit(1 if report.failures else 0)


def _installed_subjects(checkpoint: Checkpoint, report: ThroughputReport) -> Iterator[str]:
    unfit = "exllamav2" if checkpoint.weights.formats[0].name == "EXL3" else "exllamav3"
    for subject in (each for each in TITLES if unfit not in LIBRARIES.get(each, ())):
        if missing := [name for name in LIBRARIES.get(subject, ()) if find_spec(name) is None]:
            _note(report, f"Skipped {subject}, which needs {' and '.join(missing)} installed.")
        else:
            yield subject


def _workloads(
    options: argparse.Namespace, context_len: int, report: ThroughputReport
) -> Iterator[Shape]:
    arrivals = Arrivals(options.arrivals, options.long_prompt)
    shapes: dict[str, Sequence[Shape]] = {
        "streams": [*map(Workload, options.streams)],
        "prefill": [Workload(1, options.long_prompt, output_len=1)],
        "mixed": [Workload(options.decoders, output_len=_DECODER_OUTPUT_LEN, arrivals=arrivals)],
        **further_shapes(options.shrink),
    }
    # A shape that came twice would get the same prompts, and so hit the prefix cache.
    for shape in dict.fromkeys(each for name in options.shapes for each in shapes[name]):
        if (needed := context_needed(shape)) > context_len:
            _note(report, f"Skipped {shape}, which needs a context of {needed:,} tokens.")
            continue
        is_few = isinstance(shape, Workload) and shape.num_streams <= _MOST_NOISY_STREAMS
        is_noisy = isinstance(shape, SharedPrefix) or (is_few and shape not in shapes["mixed"])
        yield from [shape] * (options.repeats or (3 if is_noisy else 1))


def _measure(
    subject: str,
    folder: Path,
    workloads: Sequence[Shape],
    report: ThroughputReport,
    options: argparse.Namespace,
) -> None:
    results = isolated(
        partial(measure, subject, folder, workloads, report.floor, options.seed), options.timeout
    )
    try:
        with closing(results):
            for result in results:
                print(result, flush=True)
                if isinstance(result, Loading):
                    _add_loading(report, result)
                elif isinstance(result, Failure):
                    report.failures[result.round] = result.reason
                else:
                    report.figures.append(result)
                _save(report, options.json)
    except ChildError as error:
        report.failures[title_of(subject)] = str(error)
        _save(report, options.json)


def _add_loading(report: ThroughputReport, loading: Loading) -> None:
    title, _, server = loading.subject.partition("=")
    if not server or "{port}" in server:
        report.load_s[loading.subject] = loading.seconds
    if server:
        report.notes.append(f"{title}: `{server}` {loading.version}".strip())


def _note(report: ThroughputReport, note: str) -> None:
    print(note, flush=True)
    report.notes.append(note)


def _save(report: ThroughputReport, path: Path | None) -> None:
    if path:
        report.save(path)


def _server(text: str) -> str:
    title, _, server = text.partition("=")
    if not title or not (server.startswith("http") or "{port}" in server):
        raise argparse.ArgumentTypeError(f"{text!r} has no title, or neither a URL nor {{port}}")
    return text


def _parse_options() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    titled = {title_of(each): each for each in options.servers} | {each: each for each in TITLES}
    options.peer = options.peer or next(iter(titled))
    if options.peer not in titled:
        parser.error(f"--peer: choose from {', '.join(titled)}")
    options.peer = titled[options.peer]
    # A running server may still have the last run's prompts cached, and need not say so.
    options.seed = secrets.randbits(32)
    return options


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("throughput", __doc__)
    add = parser.add_argument
    add("--subjects", choices=TITLES, nargs="+", default=[], help="default: all installed")
    add(
        "--servers",
        type=_server,
        nargs="+",
        default=[],
        metavar="TITLE=URL|COMMAND",
        help="OpenAI-compatible servers: the URL of each, or a command with {model} and {port}",
    )
    add("--peer", metavar="TITLE", help="what ratios are to; default: the first server, or stock")
    add("--shapes", choices=_SHAPES, nargs="+", default=_SHAPES, help="default: all")
    add("--shrink", type=positive, default=1, help="for a CPU: divides all sizes that have no flag")
    add("--arrivals", type=positive, default=12, help="long prompts, four a second; default: 12")
    add("--decoders", type=positive, default=32, help="streams they meet; on a CPU, give under 32")
    add("--repeats", type=positive, help="of each round; default: 3 if it is short, otherwise 1")
    add("--tflops", type=rate, default=798, help="for the floor; default: 798, an H100's")
    add("--bandwidth", type=rate, default=3.0, help="TB/s, for the floor; default: 3, an H100's")
    add("--timeout", type=positive, default=600, help="seconds to wait for each figure")
    return parser


if __name__ == "__main__":
    main()
