"""How many distinct experts a decode step touches, since random weights may route tokens alike."""

import argparse
import random
import statistics
from dataclasses import replace
from typing import Any

from torch import Tensor

from benchmarks.markdown import table
from benchmarks.options import positive
from benchmarks.subjects.engine import Engine
from benchmarks.workload import Workload
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.core import EngineCore
from exserve.engine.loading import choose_backend, choose_device, choose_dtype
from exserve.engine.models.loader import Loader
from exserve.engine.runners.memory import choose_limits
from exserve.engine.runners.model_runner import ModelRunner
from exserve.kernels.moe.interface import Router

_PROMPT_LEN, _OUTPUT_LEN = 8, 6


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--streams", type=positive, nargs="+", default=[1, 8, 32, 64, 256])
    options = parser.parse_args()
    checkpoint, most = Checkpoint.open(locate(options.model)), max(options.streams)
    config = ModelConfig(model=options.model, max_batch_size=most, cache_tokens=2048 * most)
    device = choose_device(config)
    dtype = choose_dtype(checkpoint, config, device)
    backend, counts = choose_backend(checkpoint, config, device, dtype), list[tuple[int, int]]()

    def route(x: Tensor, router: Router, slots: Tensor) -> Any:
        weights, expert_ids = backend.route(x, router, slots)
        counts.append((len(x), len(expert_ids[: router.routing.top_k].unique())))
        return weights, expert_ids

    # Without CUDA graphs, so that the host sees every choice.
    watched = replace(backend, route=route, is_async=False)
    assert checkpoint.architecture.decoder is not None
    loader = Loader(checkpoint, watched, device, dtype, checkpoint.architecture.context_len)
    decoder = checkpoint.architecture.decoder.load(loader)
    vocab_size, rng, rows = decoder.architecture.vocab_size, random.Random(0), []
    runner = ModelRunner(decoder, choose_limits(decoder, config), vocab_size)
    engine = Engine(EngineCore(lambda: runner, vocabulary=()))
    for num_streams in options.streams:
        streams = Workload(num_streams, _PROMPT_LEN, _OUTPUT_LEN).sample(rng, vocab_size)
        for number, stream in enumerate(streams):
            engine.submit(number, stream)
        counts.clear()
        while not engine.is_idle:
            engine.step()
        touched = [count for size, count in counts if size == num_streams]
        mean = f"{statistics.mean(touched):.1f}" if touched else "too many for the cache"
        rows.append([str(num_streams), mean])
    print(table(["Streams", "Routed experts touched in a layer"], rows))


if __name__ == "__main__":
    main()
