"""What speculation gains where its draft tokens are accepted, and what it costs where they are not.

A real chat model copies a text from its prompt, greedily. Then the random 8B model runs the
throughput workload, with n-gram lookup and with a two-layer draft model that is seldom accepted.

With --heads it times a round of a random draft head's drafts against a plain step instead.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks import heads
from benchmarks.comparing import load, medians, random_requests, tokens_per_s
from benchmarks.machine import describe_machine
from benchmarks.markdown import heading, table
from benchmarks.options import positive
from benchmarks.synthetic import synthetic_model
from benchmarks.workload import Workload
from exserve.config import ModelConfig, SpeculationConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.core import EngineCore
from exserve.engine.loading import load_draft_model
from exserve.engine.runners.base import Runner
from exserve.engine.sampling.params import SamplingParams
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
    print(heading("Random draft heads", describe_machine()), end="\n\n")
    for folder in map(locate, options.heads):
        print(table(heads.HEADER, heads.compare(folder, options)), end="\n\n", flush=True)


def _copying(folder: Path, repeats: int) -> Iterator[list[str]]:
    tokenizer = ModelTokenizer(folder)
    ask = {"role": "user", "content": f"Repeat this text exactly:\n\n{_TEXT}"}
    text_ids = tokenizer.encode(Prompt(prompt=_TEXT))
    # With its first words given, even a very small model sets about copying.
    prompt_ids = (*tokenizer.encode(Prompt.parse({"messages": [ask]})), *text_ids[:4])
    request = EngineCoreRequest(0, prompt_ids, len(text_ids) - 4, SamplingParams(temperature=0))
    runner, _ = load(folder, _SETTINGS)
    yield from _compare(
        "Copying, 1 stream", runner, lambda: [request], {"lookup": NgramProposer()}, repeats
    )


def _never_matching(
    folder: Path, draft_folder: Path, options: argparse.Namespace
) -> Iterator[list[str]]:
    draft, config = Checkpoint.open(draft_folder), ModelConfig(model=str(draft_folder))
    draft_model = load_draft_model(draft, config, _SETTINGS, draft.architecture.vocab_size)
    proposers: dict[str, Proposer] = {"lookup": NgramProposer(), "draft model": draft_model}
    (runner, vocab_size), rng = load(folder, _SETTINGS), random.Random(0)
    for workload in map(Workload, options.streams):
        make_requests = partial(random_requests, workload, rng, vocab_size)
        yield from _compare(
            f"Random, {workload}", runner, make_requests, proposers, options.repeats
        )


def _compare(
    task: str,
    runner: Runner,
    make_requests: Callable[[], list[EngineCoreRequest]],
    proposers: Mapping[str, Proposer],
    repeats: int,
) -> Iterator[list[str]]:
    """Each round has an empty cache. A speculator lasts through its rounds, as a server's does."""
    speculators: dict[str, Speculator | None] = {"none": None}
    for name, proposer in proposers.items():
        speculators[name] = Speculator(proposer, None, _SETTINGS.max_batch_size)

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
