"""What LoRA adapters cost, on the throughput workload."""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import save_file

from benchmarks.comparing import medians, random_requests, tokens_per_s
from benchmarks.machine import describe_machine
from benchmarks.markdown import heading, table
from benchmarks.options import positive
from benchmarks.synthetic import synthetic_model
from benchmarks.workload import Workload
from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import CONFIG_NAME, WEIGHTS_NAME, LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.core import EngineCore
from exserve.engine.loading import load_engine_core

_TOKENS_PER_STREAM = 1024
"""Enough cache for the workload, and little enough that two models fit on one card."""
_UNDISTURBED_S = 2


def main() -> None:
    options = _parser().parse_args()
    checkpoint = Checkpoint.open(locate(options.model) if options.model else synthetic_model(32))
    vocab_size, most = checkpoint.architecture.vocab_size, max(options.streams)
    sizes = {"max_batch_size": most, "cache_tokens": most * _TOKENS_PER_STREAM}
    config = ModelConfig.parse({"model": str(checkpoint.folder), **sizes})
    load = partial(load_engine_core, checkpoint, vocabulary=[b""] * vocab_size)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(options.adapters)]
        adapters = [_random_adapter(folder, checkpoint, options.rank) for folder in folders]
        slots = config.model_copy(update={"max_loras": options.max_loras})
        plain = load(config)
        adapted = load(config) if options.late else load(slots, adapters=adapters)
        gc.freeze()  # As in the engine process.
        if options.late:
            limits = LoraLimits.choose(checkpoint, slots, adapters)
            print(_add_beside_streams(adapted, adapters[0], limits, min(most, 8), vocab_size))
            for number, adapter in enumerate(adapters[1:], 2):
                adapted.add_adapter(number, adapter).result()
    rng = random.Random(0)

    def play(core: EngineCore, workload: Workload, is_mixed: bool) -> float:
        requests = []
        for index, request in enumerate(random_requests(workload, rng, vocab_size)):
            number = 1 + index % len(adapters) if is_mixed else 0
            salt = adapters[number - 1].digest if number else b""
            requests.append(replace(request, id=rng.getrandbits(63), adapter=number, salt=salt))
        return tokens_per_s(core, requests)

    loaded, rows = f"{len(adapters)} of rank {options.rank}", []
    for workload in map(Workload, options.streams):
        rounds = {
            "none": partial(play, plain, workload, False),
            f"{loaded}, unused": partial(play, adapted, workload, False),
            f"{loaded}, mixed": partial(play, adapted, workload, True),
        }
        rates = medians(rounds, options.repeats)
        rows += [
            [str(workload), name, f"{rate:,.0f}", f"{rate / rates['none']:.3f}"]
            for name, rate in rates.items()
        ]
    print(heading(options.model or "random 8B", describe_machine()), end="\n\n")
    print(table(["Workload", "Adapters", "Tokens/s", "Ratio"], rows))


def _add_beside_streams(
    core: EngineCore, adapter: LoraAdapter, slots: LoraLimits, num_streams: int, vocab_size: int
) -> str:
    rng, workload = random.Random(1), Workload(num_streams, prompt_len=32, output_len=512)

    def step_times(is_over: Callable[[], bool]) -> list[float]:
        times = [time.monotonic()]
        while not is_over():
            for each in random_requests(workload, rng, vocab_size) if core.is_idle else ():
                core.add_request(replace(each, id=rng.getrandbits(63)))
            core.step()
            times.append(time.monotonic())
        return [end - start for start, end in pairwise(times)]

    end = time.monotonic() + _UNDISTURBED_S
    before = step_times(lambda: time.monotonic() > end)
    during = step_times((outcome := core.add_adapter(1, adapter, slots)).done)
    outcome.result()
    step_times(lambda: core.is_idle)
    return (
        f"The first adapter took {sum(during):.1f} s, in which {num_streams} streams kept "
        f"{fmean(before) / fmean(during):.0%} of their speed. "
        f"Their longest gap was {1000 * max(during):.0f} ms."
    )


def _random_adapter(folder: Path, base: Checkpoint, rank: int) -> LoraAdapter:
    """For every projection of every layer."""
    if (decoder := base.architecture.decoder) is None:
        raise SystemExit("Adapters need the native runner; name a model that it serves.")
    tensors = {
        f"base_model.model.{module}.lora_{side}.weight": (torch.randn(shape) / 100).half()
        for linear in decoder.linears
        for module, num_outputs in zip(linear.modules, linear.widths, strict=True)
        for side, shape in (("A", (rank, linear.num_inputs)), ("B", (num_outputs, rank)))
        if module != "lm_head"
    }
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_NAME)
    (folder / CONFIG_NAME).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoraAdapter.open(folder.name, folder, base)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.adapters", description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder or hub id, in place of the random 8B model")
    add("--adapters", type=positive, default=4, help="default: 4")
    add("--max-loras", type=positive, help="default: as for serve")
    add("--late", action="store_true", help="add them to a running model, and time the first")
    add("--rank", type=positive, default=16, help="default: 16")
    add("--streams", type=positive, nargs="+", default=[1, 64], help="default: 1 64")
    add("--repeats", type=positive, default=2, help="default: 2")
    return parser


if __name__ == "__main__":
    main()
