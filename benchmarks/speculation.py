"""What speculation gains where its draft tokens are accepted, and what it costs where they are not.

A real chat model copies a text from its prompt, greedily. Then the random 8B model runs the
throughput workload, with n-gram lookup and with a two-layer draft model that is seldom accepted.

With --heads it times a round of a random draft head's drafts against a plain step instead.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import load, medians, random_requests, tokens_per_s
from benchmarks.machine import describe_machine
from benchmarks.markdown import heading, table
from benchmarks.options import positive
from benchmarks.random_heads import write_eagle3_head, write_with_mtp_head
from benchmarks.synthetic import synthetic_model
from benchmarks.workload import Workload
from exserve.config import ModelConfig, SpeculationConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.core import EngineCore
from exserve.engine.loading import load_draft_model, load_runner
from exserve.engine.runners.base import Runner
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.speculation.head import HeadProposer
from exserve.engine.speculation.ngram import NgramProposer
from exserve.engine.speculation.speculator import Proposer, Speculator
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.types import EngineCoreRequest
from exserve.request import Prompt

_TEXT = (
    "The harbour froze in the second week of January, and the ferry stayed tied to its pier. "
    "Each morning the keeper of the lighthouse walked out along the wall to measure the ice with "
    "an iron rod, and wrote the figure in a green notebook. By February it was thick enough to "
    "bear a horse. Farmers from the island brought potatoes and firewood across on sledges, and "
    "went home with flour, lamp oil and letters. Children marked out a road with branches of "
    "spruce, so that nobody would stray towards the current in the dark. When the thaw came at "
    "last, it came in a single night, with a noise that woke the whole town."
)
_SETTINGS = SpeculationConfig()
_NUM_DRAFTS = 3
_PROMPT_TOKENS = 512
_SIMULATED_RATES = (0.6, 0.8)
"""The chance that a draft token is accepted, once those before it are."""


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.heads:
        _report_heads(options)
        return
    if not options.real_model:
        parser.error("name a real model, or --heads")
    rows = list(_copying(locate(options.real_model), options.repeats))
    if options.model:
        folder = draft_folder = locate(options.model)
    else:
        folder, draft_folder = synthetic_model(32), synthetic_model(2)
    rows += _never_matching(folder, draft_folder, options)
    header = ["Task", "Proposer", "Tokens/s", "Ratio", "Accepted", "Drafted"]
    print(heading(options.real_model, describe_machine()), table(header, rows), sep="\n\n")


def _report_heads(options: argparse.Namespace) -> None:
    header = ["Model", "Head", "Streams", "Plain step, ms", f"Round of {_NUM_DRAFTS}, ms", "Cost"]
    header += [f"Simulated speed at {rate:.0%} accepted" for rate in _SIMULATED_RATES]
    print(heading("Random draft heads", describe_machine()), end="\n\n")
    for folder in map(locate, options.heads):
        print(table(header, list(_head_rows(folder, options))), end="\n\n", flush=True)


def _head_rows(folder: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    """The plain step is that of the model loaded without a head."""
    most = max(options.streams)
    sizes = {"max_batch_size": (1 + _NUM_DRAFTS) * most, "chunk_size": _PROMPT_TOKENS}
    sizes |= {"max_seq_len": 2 * _PROMPT_TOKENS, "cache_tokens": 4 * most * _PROMPT_TOKENS}
    checkpoint = Checkpoint.open(folder)
    plain = _step_times(checkpoint, ModelConfig.parse({"model": str(folder), **sizes}), options)
    settings = {"max_batch_size": most, "quantize_head": not options.plain_head}
    with TemporaryDirectory() as scratch:
        decoder, draft = checkpoint.architecture.decoder, None
        if decoder and decoder.mtp:
            write_with_mtp_head(folder, Path(scratch))
            name, method, checkpoint = "MTP", {"method": "mtp"}, Checkpoint.open(scratch)
        else:
            write_eagle3_head(folder, Path(scratch))
            name, method, draft = "EAGLE-3", {"draft_model": scratch}, Checkpoint.open(scratch)
        config = ModelConfig.parse(
            {"model": str(folder), "speculation": settings | method, **sizes}
        )
        rounds = _step_times(checkpoint.with_draft(draft, config), config, options)
    for streams, step_s, round_s in zip(options.streams, plain, rounds, strict=True):
        tokens = (sum(rate**i for i in range(1 + _NUM_DRAFTS)) for rate in _SIMULATED_RATES)
        ratios = round_s / step_s, *(each * step_s / round_s for each in tokens)
        times = f"{1e3 * step_s:.2f}", f"{1e3 * round_s:.2f}"
        yield [folder.name, name, str(streams), *times, *(f"{each:.2f}" for each in ratios)]


def _step_times(
    checkpoint: Checkpoint, config: ModelConfig, options: argparse.Namespace
) -> list[float]:
    """For each number of streams, the median time of a step in which all of them decode."""
    vocab_size, rng = checkpoint.architecture.vocab_size, random.Random(0)
    runner = load_runner(checkpoint, config, vocab_size)
    sizes = _NUM_DRAFTS, max(options.streams)
    head = HeadProposer(runner, vocab_size, *sizes) if config.speculation else None

    def play(num_streams: int) -> float:
        speculator = Speculator(head, *sizes, adapts=False) if head else None
        core = EngineCore(lambda: runner, (), speculator)
        for request in random_requests(Workload(num_streams), rng, vocab_size):
            prompt_ids = request.prompt_ids[: runner.limits.context_len // 2]
            core.add_request(replace(request, prompt_ids=prompt_ids, max_tokens=len(prompt_ids)))
        started: set[int] = set()
        while len(started) < num_streams:
            started.update(each.request_id for each in core.step())
        for _ in range(3):  # Until every stream has drafts.
            core.step()
        began, num_drafted = time.perf_counter(), core.stats.num_drafted
        outputs = [each for _ in range(options.steps) for each in core.step()]
        seconds = time.perf_counter() - began
        num_due = options.steps * num_streams * _NUM_DRAFTS if head else 0
        has_ended = any(each.error or each.finish_reason for each in outputs)
        if has_ended or core.stats.num_drafted - num_drafted != num_due:
            raise RuntimeError("a stream ended early, or went without its drafts")
        for request_id in started:
            core.abort_request(request_id)
        core.step()
        return seconds / int(options.steps)

    gc.freeze()  # As in the engine process.
    times = medians({str(each): partial(play, each) for each in options.streams}, options.repeats)
    gc.unfreeze()
    return list(times.values())


def _copying(folder: Path, repeats: int) -> Iterator[list[str]]:
    tokenizer = ModelTokenizer(folder)
    ask = {"role": "user", "content": f"Repeat this text exactly:\n\n{_TEXT}"}
    text_ids = tokenizer.encode(Prompt(prompt=_TEXT))
    # With its first words given, even a very small model sets about copying.
    prompt_ids = (*tokenizer.encode(Prompt.parse({"messages": [ask]})), *text_ids[:4])
    request = EngineCoreRequest(0, prompt_ids, len(text_ids) - 4, SamplingParams(temperature=0))
    runner, _ = load(folder)
    yield from _compare(
        "Copying, 1 stream", runner, lambda: [request], {"lookup": NgramProposer()}, repeats
    )


def _never_matching(
    folder: Path, draft_folder: Path, options: argparse.Namespace
) -> Iterator[list[str]]:
    draft, config = Checkpoint.open(draft_folder), ModelConfig(model=str(draft_folder))
    draft_model = load_draft_model(draft, config, _SETTINGS, draft.architecture.vocab_size)
    drafters: dict[str, Proposer] = {"lookup": NgramProposer(), "draft model": draft_model}
    (runner, vocab_size), rng = load(folder), random.Random(0)
    for workload in map(Workload, options.streams):
        make_requests = partial(random_requests, workload, rng, vocab_size)
        yield from _compare(f"Random, {workload}", runner, make_requests, drafters, options.repeats)


def _compare(
    task: str,
    runner: Runner,
    make_requests: Callable[[], list[EngineCoreRequest]],
    drafters: Mapping[str, Proposer],
    repeats: int,
) -> Iterator[list[str]]:
    """Each round has an empty cache. A speculator lasts through its rounds, as a server's does."""
    speculators: dict[str, Speculator | None] = {"none": None}
    for name, drafter in drafters.items():
        speculators[name] = Speculator(drafter, None, _SETTINGS.max_batch_size)

    def play(speculator: Speculator | None) -> float:
        return tokens_per_s(EngineCore(lambda: runner, (), speculator), make_requests())

    rates = medians({name: partial(play, each) for name, each in speculators.items()}, repeats)
    for name, each in speculators.items():
        counts = (each.num_accepted, each.num_drafted) if each else ("", "")
        ratio = rates[name] / rates["none"]
        yield [task, name, f"{rates[name]:,.0f}", f"{ratio:.3f}", *map(str, counts)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speculation", description=__doc__)
    add = parser.add_argument
    add("real_model", nargs="?", help="a chat model's folder or hub id")
    add("--heads", nargs="+", metavar="MODEL", help="each gets an MTP head, or else EAGLE-3")
    add("--plain-head", action="store_true", help="turns quantize_head off")
    add("--steps", type=positive, default=40, help="timed in a turn of --heads; default: 40")
    add("--model", help="in place of the random 8B model and of its draft model")
    add("--streams", type=positive, nargs="+", default=[1, 8], help="default: 1 8")
    add("--repeats", type=positive, default=5, help="default: 5")
    return parser


if __name__ == "__main__":
    main()
