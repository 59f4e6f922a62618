"""Running requests through a core, and collecting what they give."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.loading import load_engine_core
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.types import PrefillStats

GREEDY = SamplingParams(temperature=0)


@dataclass
class Result:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    start: PrefillStats | None = None
    finish_reason: str | None = None
    error: str | None = None

    def add(self, output):
        assert self.finish_reason is None, "an output after the last"
        assert self.error is None, "an output after an error"
        assert output.error or (self.start is None) == (output.start is not None)
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.start = self.start or output.start
        self.finish_reason, self.error = output.finish_reason, output.error


def run(core, *requests):
    """Submit the requests together, step until idle, and return their results in order."""
    for request in requests:
        core.add_request(request)
    results = defaultdict(Result)
    while not core.is_idle:
        for output in core.step():
            results[output.request_id].add(output)
    assert core.stats.num_used_pages == 0
    return [results[request.id] for request in requests]


def open_engine_core(folder, vocab_size=None, ranks=None, **settings):
    checkpoint = Checkpoint.open(folder)
    # References have 16-bit activations, where an FP8 checkpoint would get 8 on some cards.
    settings = {"device": "cpu", "cache_tokens": 4096, "activation_bits": 16} | settings
    config = ModelConfig(model=str(folder), **settings)
    vocabulary = [b""] * (vocab_size or checkpoint.architecture.vocab_size)
    draft = config.speculation and config.speculation.draft_model
    draft = draft and Checkpoint.open(Path(draft))
    return load_engine_core(checkpoint, config, vocabulary, draft, ranks=ranks)
