"""The real engine over a runner with no model, whose steps take a set time, as a GPU's would.

The scheduler, the cache's pages and all that lies above them are the real ones, and a replica
costs little CPU. The tokens are nonsense, fixed by the seed and the position.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from exserve.engine import worker
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.core import EngineCore
from exserve.engine.frontend.engine_process import WORKER_VARIABLE
from exserve.engine.protocol import LoadModel
from exserve.engine.runners.base import EngineLimits, RunnerOutput, SamplerOutput, SamplingMetadata
from exserve.engine.scheduling.output import SchedulerOutput
from exserve.engine.types import TokenLogprobs

PAGE_SIZE = 16
_PACE_VARIABLE = "EXSERVE_PACE"


def paced_model(
    folder: Path, step_s: float = 0.02, token_s: float = 2e-5, **settings: Any
) -> dict[str, Any]:
    """A model's settings. The folder gives the tokenizer; `token_s` is added for each token."""
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    variables = {
        WORKER_VARIABLE: "benchmarks.paced",
        _PACE_VARIABLE: f"{step_s} {token_s}",
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
    }
    options = {"runtime_env": {"env_vars": variables}, **settings.pop("ray_actor_options", {})}
    return {"model": str(folder), "device": "cpu", "ray_actor_options": options, **settings}


class PacedRunner:
    device_name = kernel_names = "paced"

    def __init__(self, message: LoadModel) -> None:
        config = message.config
        cache_tokens = config.cache_tokens or 2**18
        self.limits = EngineLimits(
            page_size=PAGE_SIZE,
            num_pages=-(-cache_tokens // PAGE_SIZE),
            context_len=min(config.max_seq_len or 8192, cache_tokens),
            max_batch_size=config.max_batch_size or 256,
            chunk_size=config.chunk_size or 4096,
            overlaps=True,
            max_loras=config.max_loras or 8 * config.has_lora_slots,
        )
        self._step_s, self._token_s = map(float, os.environ[_PACE_VARIABLE].split())
        self._word_ids = [
            i for i, piece in enumerate(message.vocabulary) if piece.strip().isalpha()
        ]
        self._done_at = 0.0
        self._prompt_logprobs: dict[int, list[TokenLogprobs]] = {}

    def forward(self, scheduled: SchedulerOutput) -> None:
        duration = self._step_s + self._token_s * sum(len(row.token_ids) for row in scheduled.rows)
        self._done_at = max(self._done_at, time.monotonic()) + duration
        self._prompt_logprobs = {
            index: [self._logprobs(row.num_top_logprobs) for _ in row.prompt_logprob_ids]
            for index, row in enumerate(scheduled.rows)
            if row.prompt_logprob_ids
        }

    def sample(self, metadata: Sequence[SamplingMetadata]) -> Callable[[], RunnerOutput]:
        result = RunnerOutput(list(map(self._sample_one, metadata)), self._prompt_logprobs)
        done_at = self._done_at

        def wait() -> RunnerOutput:
            time.sleep(max(done_at - time.monotonic(), 0))
            return result

        return wait

    def add_adapter(self, number: int, adapter: LoraAdapter) -> Future[bool]:
        return _done()

    def remove_adapter(self, number: int) -> None:
        pass

    def resize_slots(self, limits: LoraLimits) -> Future[bool]:
        return _done()

    def end_resizing(self, has_succeeded: bool) -> None:
        pass

    def check_device(self) -> None:
        pass

    def _sample_one(self, metadata: SamplingMetadata) -> SamplerOutput:
        pick = hash((metadata.sampling.seed, len(metadata.token_ids))) % len(self._word_ids)
        num_top = metadata.num_top_logprobs
        logprobs = () if num_top is None else (self._logprobs(num_top),)
        token_id = self._word_ids[pick]
        if metadata.mask is not None:
            is_allowed = np.unpackbits(metadata.mask, bitorder="little")
            token_id = token_id if is_allowed[token_id] else int(is_allowed.argmax())
        return SamplerOutput((token_id,), logprobs)

    def _logprobs(self, num_top: int) -> TokenLogprobs:
        """As costly as a model's: pickle would send a shared object only once."""
        top = tuple((id_, -rank / 7) for rank, id_ in enumerate(self._word_ids[:num_top]))
        return TokenLogprobs(0.0, top)


def _done() -> Future[bool]:
    done: Future[bool] = Future()
    done.set_result(True)
    return done


def _load(message: LoadModel) -> EngineCore:
    return EngineCore(lambda: PacedRunner(message), message.vocabulary, adapters=message.adapters)


if __name__ == "__main__":
    worker.main(_load)
