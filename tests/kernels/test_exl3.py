"""EXL3's Triton kernels, against weights that are worked out bit by bit."""

from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("triton")

import triton
import triton.language as tl

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.errors import ModelLoadError
from exserve.kernels.backend import Backend, triton_backend
from exserve.kernels.exl3 import linear, matmul, tiles
from exserve.kernels.exl3.layout import kind_of
from exserve.kernels.exl3.linear import Exl3Linear
from exserve.kernels.exl3.packing import pack
from exserve.kernels.exl3.reference import Exl3Matrix
from exserve.kernels.metadata import ClampedSwiglu
from exserve.kernels.moe.interface import Expert
from exserve.kernels.reference import act_and_mul
from tests.engine.families.models import build_model
from tests.kernels.batches import decoder_logits, noise
from tests.kernels.test_moe import exact_output, random_choices
from tests.support import exl3
from tests.support.devices import HAS_GPU, needs_gpu, relative_error

FLOAT16, BFLOAT16 = torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)
ERRORS = {torch.float16: 2e-3, torch.bfloat16: 1e-2}


@triton.jit
def _decode(words, inner, KIND: tl.constexpr, RUN: tl.constexpr):
    values = tiles.in_input_order(tiles.in_output_order(tiles.decode_tile(words, KIND, RUN)), RUN)
    tl.store(inner + tl.arange(0, 128)[None, :] * 128 + tl.arange(0, 128)[:, None], values)


_EACH_RATE = [*zip(cycle(["3inst", "mcg", "mul1"]), range(1, 9)), *exl3.KINDS[-3:]]


@pytest.mark.parametrize(("name", "bits"), exl3.KINDS if HAS_GPU else _EACH_RATE)
def test_a_tile_decodes_bit_for_bit(name, bits, device):
    """Its first rings are ExLlamaV3's own vectors, where those are present."""
    tensors, _ = exl3.random_matrix(128, 128, (name, bits), torch.Generator().manual_seed(0))
    trellis, expected = tensors["trellis"], exl3.inner(tensors["trellis"], name)
    if exl3.SAMPLE.is_dir():
        vectors = load_file(exl3.SAMPLE / "vectors.safetensors")
        trellis[:2], expected[:32] = (vectors[f"{name}.{bits}.{k}"] for k in ("trellis", "inner"))
    matrix = Exl3Matrix(trellis, tensors["suh"], tensors["svh"], name, (128, 128))
    found = torch.empty(128, 128, dtype=torch.float16, device=device)
    run = 2 if bits % 2 else 4
    _decode[(1,)](pack([matrix], [None], device).words, found, kind_of(name, bits), run)
    assert torch.equal(found.cpu().view(torch.int16), expected.view(torch.int16))


def fused(widths, num_inputs, kinds, dtype, device):
    """A linear with a bias, and a function that gives the exact result."""
    generator = torch.Generator().manual_seed(0)
    pairs = [
        exl3.random_stored(width, num_inputs, kind, generator, device)
        for width, kind in zip(widths, cycle(kinds))
    ]
    weight = torch.cat([weight for _, weight in pairs]).to(device)
    bias = noise(sum(widths), device=device, dtype=dtype)
    return Exl3Linear([matrix for matrix, _ in pairs], bias), lambda x: x.float() @ weight.T + bias


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("num_tokens", [1, 16, 33, 100, 512, 600] if HAS_GPU else [3])
def test_a_fused_linear_with_mixed_rates_and_padding(num_tokens, dtype, device):
    multiply, exact = fused((100, 140), 200, [("mul1", 2.5), ("3inst", 6)], dtype, device)
    x = noise(num_tokens, 200, device=device, dtype=dtype, seed=1)
    partials = multiply(x)
    assert partials.is_contiguous()
    assert relative_error(partials.float().sum(0), exact(x)) < ERRORS[dtype]


@pytest.mark.parametrize("num_tokens", [1, 3, 4] if HAS_GPU else [3])
def test_a_few_tokens_of_mul1_lose_nothing_on_int8_tensor_cores(num_tokens, device):
    multiply, exact = fused((100, 28), 200, [("mul1", 2.5), ("mul1", 6)], torch.float16, device)
    x = noise(num_tokens, 200, device=device, seed=1)
    x[0, 3], x[-1, 128:] = 3000, 0
    for found, expected in zip(multiply(x).float().sum(0), exact(x), strict=True):
        assert relative_error(found, expected) < 1e-3
    x[0, 0] = torch.nan
    assert multiply(x).sum(0).isnan().all(1).tolist() == [True] + [False] * (num_tokens - 1)


def test_hoppers_order_of_inputs_and_several_programs_of_tokens(device, monkeypatch):
    monkeypatch.setattr(matmul, "tensor_core_run", lambda: 2)
    monkeypatch.setattr("exserve.kernels.gemm.matmul.num_multiprocessors", lambda: 1)
    multiply, exact = fused((100,), 256, [("mcg", 4)], torch.float16, device)
    x = noise(35, 256, device=device, seed=1)
    assert relative_error(multiply(x).float().sum(0), exact(x)) < 2e-3
    monkeypatch.setattr(linear, "MAX_FUSED_TOKENS", 0)
    assert relative_error(multiply(x)[0], exact(x)) < 2e-3


