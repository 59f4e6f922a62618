"""What only the CUDA GEMM has. On Hopper, test_gemm.py and test_moe.py run it too."""

import re

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from exserve.kernels import reference
from exserve.kernels.fp8.linear import fp8_linear
from exserve.kernels.gemm import matmul
from exserve.kernels.gemm.layout import EXL2_HEADER_WORDS, GPTQ_HEADER_WORDS
from exserve.kernels.gemm.linear import exl2_linear, gptq_linear
from exserve.kernels.gptq import GptqMatrix
from exserve.kernels.hopper import gemm
from exserve.kernels.linear import MAX_SPLIT_K
from exserve.kernels.metadata import LoraStack
from tests.kernels.batches import noise
from tests.kernels.matrices import MIXES, packed
from tests.kernels.test_lora_slots import filled_stack, step
from tests.support.devices import needs_hopper, relative_error
from tests.support.gptq_packer import pack_gptq
from tests.support.nvrtc import compiler_report


def gptq(num_inputs, num_outputs, group_size=128):
    """A linear layer, and the exact [inputs, outputs] weights that it stands for."""
    weight = noise(num_outputs, num_inputs, device="cpu", dtype=torch.float32) / num_inputs**0.5
    tensors, exact = pack_gptq(weight, group_size)
    tensors = {name: each.cuda() for name, each in tensors.items()}
    return gptq_linear([GptqMatrix.from_stored(**tensors, zero_offset=1)], None), exact.T.cuda()


def exl2_pair(is_compact):
    """A gate and an up projection with one order of inputs, whose tiles differ in width."""
    mixes = [(8, 128, 32), (4, 256, 128), (2, 256, 64)], [(5, 384, 64), (3, 256, 32)]
    matrices, weights = zip(*(packed(mix, 1152, "cuda") for mix in mixes), strict=True)
    return exl2_linear(matrices, None, is_compact), torch.cat(weights, 1)


GATED = {
    "GPTQ": lambda: gptq(640, 2 * 1152, 64),
    "EXL2": lambda: exl2_pair(False),
    "compact EXL2": lambda: exl2_pair(True),
}


@pytest.mark.parametrize("tokens", gemm.BUDGETS)
@pytest.mark.parametrize(
    "kind",
    [
        {"header_words": 0},
        {"header_words": 0, "is_gated": True, "has_deltas": True},
        {"header_words": GPTQ_HEADER_WORDS, "has_one_header": False},
        {"header_words": GPTQ_HEADER_WORDS, "is_grouped": True, "is_gated": True},
    ],
    ids=["EXL2", "gated EXL2 with adapters", "small groups", "gated experts"],
)
def test_it_compiles_with_overlapped_multiplications(tokens, kind):
    report = compiler_report("gemm", gemm.macros(tokens, **kind))
    assert f"Used {gemm.BUDGETS[tokens].registers} registers" in report  # `setmaxnreg` needs them.
    assert not re.search(r"serialized|injected|ignored|warning", report)


@pytest.mark.parametrize("header_words", [0, GPTQ_HEADER_WORDS])
def test_it_compiles_so_in_fp8_too(header_words):
    report = compiler_report("gemm", gemm.macros(128, header_words, is_gated=True, is_fp8=True))
    assert f"Used {gemm.BUDGETS[128].registers} registers" in report
    assert not re.search(r"serialized|injected|ignored|warning", report)


@pytest.mark.parametrize("tokens", gemm.BUDGETS)
def test_the_usual_gptq_kernel_spills_nothing(tokens):
    assert " 0 bytes spill stores" in compiler_report(
        "gemm", gemm.macros(tokens, GPTQ_HEADER_WORDS)
    )


def test_splits_fill_the_card_in_short_steps_only(monkeypatch):
    monkeypatch.setattr(gemm, "num_multiprocessors", lambda: 132)
    choose = gemm.choose_splits.__wrapped__
    assert [choose(1, 32, outputs) for outputs in (4096, 6144, 28672)] == [MAX_SPLIT_K, 5, 1]
    assert choose(1, 2, 4096) == 2
    assert choose(4096, 112, 4096) == 1


@pytest.mark.parametrize(("num_tiles", "num_outputs"), [(32, 24576), (40, 13824), (8, 1536)])
def test_in_fp8_a_step_splits_as_the_graph_that_would_hold_it(num_tiles, num_outputs, monkeypatch):
    monkeypatch.setattr(gemm, "num_multiprocessors", lambda: 132)
    choose = gemm.choose_splits.__wrapped__
    for size in 256, 384, 512, 640:
        steps = range(size - 127, size + 1)
        assert len({choose(each, num_tiles, num_outputs, True) for each in steps}) == 1


