"""The batch-invariant kernels give a token the same bits in any step, and the right values."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from exserve.kernels.backend import Backend, triton_backend, with_invariance
from exserve.kernels.exl3.linear import Exl3Linear
from exserve.kernels.gemm.linear import exl2_linear, gptq_linear
from exserve.kernels.gemm.scaled import scaled_linear
from exserve.kernels.gptq import GptqMatrix
from exserve.kernels.linear import dense_linear
from exserve.kernels.linear_attention.params import LinearAttentionParams
from exserve.kernels.metadata import LoraStack
from exserve.kernels.moe.interface import Expert, Router
from exserve.kernels.moe.routing import Routing
from exserve.kernels.scaled import ScaledMatrix
from tests.kernels.batches import noise
from tests.kernels.matrices import MIXES, packed
from tests.kernels.recurrent import NEMOTRON, QWEN3_5, Row, random_weights, state_batch, with_drafts
from tests.support.devices import HAS_GPU, relative_error
from tests.support.exl3 import random_stored
from tests.support.gptq_packer import pack_gptq

ops = with_invariance(triton_backend())

SIZES = (1, 17, 33, 100, 300, 512, 600) if HAS_GPU else (1, 33)
SMALL = LinearAttentionParams("gated_delta_net", 1, 2, 24, 20, 4, 1e-6)
LAYERS = [QWEN3_5, NEMOTRON] if HAS_GPU else [SMALL, replace(SMALL, kind="mamba2")]

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),
    pytest.mark.usefixtures("tensor_core_order"),
]


def gptq(num_inputs, num_outputs, device, seed=0):
    weight = noise(num_outputs, num_inputs, device="cpu", dtype=torch.float32, seed=seed) / 16
    tensors = {name: each.to(device) for name, each in pack_gptq(weight, 64)[0].items()}
    return GptqMatrix.from_stored(**tensors, zero_offset=1)


def linear_of(kind, device):
    """A `Linear`, and its [inputs, outputs]. Most have too few tiles for equal segments."""
    size = 1408 if HAS_GPU else 384
    if kind in ("plain", "wide", "bfloat16"):
        num_outputs = 200 if kind != "wide" else 20_000 if HAS_GPU else 1160
        weight = noise(num_outputs, 136 if kind == "wide" else size - 8, device=device) / 16
        weight = weight.bfloat16() if kind == "bfloat16" else weight
        return dense_linear([weight], None), weight.T
    if kind == "exl2":
        matrix, exact = packed(MIXES[-1], 128, device)
        return exl2_linear([matrix], None), exact
    if kind == "exl3":
        matrix, _ = random_stored(256, 128, ("mcg", 4), torch.Generator().manual_seed(0), device)
        return Exl3Linear([matrix], None), matrix.decode()
    matrix = gptq(size, 160, device)
    if kind == "scaled":
        scales = 1 + noise(160, device=device, dtype=torch.float32) / 8
        scaled = replace(ScaledMatrix.of(matrix), row_scales=scales)
        return scaled_linear([scaled], None), matrix.decode() * scales
    matrices = [matrix, replace(matrix, g_idx=matrix.g_idx.flip(0))][: 1 + (kind == "unfused")]
    return gptq_linear(matrices, None), torch.cat([each.decode() for each in matrices], dim=1)


@pytest.mark.parametrize(
    "kind", ["plain", "wide", "gptq", "unfused", "exl2", "scaled", "exl3", *["bfloat16"] * HAS_GPU]
)
def test_a_linear_layer(kind, device, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr("exserve.kernels.invariant.linear.MAX_FUSED_TOKENS", 40)
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float16
    linear, weight = linear_of(kind, device)
    bias = noise(weight.shape[1], device=device, dtype=dtype, seed=1)
    linear = ops.invariant_linear(linear, bias)
    x = noise(SIZES[-1] + 20, len(weight), device=device, dtype=dtype, seed=2)
    ordered = x if linear.order is None else x[:, linear.order]
    (whole,) = linear(ordered)
    expected = x.float() @ weight.float() + bias
    assert relative_error(whole, expected) < (1e-2 if kind == "bfloat16" else 3e-3)
    for size in SIZES:
        assert torch.equal(linear(ordered[-size:])[0], whole[-size:]), size


@pytest.mark.parametrize("kind", ["plain", *["gptq"] * HAS_GPU])
def test_a_mixture_of_experts(kind, device):
    hidden, sizes = (1024, (1, 17, 300, 600)) if HAS_GPU else (128, (1, 18))

    def matrix(num_inputs, num_outputs, seed):
        stored = gptq(num_inputs, num_outputs, device, seed)
        return stored if kind == "gptq" else stored.decode().T.half()

    stored = [
        Expert(matrix(hidden, 128, i), matrix(hidden, 128, 9 + i), matrix(128, hidden, i))
        for i in range(5)
    ]
    router = Router(Routing(4, 2, shared_expert="gated"), noise(5, hidden, device=device) / 16)
    x = noise(sizes[-1], hidden, device=device, seed=1)

    def outputs(backend, sizes):
        experts = backend.experts(stored[:4], stored[4], "silu", x.dtype, device)
        for size in sizes:
            slots = torch.zeros(size, dtype=torch.int32, device=device)
            yield experts(x[-size:], *backend.route(x[-size:], router, slots))

    *fewer, whole = outputs(ops, sizes)
    assert relative_error(whole.float().sum(0), next(outputs(Backend(), sizes[-1:]))[0]) < 1e-2
    assert all(torch.equal(each, whole[:, -each.shape[1] :]) for each in fewer)


def test_an_adapter_in_any_slot(device):
    a, b = noise(48, 264, device=device) / 16, noise(136, 48, device=device, seed=1) / 8
    owners = torch.tensor([1] * 12 + [-1] * 4 + [2] * 32, dtype=torch.int32, device=device)
    x = noise(130, 264, device=device, seed=2)

    def added(x, adapters, shift):
        output = x.new_zeros(len(x), 136)
        stack = LoraStack(a.roll(shift, 0), b.roll(shift, 1), owners.roll(shift))
        ops.add_lora(output, x, stack, owners.new_tensor(adapters))
        return output

    whole = added(x, [2, 1] * 65, 0)
    assert relative_error(whole[-1], b[:, :12].float() @ (a[:12].float() @ x[-1].float())) < 3e-3
    assert torch.equal(added(x[1:6:2].contiguous(), [1] * 3, 32), whole[1:6:2])


@pytest.mark.parametrize("params", LAYERS, ids=lambda each: each.kind)
def test_a_recurrent_layer_under_any_chunking(params, device):
    dtype = torch.float16 if HAS_GPU or params.is_delta_rule else torch.float32
    params = replace(params, max_drafts=2)
    weights, width = random_weights(params, device), params.projected_width + params.gates_width
    inputs = noise(1, 9, width, device=device, dtype=dtype)
    cache = torch.full((6, params.state_size), torch.nan, device=device)

    def step(*rows, backend=ops, num_padding=0):
        parts = [inputs[:, row.start : row.start + row.count] for row in rows]
        projected = torch.cat([*parts, inputs[:, :num_padding]], dim=1)
        gates, batch = (
            projected[..., params.projected_width :],
            state_batch(rows, device, num_padding),
        )
        output = backend.linear_attention(
            projected, gates, weights, cache, batch, params, None, dtype
        )
        return output[: len(output) - num_padding]

    expected = step(Row(0, 9, 0), backend=Backend())
    whole = step(Row(0, 9, 0, snapshot=1, offset=4))
    assert relative_error(whole, expected) < 1e-2
    assert torch.equal(step(Row(0, 1, 2)), whole[:1])
    # A decode with two draft tokens, beside a row that starts from the snapshot.
    rows = *with_drafts(1, 2, 2), Row(4, 3, 1)
    assert torch.equal(step(*rows, num_padding=2), whole[1:7])
    assert torch.equal(step(Row(7, 1, 1), Row(3, 2, 2)), whole[[7, 3, 4]])
    assert torch.equal(step(Row(8, 1, 1)), whole[8:])