@pytest.mark.parametrize(("activation", "most_tokens"), [("silu", 512), ("relu2", 0)])
def test_an_activation_is_fused_with_the_transform(activation, most_tokens, device, monkeypatch):
    monkeypatch.setattr(linear, "MAX_FUSED_TOKENS", most_tokens)
    multiply, exact = fused((100,), 96, [("mul1", 4)], torch.float16, device)
    gate_up = noise(3, 2, 96 * (1 + (activation != "relu2")), device=device, dtype=torch.float32)
    expected = exact(act_and_mul(gate_up, activation, torch.float32))
    partials = multiply.after_activation(gate_up, activation, torch.float16)
    assert relative_error(partials.float().sum(0), expected) < 2e-3


def test_a_decoder_on_the_kernels_gives_the_references_logits(device, tmp_path):
    model = build_model("phi3", num_hidden_layers=1, head_dim=32, partial_rotary_factor=1.0)
    checkpoint = Checkpoint.open(exl3.write_exl3(model, tmp_path, [("mul1", 2)], embedding_bits=4))
    fast = triton_backend()
    found, expected = (
        decoder_logits(checkpoint, *each, [(20, 1), (9, 2)], device)
        for each in ((fast, torch.float16), (Backend(page_size=fast.page_size), torch.float32))
    )
    assert relative_error(found, expected) < 5e-3


def test_a_long_step_dequantizes_in_slices(device, monkeypatch):
    monkeypatch.setattr(linear, "MAX_FUSED_TOKENS", 0)
    monkeypatch.setattr(linear, "MAX_SCRATCH_BYTES", 2 * 256 * 256)
    multiply, exact = fused((100, 140), 200, [("mul1", 4), ("mcg", 3)], torch.float16, device)
    x = noise(5, 200, device=device, seed=1)
    assert relative_error(multiply(x)[0], exact(x)) < 2e-3


@needs_gpu
@pytest.mark.parametrize("num_tokens", [1, 64, 256, 1024])
def test_a_real_models_shape_repeats_in_a_cuda_graph(num_tokens):
    multiply, exact = fused((4096, 1024, 1024), 4096, [("mul1", 4)], torch.float16, "cuda")
    x = noise(num_tokens, 4096, device="cuda", seed=1)
    first = multiply(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        partials = multiply(x)
    graph.replay()
    assert torch.equal(partials, first)
    assert relative_error(partials.float().sum(0), exact(x)) < 2e-3


CASES = {
    "alike": ("exl3", ClampedSwiglu(1.702, 2.0), True),
    "ungated": ("wider", "relu2", False),
    "plain shared": ("plain", "silu", False),
}
"""The shared expert, the activation, and whether there are biases."""


def random_expert(hidden, width, kinds, generator, is_gated=True, has_bias=False):
    """As it is stored, and with the exact weights."""
    shapes = (width, hidden), (width, hidden), (hidden, width)
    pairs = [exl3.random_stored(*shape, next(kinds), generator, "cpu") for shape in shapes]
    biases = [torch.randn(size + -size % 128, generator=generator) for size, _ in shapes]
    trimmed = [bias[:size] for bias, (size, _) in zip(biases, shapes, strict=True)]
    experts = (
        Expert(*matrices, *(own if has_bias else []))
        for matrices, own in zip(zip(*pairs, strict=True), (biases, trimmed), strict=True)
    )
    return [each if is_gated else each._replace(gate=None, gate_bias=None) for each in experts]


@pytest.mark.parametrize(
    ("case", "num_tokens"),
    [(case, count) for case in CASES for count in (3, 20, 100, 700)]
    if HAS_GPU
    else [("alike", 3), ("ungated", 17), ("plain shared", 2)],
)
def test_experts_with_mixed_rates_and_padding(case, num_tokens, device, monkeypatch):
    monkeypatch.setattr("exserve.kernels.moe.blocks.MIN_TILES_PER_SPLIT", 1)
    (shared, activation, has_bias), generator = CASES[case], torch.Generator().manual_seed(0)
    hidden, width = (96, 144) if case == "alike" else (112, 80)
    options = cycle([("mul1", 4), ("mul1", 3)]), generator, activation != "relu2", has_bias
    widths = width, width, width + 16 * (shared != "exl3")
    stored, exact = zip(*(random_expert(hidden, each, *options) for each in widths), strict=True)
    last = exact[2] if shared == "plain" else stored[2]
    experts = triton_backend().experts(stored[:2], last, activation, torch.float16, device)
    x = noise(num_tokens, hidden, device=device, seed=1)
    x[-1] = torch.nan
    weights, expert_ids = random_choices(2, 1, num_tokens, device, True)
    expected = sum(
        exact_output(each, activation, x.float()) * (weights * (expert_ids == i)).sum(0)[:, None]
        for i, each in enumerate(exact)
    )
    parts = experts(x, weights, expert_ids)
    assert relative_error(parts[:, :-1].float().sum(0), expected[:-1]) < 3e-3


def test_experts_that_are_only_partly_exl3_are_refused(device):
    stored, exact = random_expert(128, 128, cycle([("mul1", 4)]), torch.Generator())
    with pytest.raises(ModelLoadError, match="only partly EXL3"):
        triton_backend().experts([exact, stored], None, "silu", torch.float16, device)
