"""How soon an evicted conversation gets its first token, and what that costs other streams.

Two long conversations take turns on a KV cache that has room for one, so each turn evicts the
other. An engine with a host cache swaps it back in, and one without computes it again. The host
keeps its copies, so a turn swaps anything out only if it follows a new conversation instead.
"""

import argparse
import gc
import itertools
import random
import statistics
import time
from dataclasses import replace

from benchmarks.comparing import random_requests
from benchmarks.machine import describe_machine
from benchmarks.markdown import heading, table
from benchmarks.options import positive
from benchmarks.synthetic import synthetic_model
from benchmarks.workload import Workload
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.core import EngineCore
from exserve.engine.loading import load_model
from exserve.engine.runners.memory import choose_limits
from exserve.engine.runners.model_runner import ModelRunner, warm_up
from exserve.engine.types import EngineCoreRequest

_NEW_TOKENS = 32
"""What a turn adds to its conversation, and the prompt of each other stream."""
_PAGE_SIZE, _PAGE_SLACK = 64, 256


class Conversations:
    def __init__(self, core: EngineCore, context: int, vocab_size: int) -> None:
        self._core, self._vocab_size = core, vocab_size
        self._rng, self._ids = random.Random(0), itertools.count()
        self._history, self._other = (self._tokens(context - _NEW_TOKENS) for _ in range(2))

    def play_round(self, others: Workload, follows_new: bool) -> tuple[float, ...]:
        """The others alone, and a turn of one conversation alone and then beside them."""

        def evict() -> None:
            self.play(None, self._tokens(len(self._other)) if follows_new else self._other)

        _, _, undisturbed_s = self.play(others, None)
        evict()
        alone_s, num_cached, _ = self.play(None, self._history)
        evict()
        before = self._core.stats.num_swapped_out
        beside_s, _, others_s = self.play(others, self._history)
        num_out = (self._core.stats.num_swapped_out - before) * self._core.limits.page_size
        return undisturbed_s, num_cached, num_out, alone_s, beside_s, others_s

    def play(
        self, others: Workload | None, history: tuple[int, ...] | None
    ) -> tuple[float, int, float]:
        """The turn's seconds to a token and its cached tokens, and the others' seconds in all.

        The turn arrives once the others are decoding.
        """
        core, began = self._core, time.monotonic()
        streams = random_requests(others, self._rng, self._vocab_size) if others else []
        silent = {next(self._ids) for _ in streams}
        for request, request_id in zip(streams, silent, strict=True):
            core.add_request(replace(request, id=request_id))
        turn_id, arrived, ended = next(self._ids), None, began
        first_token_s, num_cached = 0.0, 0
        while not core.is_idle or (history and arrived is None):
            if history and arrived is None and not silent:
                prompt_ids, arrived = history + self._tokens(), time.monotonic()
                core.add_request(EngineCoreRequest(turn_id, prompt_ids, 1))
            for output in core.step():
                if output.error:
                    raise RuntimeError(output.error)
                silent.discard(output.request_id)
                if output.request_id != turn_id:
                    ended = time.monotonic()
                elif output.start and arrived:
                    first_token_s = time.monotonic() - arrived
                    num_cached = output.start.num_cached_tokens
        return first_token_s, num_cached, ended - began

    def _tokens(self, count: int = _NEW_TOKENS) -> tuple[int, ...]:
        return tuple(self._rng.choices(range(self._vocab_size), k=count))


def main() -> None:
    options = _parser().parse_args()
    checkpoint = Checkpoint.open(locate(options.model) if options.model else synthetic_model(32))
    architecture, context = checkpoint.architecture, options.context
    # Speed does not depend on whether the model was trained for a context this long.
    architecture = replace(architecture, context_len=max(architecture.context_len, context + 1))
    checkpoint = replace(checkpoint, architecture=architecture)
    others = Workload(options.streams, _NEW_TOKENS, options.output_len)
    num_spare = _PAGE_SLACK + options.streams * (_NEW_TOKENS + options.output_len + _PAGE_SIZE)
    sizes = {"cache_tokens": context + num_spare, "max_batch_size": options.streams + 1}
    model = load_model(checkpoint, ModelConfig.parse({"model": "m", **sizes}))

    def open_core(host_cache: str | None) -> Conversations:
        config = ModelConfig.parse({"model": "m", "host_cache": host_cache, **sizes})
        runner = ModelRunner(model, choose_limits(model, config), architecture.vocab_size)
        core = EngineCore(lambda: warm_up(runner) if runner.limits.overlaps else runner, ())
        return Conversations(core, context, architecture.vocab_size)

    swapping = open_core(options.host_cache)
    cases = {
        "Recomputed": (open_core(None), False),
        "From the host cache": (swapping, False),
        "The same, after a new conversation": (swapping, True),
    }
    gc.freeze()  # As in the engine process.
    rows, undisturbed_s = [], 0.0
    for name, (chats, follows_new) in cases.items():
        # The first round fills the caches.
        _, *rounds = (chats.play_round(others, follows_new) for _ in range(1 + options.repeats))
        undisturbed_s, num_cached, num_out, alone_s, beside_s, others_s = map(
            statistics.median, zip(*rounds, strict=True)
        )
        figures = [f"{each:,.0f}" for each in (num_cached, num_out, 1e3 * alone_s, 1e3 * beside_s)]
        rows.append([name, *figures, f"{1 - undisturbed_s / others_s:.1%}"])
    print(heading(options.model or "random 8B", describe_machine()), end="\n\n")
    print(f"The other streams are {others}, and take {undisturbed_s:.2f} s alone.", end="\n\n")
    columns = ["Cached tokens", "Swapped out", "First token, alone (ms)", "Beside them (ms)"]
    print(table([f"A turn of {context:,} tokens", *columns, "They lose"], rows))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.host_cache", description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder or hub id, in place of the random 8B model")
    add("--context", type=positive, default=32_768, help="default: 32768")
    add("--host-cache", default="16GiB", help="default: 16GiB")
    add("--streams", type=positive, default=16, help="default: 16")
    add("--output-len", type=positive, default=256, help="of each other stream; default: 256")
    add("--repeats", type=positive, default=5, help="default: 5")
    return parser


if __name__ == "__main__":
    main()
