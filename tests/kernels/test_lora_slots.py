"""Stacks as a model has them. On Hopper these go to the CUDA kernel, and elsewhere to Triton."""

from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.layers.base import LinearConfig
from exserve.engine.layers.lora import LoraStacks
from exserve.kernels import lora, reference
from exserve.kernels.hopper import lora as hopper
from exserve.kernels.metadata import LoraStack
from tests.support.devices import needs_gpu, relative_error
from tests.support.nvrtc import compiler_report

MODULES, NUMBERS = ("q", "k", "v"), (7, 3, 9)
HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


def filled_stack(num_inputs, widths, ranks, dtype, device, numbers=NUMBERS):
    """Adapter 3 leaves some of its ranks to an earlier one's weights, and 9 does not change `v`."""
    config = LinearConfig(MODULES, widths, num_inputs, False)
    limits = LoraLimits(len(numbers), dict(zip(MODULES, ranks, strict=True)))
    stack = LoraStacks(limits, torch.device(device), dtype).stack(config, None, None)()
    for matrix, (slot, number) in product(stack.layout.matrices, enumerate(numbers)):
        first_output, num_outputs, first, rank = matrix
        start, outputs = first + slot * rank, slice(first_output, first_output + num_outputs)
        generator = torch.Generator().manual_seed(number + first_output)
        a, b = (torch.randn(rank, size, generator=generator) for size in (num_inputs, num_outputs))
        stack.a[start : start + rank] = a / num_inputs**0.5
        stack.b[outputs, start : start + rank] = b.T
        if number != 9 or matrix != stack.layout.matrices[-1]:
            stack.owners[start : start + (rank - 3 if number == 3 else rank)] = number
    return stack


def step(num_tokens, stack, dtype):
    generator = torch.Generator().manual_seed(num_tokens)
    x = torch.randn(num_tokens, stack.a.shape[1], generator=generator).to(stack.a)
    output = torch.randn(num_tokens, len(stack.b) + 8, generator=generator).to(x.device, dtype)
    choices = torch.randint(7, (num_tokens,), generator=generator)
    choices[:4] = torch.arange(4)[:num_tokens]
    return output, x, stack.owners.new_tensor([7, 3, 9, 0, 7, 7, 7])[choices]


def on_gpu(*values):
    return pytest.param(*values, marks=needs_gpu)


@pytest.mark.parametrize(
    ("num_tokens", "num_inputs", "widths", "ranks", "dtype", "output_dtype"),
    [
        (1, 72, (136, 8, 40), (16, 16, 16), HALF, FULL),
        (21, 200, (136, 8, 40), (12, 0, 21), HALF, HALF),
        on_gpu(8, 4096, (4096, 1024, 1024), (16, 16, 16), HALF, FULL),
        on_gpu(70, 4360, (8456, 64, 72), (16, 8, 12), HALF, FULL),
        on_gpu(70, 4360, (4168, 64, 72), (16, 8, 12), HALF, HALF),
        on_gpu(300, 4360, (2120, 64, 72), (16, 16, 16), HALF, HALF),
        on_gpu(12, 520, (136, 8, 40), (64, 40, 16), BRAIN, BRAIN),
        on_gpu(600, 520, (136, 8, 40), (64, 40, 16), BRAIN, BRAIN),
    ],
)
def test_slots_match_the_reference(
    num_tokens, num_inputs, widths, ranks, dtype, output_dtype, device
):
    stack = filled_stack(num_inputs, widths, ranks, dtype, device)
    before, x, adapters = step(num_tokens, stack, output_dtype)
    actual, expected = before.clone(), before.to(FULL, copy=True)
    assert hopper.takes(actual, x, stack)
    lora.add_lora(actual, x, stack, adapters)
    wide = LoraStack(stack.a.float(), stack.b.float(), stack.owners)
    reference.add_lora(expected, x.float(), wide, adapters)
    tolerance = 2 * torch.finfo(dtype).eps
    assert max(map(relative_error, actual, expected)) < tolerance < relative_error(before, expected)
    assert torch.equal(actual[adapters == 0], before[adapters == 0])
    assert torch.equal(actual[:, -8:], before[:, -8:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [HALF, FULL], ids=str)
def test_a_slots_overflow_saturates_and_reaches_no_other_token(dtype, device):
    stack = filled_stack(64, (64, 8, 8), (16, 0, 16), HALF, device)
    output, x, adapters = step(6, stack, dtype)
    expected = output.clone()
    lora.add_lora(expected, x.abs(), stack, adapters)
    stack.a[stack.owners == 9] = 60_000
    stack.a[stack.owners == -1] = torch.nan
    lora.add_lora(output, x.abs(), stack, adapters)
    assert output.isfinite().all()
    assert torch.equal((output == expected).all(1), adapters != 9)


@needs_gpu
def test_a_tokens_bits_depend_on_neither_its_step_nor_its_slot(device):
    shape = 4360, (136, 8, 40), (16, 32, 16), HALF, device
    stack, moved = filled_stack(*shape), filled_stack(*shape, numbers=NUMBERS[::-1])
    whole, x, adapters = step(600, stack, HALF)
    few = whole[-5:].clone()
    lora.add_lora(whole, x, stack, adapters)
    lora.add_lora(few, x[-5:].clone(), moved, adapters[-5:].clone())
    assert torch.equal(few, whole[-5:])


def test_there_are_just_enough_jobs_for_any_mix_of_adapters():
    most = {}
    for counts in product(range(14), repeat=3):
        num_jobs = sum(-(-count // 4) for count in counts)
        most[sum(counts)] = max(most.get(sum(counts), 0), num_jobs)
    assert all(hopper.most_jobs(num_tokens, 3, 4) == most[num_tokens] for num_tokens in range(14))


@pytest.mark.parametrize(
    ("widths", "num_slots", "rank"), [((64, 4, 4), 2, 16), ((64, 8, 8), 33, 8), ((64, 8, 8), 2, 72)]
)
def test_other_stacks_stay_with_triton(widths, num_slots, rank):
    stack = filled_stack(64, widths, (rank,) * 3, HALF, "cpu", range(num_slots))
    output, x, _ = step(1, stack, HALF)
    assert not hopper.takes(output, x, stack)


@pytest.mark.parametrize("is_fp32", [False, True])
def test_a_decode_steps_kernel_compiles_without_spills(is_fp32):
    groups, window = hopper.SHORT_JOBS
    sizes = {"BLOCKS": hopper.CLUSTER_BLOCKS, "TILES": 1, "GROUPS": groups, "WINDOW": window}
    report = compiler_report("lora", {**sizes, "IS_BFLOAT16": False, "IS_FP32_OUTPUT": is_fp32})
    assert " 0 bytes spill stores" in report
