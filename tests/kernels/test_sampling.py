import itertools
import math

import numpy as np
import pytest
import torch

from exserve.kernels import reference
from tests.kernels.batches import noise
from tests.support.devices import HAS_GPU

SETTINGS = [
    (0, 0, 1, 0),
    *itertools.product([0.7, 5], [0, 1, 50, 5000], [1, 0.9], [0, 0.05]),
    (0, 7, 0.5, 0.1),
    (1, 0, 0, 0),
    (0.3, 0, 0.99, 0),
    (1, 0, 1, 1),
    (1e-5, 0, 0.5, 0),
]


@pytest.fixture(params=["reference", "triton"])
def sample(request):
    if request.param == "reference":
        return reference.sample
    pytest.importorskip("triton")
    from exserve.kernels import sampling

    return sampling.sample


def random_keys(count, device):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator).to(device)


@pytest.mark.parametrize("sample", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [(1000, torch.float32), (128256 if HAS_GPU else 9000, torch.float16)],
)
def test_the_kernel_samples_the_same_tokens_as_a_sort(sample, vocab_size, dtype, device):
    settings = torch.tensor(SETTINGS * (8 if HAS_GPU else 1), device=device)
    logits = 3 * noise(len(settings), vocab_size + 24, device=device, dtype=dtype)[:, :vocab_size]
    logits[::2, 100:600] = -math.inf
    keys = random_keys(len(settings), device)
    assert (
        sample(logits, settings, keys).tolist() == reference.sample(logits, settings, keys).tolist()
    )


@pytest.mark.parametrize("sample", ["triton"], indirect=True)
def test_it_does_so_among_ties_with_few_candidates_and_with_many(sample, device):
    rows = itertools.product([0.8, 50], [3, 60, 100, 128, 129], [1, 0.6], [0])
    settings = torch.tensor(list(rows) * (8 if HAS_GPU else 1), device=device)
    logits = (16 * noise(len(settings), 1000, device=device)).round() / 8
    keys = random_keys(len(settings), device)
    assert torch.equal(
        sample(logits, settings, keys), reference.sample(logits, settings, keys).int()
    )


def test_a_row_with_nothing_to_sample_gives_minus_one(sample, device):
    logits = noise(4, 300, device=device)
    logits[0], logits[1, 7], logits[2, 9], logits[3, 11] = -math.inf, math.nan, math.inf, 1000
    settings = torch.tensor([[1.0, 5, 0.9, 0]] * 4, device=device)
    assert sample(logits, settings, random_keys(4, device)).tolist() == [-1, -1, -1, 11]


def test_greedy_takes_the_first_of_equal_logits(sample, device):
    logits = torch.tensor([[0.0, 2, 1, 2]], device=device)
    settings = torch.tensor([[0.0, 0, 1, 0]], device=device)
    assert sample(logits, settings, random_keys(1, device)).tolist() == [1]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, 0, 1, 0), [40, 25, 15, 10, 10]),
        ((0.5, 0, 1, 0), [1600, 625, 225, 100, 100]),
        ((1, 2, 1, 0), [40, 25, 0, 0, 0]),
        ((1, 4, 1, 0), [40, 25, 15, 10, 10]),
        ((1, 0, 0.7, 0), [40, 25, 15, 0, 0]),
        ((1, 3, 0.7, 0), [40, 25, 0, 0, 0]),
        ((1, 0, 1, 0.3), [40, 25, 15, 0, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(settings, weights):
    count = 3000
    logits = torch.tensor([[0.4, 0.25, 0.15, 0.1, 0.1]]).log().expand(count, -1)
    token_ids = reference.sample(
        logits, torch.tensor([settings] * count), random_keys(count, "cpu")
    )
    shares, expected = token_ids.bincount(minlength=5) / count, torch.tensor(weights) / sum(weights)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("kernels", ["reference", "sampling"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_masks_rule_out_the_tokens_whose_bits_are_clear(kernels, dtype, device):
    pytest.importorskip("triton")
    apply_masks = pytest.importorskip(f"exserve.kernels.{kernels}").apply_masks
    logits = noise(4, 4101, device=device, dtype=dtype)
    is_allowed = np.random.default_rng(0).random((2, 4101)) < 0.5
    expected = logits.cpu().clone()
    expected[[3, 1]] = expected[[3, 1]].where(torch.from_numpy(is_allowed), -math.inf)
    masks = torch.from_numpy(np.packbits(is_allowed, axis=1, bitorder="little"))
    apply_masks(logits, torch.tensor([3, 1], device=device), masks.to(device))
    assert torch.equal(logits.cpu(), expected)
