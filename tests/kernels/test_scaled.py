"""The GEMM for FP8, FP4 and integers, on slices of published checkpoints and on random codes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.files import read_header
from exserve.engine.checkpoint.weights import Weights
from exserve.engine.layers.base import LinearConfig
from exserve.kernels import reference
from exserve.kernels.backend import Backend, triton_backend
from exserve.kernels.gemm import scaled
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS
from exserve.kernels.gemm.scaled import scaled_linear
from exserve.kernels.moe import reference as moe_reference
from exserve.kernels.moe.interface import Expert
from exserve.kernels.scaled import ScaledMatrix, integer_matrix
from tests.engine.formats.writing import compress, compress_folder, scheme_of
from tests.kernels.batches import decoder_logits, noise
from tests.kernels.test_moe import random_choices
from tests.support.devices import HAS_GPU, relative_error
from tests.support.tiny import write_tiny_model

SLICES = Path(__file__).parents[3] / "shared/format-samples/slices.safetensors"
TOKEN_COUNTS = [3, *([1, 16, 17, 64, 100, 300, MAX_FUSED_TOKENS + 1] if HAS_GPU else [])]
BOUNDS = {torch.float16: 1e-3, torch.bfloat16: 1e-2}
KINDS = {
    "FP8 by row": ("e4m3", 10**6, "float", False),
    "FP8 by block": ("e4m3", 128, "float", False),
    "MXFP8": ("e4m3", 32, "e8m0", False),
    "NVFP4": ("e2m1", 16, "e4m3", False),
    "MXFP4": ("e2m1", 32, "e8m0", False),
    "int8 by row": ("int8", 10**6, "float", True),
    "int8": ("int8", 96, "float", True),
    "int4": ("int4", 64, "float", True),
    "int4 in groups of 24": ("int4", 24, "float", True),
}


@pytest.fixture(autouse=True)
def _let_the_interpreter_multiply_bfloat16(monkeypatch):
    """It would take their bits for integers."""
    if HAS_GPU:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda builder, a, b, *others: dot(builder, widened(a), widened(b), *others),
    )


def random_matrix(kind, num_outputs, num_inputs, device="cpu", seed=0, act_order=False):
    """Of every code but FP8's NaN, and with weights of about 0.1."""
    element, group_size, scale_type, has_zero_points = KINDS[kind]
    rng = torch.Generator().manual_seed(seed)

    def integers(low, high, columns):
        return torch.randint(low, high, (num_outputs, columns), generator=rng)

    values = integers(0, 256, num_inputs // (2 if element in ("int4", "e2m1") else 1))
    if element == "e4m3":
        values[values % 128 == 127] = 0
    inputs = torch.randperm(num_inputs, generator=rng) if act_order else torch.arange(num_inputs)
    num_groups, most = -(-num_inputs // group_size), 8 if element == "int4" else 128
    scales = {
        "float": integers(50, 200, num_groups).bfloat16() / 128,
        "e4m3": integers(48, 64, num_groups).byte(),
        "e8m0": integers(125, 129, num_groups).byte(),
    }[scale_type]
    zero_points = integers(-most, most, num_groups).char().to(device) if has_zero_points else None
    size = 1e-3 if element in ("int8", "e4m3") else 2e-2
    row_scales = (integers(50, 200, 1)[:, 0] * size / 100).to(device)
    tensors = (each.to(device) for each in (values.byte(), scales, inputs // group_size))
    return ScaledMatrix(element, *tensors, zero_points, row_scales, scale_type)


def assert_multiplies(linear, weight, dtype, bias=0, token_counts=TOKEN_COUNTS):
    for num_tokens in token_counts:
        x = noise(num_tokens, len(weight), device=weight.device, dtype=dtype)
        output = linear(reference.reorder(x, linear.order)).float().sum(0)
        assert relative_error(output, x.float() @ weight + bias) < BOUNDS[dtype]


def opened(tensors, folder, config=None):
    """One module's tensors, through the checks and the format that a checkpoint's would meet."""
    save_file({f"m.{part}": each for part, each in tensors.items()}, folder / "m.safetensors")
    weights = Weights.detect(folder, config or {}, read_header(folder / "m.safetensors"))
    weights.check_linear(LinearConfig.one("m", *tensors["sizes"].tolist()))
    return weights.format_of("m"), weights.tensors


@pytest.mark.skipif(not SLICES.exists(), reason="the slices are not in the repository")
def test_slices_of_published_checkpoints(device, tmp_path):
    samples = {}
    for key, tensor in load_file(SLICES).items():
        name, _, part = key.rpartition(".")
        samples.setdefault(name, {})["weight_scale" if part == "scale" else part] = tensor
    assert len(samples) == 13
    for name, tensors in samples.items():
        format_, stored = opened(tensors | {"sizes": torch.tensor([256, 256])}, tmp_path)
        assert name.startswith(format_.name.lower())
        matrix = format_.read("m", stored, lambda key, own=tensors: own[key[2:]].to(device))
        expected = (tensors["expected"].T if "fp8" in name else tensors["expected"]).to(device)
        assert torch.equal(format_.dequantize(matrix).T, expected), name
        for dtype in BOUNDS if HAS_GPU else [torch.float16]:
            linear = format_.make_linear([matrix], None, triton_backend(), dtype)
            assert_multiplies(linear, expected, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_is_dequantized_exactly_and_multiplied(kind, device):
    matrix = random_matrix(kind, 136, 224, device)
    linear, weight = scaled_linear([matrix], None), matrix.decode()
    rows = linear.dequantize(range(136), torch.float32).T
    if linear.order is not None:
        rows = torch.zeros_like(weight).index_add_(0, linear.order.long(), rows)
    assert torch.allclose(rows, weight, rtol=1e-6, atol=0)
    assert (linear.order is None) == ("24" not in kind)
    for dtype in BOUNDS if HAS_GPU else [torch.bfloat16]:
        assert_multiplies(linear, weight, dtype)


@pytest.mark.parametrize("other", ["int8", "NVFP4"])
def test_matrices_side_by_side_in_act_order_with_a_bias(other, device, monkeypatch):
    monkeypatch.setattr(scaled, "MAX_SCRATCH_BYTES", 1)
    monkeypatch.setattr(scaled, "MAX_FUSED_TOKENS", 3)
    first = random_matrix("int8", 96, 128, device, act_order=True)
    second = replace(random_matrix(other, 72, 128, device, seed=1), g_idx=first.g_idx)
    bias, weight = noise(168, device=device), torch.cat([first.decode(), second.decode()], 1)
    linear = scaled_linear([first, second], bias)
    assert (linear.order is not None) == (other == "int8")
    assert_multiplies(linear, weight, torch.float16, bias, [3, 4])


@pytest.mark.parametrize("kind", ["FP8 by block", "NVFP4", "int4"])
@pytest.mark.parametrize("act_order", [False, True])
def test_shards_keep_their_weights(kind, act_order, device):
    matrix = random_matrix(kind, 16, 320, device, act_order=act_order)
    weight, (ordered, order) = matrix.decode(), matrix.sort_inputs()
    assert torch.equal(ordered.decode(), weight[order] if act_order else weight)
    shard = matrix.select_inputs(slice(72, 272)).select_outputs(torch.tensor([9, 2, 2]))
    assert torch.equal(shard.decode(), weight[72:272, [9, 2, 2]])
    assert_multiplies(scaled_linear([shard], None), shard.decode(), torch.float16)


@pytest.mark.parametrize(
    ("kind", "dtype", "num_tokens"),
    [
        ("FP8 by block", torch.bfloat16, 3),
        ("MXFP4", torch.float16, 300 if HAS_GPU else 20),
        ("int4", torch.bfloat16, 3),
    ],
)
def test_experts(kind, dtype, num_tokens, device):
    """Those of 4-bit integers are GPTQ's, each in an order of its own."""

    def expert(seed):
        shapes = enumerate([(96, 128), (96, 128), (128, 96)], 3 * seed)
        matrices = [random_matrix(kind, *s, seed=i, act_order=kind == "int4") for i, s in shapes]
        if kind == "int4":
            matrices = [replace(m, scales=m.scales / 64, row_scales=None) for m in matrices]
        biases = [noise(each.shape[1], device="cpu", seed=seed) for each in matrices]
        return Expert(*map(integer_matrix, matrices), *biases)

    experts, x = [expert(seed) for seed in range(4)], noise(num_tokens, 128, device=device) / 4
    x, choices = x.to(dtype), random_choices(3, 2, num_tokens, device, has_shared=True)
    ours = triton_backend().experts(experts[:3], experts[3], "silu", dtype, device)
    exact = moe_reference.Experts(experts[:3], experts[3], "silu", torch.float32, device)
    found, wanted = ours(x, *choices)[:, :-1].float().sum(0), exact(x.float(), *choices)[0, :-1]
    assert relative_error(found, wanted) < 3 * BOUNDS[dtype]


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "W8A8", "W8A16", "W4A16", "W4A16_ASYM"]
)
def test_weights_take_at_most_a_twentieth_more_than_their_file(preset, tmp_path):
    tensors, _ = compress(noise(256, 1024, device="cpu"), scheme_of(preset))
    tensors = {
        k: v.bfloat16() if k == "weight_scale" and "W" in preset else v for k, v in tensors.items()
    }
    format_, stored = opened(tensors | {"sizes": torch.tensor([256, 1024])}, tmp_path)
    matrix = format_.read("m", stored, lambda key: tensors[key[2:]])
    linear = format_.make_linear([matrix], None, triton_backend(), torch.float16)
    packed = linear.weights if hasattr(linear, "weights") else linear.matrix
    order_bytes = 0 if hasattr(linear, "weights") else packed.order.nbytes
    assert packed.nbytes - order_bytes <= 1.05 * sum(each.nbytes for each in tensors.values())
    assert format_.device_bytes("m", stored) == pytest.approx(packed.nbytes, rel=0.03)


def test_the_decoder_gives_the_references_logits_on_mixed_formats(device, tmp_path):
    schemes = {
        "q_proj": scheme_of("W4A16"),
        ("k_proj", "gate_proj"): scheme_of("FP8_BLOCK"),
        ("up_proj", "o_proj"): scheme_of("NVFP4"),
        "down_proj": scheme_of("W4A16_ASYM", group_size=32),
    }
    folder = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    compress_folder(folder, tmp_path / "twin", schemes)
    fast = triton_backend()
    plain = Backend(page_size=fast.page_size)
    found = decoder_logits(Checkpoint.open(folder), fast, torch.float16, [(0, 7)], device)
    twin = Checkpoint.open(tmp_path / "twin")
    assert (
        relative_error(found, decoder_logits(twin, plain, torch.float32, [(0, 7)], device)) < 5e-3
    )
