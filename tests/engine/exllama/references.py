"""Compares the log-probabilities of generated tokens with a reference model's."""

import json
from contextlib import ExitStack
from functools import partial
from itertools import combinations

import numpy as np
import torch

from exserve.engine.models.exllamav2.config import respell
from tests.engine.test_decoder import load_reference

TOLERANCE = 0.15
_NEAR_TIE = 0.05  # Between two router logits, which have a standard deviation of 1.5.


def assert_agrees_with_transformers(streams, folder):
    model = load_reference(folder)
    routers = [each for each in model.modules() if type(each).__name__.endswith("TopKRouter")]
    gaps = [gap for stream in streams for gap in _gaps_after_ties(model, routers, *stream)]
    # A token can also attend to an earlier one whose tie went the other way.
    _assert_small(gaps, 0.99 if routers else 1)


def assert_agrees_with_stock(streams, folder, has_experts):
    from exllamav2 import ExLlamaV2, ExLlamaV2Config

    path = folder / "config.json"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(respell(content, content)))
    config = ExLlamaV2Config(str(folder))
    config.no_sdpa = True  # Its fallback without flash-attn, which in 0.3.2 is not causal.
    model = ExLlamaV2(config)
    model.load()

    def logits_of(ids):
        return model.forward(ids)[..., : config.vocab_size]

    gaps = [gap for stream in streams for gap in _gaps(logits_of, *stream)]
    # Where two experts nearly tie, rounding picks either, and that token differs outright.
    _assert_small(gaps, 0.97 if has_experts else 1)


def _assert_small(gaps, quantile):
    print(f"largest gap {max(gaps):.3f}, median {np.median(gaps):.4f}, of {len(gaps)}")
    assert np.quantile(gaps, quantile) < TOLERANCE
    assert np.median(gaps) < 0.01


@torch.inference_mode()
def _gaps(logits_of, token_ids, logprobs):
    ids = torch.tensor(token_ids)
    expected = logits_of(ids[None])[0, :-1].float().cpu().log_softmax(-1).gather(1, ids[1:, None])
    return (expected[-len(logprobs) :, 0] - torch.tensor(logprobs)).abs().tolist()


def _gaps_after_ties(model, routers, token_ids, logprobs):
    """Where two experts nearly tie, rounding picks either, so a token may match either choice."""

    def gaps_with(swapped=(), position=None):
        with ExitStack() as hooks:
            for router in swapped:
                hooks.enter_context(router.register_forward_pre_hook(partial(_swap_tie, position)))
            return _gaps(lambda ids: model(ids).logits, token_ids, logprobs)

    choices = [each for size in range(len(routers) + 1) for each in combinations(routers, size)]
    first = len(token_ids) - len(logprobs) - 1
    return [
        gap if gap < TOLERANCE else min(gaps_with(each, first + i)[i] for each in choices)
        for i, gap in enumerate(gaps_with())
    ]


def _swap_tie(position, router, inputs):
    """Move one token's input just far enough that its runner-up expert wins a near tie."""
    hidden = inputs[0].clone()
    logits, experts = (router.weight @ hidden[position]).topk(router.top_k + 1)
    if (margin := logits[-2] - logits[-1]) < _NEAR_TIE:
        direction = router.weight[experts[-1]] - router.weight[experts[-2]]
        hidden[position] += (margin + 1e-4) * direction / direction.dot(direction)
    return hidden