@pytest.mark.parametrize(("width", "is_fused"), [(128, True), (120, False)])
def test_a_padded_matrix_leaves_its_adapters_to_another_launch(
    width, is_fused, device, monkeypatch
):
    linear = exl2_linear([packed(MIXES[-2], 128, device)[0]], None)
    stack = filled_stack(640, (width - 16, 8, 8), (8, 8, 8), torch.float16, device)
    _, x, adapters = step(600, stack, torch.float16)
    linear.is_on_hopper = True
    monkeypatch.setattr("exserve.kernels.gemm.linear.shrink", lambda *_: None)
    monkeypatch.setattr(gemm, "gemm", lambda *_: x)
    assert (linear.fused(x, stack, adapters, False) is x) == is_fused


@needs_hopper
@pytest.mark.parametrize("header_words", [0, EXL2_HEADER_WORDS, GPTQ_HEADER_WORDS])
@pytest.mark.parametrize("num_splits", [1, 3])
def test_every_block_size_gives_the_bits_of_the_triton_gemm(header_words, num_splits):
    if header_words == GPTQ_HEADER_WORDS:
        linear, _ = gptq(640, 352, 32)
    else:
        linear = exl2_linear([packed(MIXES[-2], 352, "cuda")[0]], None, bool(header_words))
    x, bias = noise(300, 640, device="cuda"), noise(352, device="cuda")
    expected = matmul.gemm(x, linear.matrix, bias, matmul.Tiling(128, num_splits))
    for num_tokens in 1, 8, 9, 32, 33, 65, 300:
        actual = gemm.gemm(x[:num_tokens], linear.matrix, bias, num_splits)
        assert torch.equal(actual.to(expected), expected[:, :num_tokens])


@needs_hopper
@pytest.mark.parametrize("num_tokens", [1, 13, 20, 40, 5000])
@pytest.mark.parametrize("kind", GATED)
def test_swiglu_in_the_same_launch(kind, num_tokens):
    (linear, weight), x = GATED[kind](), noise(num_tokens, 640, device="cuda")
    gate, up = (x.float() @ weight).chunk(2, dim=1)
    actual = gemm.gemm(reference.reorder(x, linear.order), linear.matrix, None, 1, is_gated=True)
    assert max(map(relative_error, actual[0][::7], (functional.silu(gate) * up)[::7])) < 2e-3


@needs_hopper
@pytest.mark.parametrize("num_tokens", [129, 256, 633])
@pytest.mark.parametrize("kind", GATED)
def test_swiglu_in_the_same_launch_in_fp8(kind, num_tokens, monkeypatch):
    exact, _ = GATED[kind]()
    linear = fp8_linear(exact, None, torch.float16)
    x = noise(num_tokens, 640, device="cuda") / (1 + torch.arange(num_tokens).cuda()[:, None] % 7)
    x = reference.reorder(x, linear.order)
    monkeypatch.setattr(gemm, "choose_splits", lambda *_: 1)
    actual = linear.fused(x, None, None, True)[0]
    monkeypatch.setattr("exserve.kernels.fp8.linear.MAX_TOKENS_ON_HOPPER", 0)
    monkeypatch.setattr("exserve.kernels.fp8.linear.MAX_FUSED_TOKENS", 0)
    gate, up = linear(x)[0].float().chunk(2, dim=1)  # From cuBLAS.
    assert max(map(relative_error, actual[::7], (functional.silu(gate) * up)[::7])) < 5e-3


@needs_hopper
@pytest.mark.parametrize(
    ("num_inputs", "widths", "ranks", "num_tokens", "is_gated"),
    [
        (256, (264, 64, 72), (16, 12, 21), 700, False),
        (4096, (128, 8, 8), (16, 0, 8), 600, False),
        (128, (384, 256, 128), (16, 8, 40), 1100, True),
        *((128, (384, 256, 128), (16, 8, 40), size, True) for size in (1, 8, 13)),
    ],
)
def test_the_gemm_adds_adapters_before_it_stores(num_inputs, widths, ranks, num_tokens, is_gated):
    linear, weight = gptq(num_inputs, sum(widths))
    stack = filled_stack(num_inputs, widths, ranks, torch.float16, "cuda")
    _, x, adapters = step(num_tokens, stack, torch.float16)
    adapters[128:256], adapters[256:400] = 0, 3
    expected = x.float() @ weight
    wide = LoraStack(stack.a.float(), stack.b.float(), stack.owners)
    reference.add_lora(expected, x.float(), wide, adapters)
    if is_gated:
        gate, up = expected.chunk(2, dim=1)
        expected = functional.silu(gate) * up
    for _ in range(2):  # The second finds any buffer as the first left it.
        actual = linear.fused(x, stack, adapters, is_gated).float().sum(0)
        assert max(map(relative_error, actual, expected)) < 3e-3
