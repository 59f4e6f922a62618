import pytest
import torch

pytest.importorskip("triton")

from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.layers.base import LinearConfig
from exserve.engine.layers.lora import LoraStacks
from exserve.kernels import lora, reference
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS
from exserve.kernels.linear import sum_partials
from exserve.kernels.metadata import LoraStack
from tests.support.devices import relative_error


def stack_and_inputs(num_tokens, num_inputs, num_ranks, device):
    generator = torch.Generator().manual_seed(num_tokens)

    def noise(*shape):
        return (torch.randn(shape, generator=generator) / shape[1] ** 0.25).half().to(device)

    owners = torch.arange(num_ranks, dtype=torch.int32, device=device) * 3 // num_ranks + 1
    adapters = torch.arange(1, num_tokens + 1, dtype=torch.int32, device=device) % 4
    stack = LoraStack(noise(num_ranks, num_inputs), noise(150, num_ranks), owners)
    return stack, noise(num_tokens, num_inputs), adapters, noise(num_tokens, 160)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("num_tokens", "num_inputs", "num_ranks"),
    [(1, 128, 8), (19, 2200, 72), (70, 200, 264), (MAX_FUSED_TOKENS + 1, 64, 8)],
)
def test_adapters_match_the_reference(
    num_tokens, num_inputs, num_ranks, dtype, device, monkeypatch
):
    monkeypatch.setattr(lora, "MAX_PARTIAL_BYTES", 12_000)
    stack, x, adapters, before = stack_and_inputs(num_tokens, num_inputs, num_ranks, device)
    actual, expected = before.to(dtype, copy=True), before.float()
    lora.add_lora(actual, x, stack, adapters)
    wide = LoraStack(stack.a.float(), stack.b.float(), stack.owners)
    reference.add_lora(expected, x.float(), wide, adapters)
    assert relative_error(actual, expected) < 2e-3 < relative_error(before, expected)
    assert torch.equal(actual[adapters == 0], before[adapters == 0].to(dtype))
    assert torch.equal(actual[:, 150:], before[:, 150:].to(dtype))


def test_a_long_shrink_bounds_its_partial_sums(device, monkeypatch):
    stack, x, adapters, _ = stack_and_inputs(150, 72, 24, device)
    sizes, buffers = [], lora._buffers
    monkeypatch.setattr(lora, "MAX_PARTIAL_BYTES", 6_000)
    monkeypatch.setattr(lora, "_buffers", lambda *each: sizes.append(each[1]) or buffers(*each))
    expected = (x.float() @ stack.a.float().T) * (adapters[:, None] == stack.owners)
    shrunk = lora.shrink(x, stack, adapters).transpose(0, 1).flatten(1)
    assert relative_error(shrunk, expected) < 1e-3
    assert sizes == [64, 64, 22]


@pytest.mark.parametrize("widths", [(256, 128, 128), (200, 40, 150)])
def test_a_panel_reads_all_the_ranks_of_its_own_matrices(widths, device):
    config = LinearConfig(("q", "k", "v"), widths, 64, False)
    limits = LoraLimits(3, {"q": 12, "v": 5})
    stack = LoraStacks(limits, torch.device(device), torch.float16).stack(config, None, None)()
    assert stack.band < len(stack.a) or widths[0] % 128
    torch.manual_seed(0)
    stack.a.normal_(std=0.1)
    stack.owners.fill_(1)
    stack.b[: widths[0], :36].normal_()
    stack.b[-widths[2] :, 36:51].normal_()
    x, adapters = torch.randn(3, 64).to(stack.a), stack.owners.new_ones(3)
    actual, expected = torch.zeros(2, 3, sum(widths), device=device)
    lora.add_lora(actual, x, stack._replace(layout=None), adapters)
    reference.add_lora(expected, x, stack, adapters)
    assert relative_error(actual, expected) < 2e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("module", [reference, lora])
def test_a_nan_stays_in_its_own_adapters_rows(module, device):
    stack, x, adapters, output = stack_and_inputs(8, 128, 24, device)
    stack.a[stack.owners == 2] = torch.nan
    module.add_lora(output, x, stack, adapters)
    assert torch.equal(output.isfinite().all(1), adapters != 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("module", [reference, lora])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_an_overflow_saturates_and_stays_in_its_own_adapters_rows(module, dtype, device):
    stack, x, adapters, before = stack_and_inputs(8, 128, 24, device)
    output, expected = before.to(dtype, copy=True), before.to(dtype, copy=True)
    module.add_lora(expected, x.abs(), stack, adapters)
    stack.a[stack.owners == 2] = 60_000
    module.add_lora(output, x.abs(), stack, adapters)
    assert sum_partials(output[None]).isfinite().all()
    assert torch.equal((output == expected).all(1), adapters != 2)
