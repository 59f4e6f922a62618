"""exserve's kernels on a GPU, beside those of the packages fla-core and humming-kernels.

Gated DeltaNet includes the convolution, the gates and the output norm. exserve's experts include
sorting the tokens and SwiGLU, and Humming's include neither. With 8-bit activations, exserve keeps
short steps in 16 bits, as it does in a model.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.machine import describe_machine
from benchmarks.markdown import heading, table
from exserve.kernels.backend import triton_backend
from exserve.kernels.fp8.linear import fp8_linear
from exserve.kernels.gemm.linear import gptq_linear
from exserve.kernels.gptq import GptqMatrix
from exserve.kernels.linear import Linear, sum_partials
from exserve.kernels.linear_attention.fused import linear_attention
from exserve.kernels.linear_attention.params import LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata
from exserve.kernels.moe.interface import Expert, Experts

DEVICE = torch.device("cuda")
DELTA_NET = LinearAttentionParams("gated_delta_net", 16, 32, 128, 128, 4, 1e-6)
NUM_EXPERTS, TOP_K, HIDDEN_SIZE, EXPERT_SIZE = 256, 8, 2048, 512
"""Those are Qwen3.5-35B-A3B's, and the dense matrices are Llama 3 8B's, as inputs and outputs."""
MATRICES = ((4096, 6144), (4096, 4096), (4096, 28_672), (14_336, 4096))
GROUP_SIZE = 128
NUM_LAYERS, NUM_REPLAYS = 8, 8
"""Each layer has its own weights, routes or states. Only one row's states fit in the L2 cache."""

Launch = Callable[[], object]
Subject = Callable[[int, int, int], Launch]
"""From a layer's number, a step's rows and the tokens of each."""


def main() -> None:
    kinds: dict[str, tuple[Mapping[str, Subject], Sequence[tuple[int, int]]]] = {
        "delta-net": (
            {
                "exserve": _our_delta_net,
                "fla-core": _their_delta_net,
                "Its delta rule alone": partial(_their_delta_net, is_whole=False),
            },
            [(1, 1), (8, 1), (64, 1), (256, 1), (1, 512), (1, 8192), (16, 512)],
        ),
        "dense": (
            {
                f"{name}, {bits}-bit activations": partial(subject, bits)
                for bits in (16, 8)
                for name, subject in (("exserve", _our_dense), ("Humming", _their_dense))
            },
            [(1, 1), (8, 1), (64, 1), (256, 1), (1, 512), (8, 512)],
        ),
        "experts": (
            {"exserve": _our_experts, "Humming": _their_experts},
            [(1, 1), (8, 1), (64, 1), (256, 1), (8, 512)],
        ),
    }
    parser = argparse.ArgumentParser("python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("kind", choices=kinds)
    subjects, steps = kinds[parser.parse_args().kind]
    rows = []
    for num_rows, length in steps:
        times = [_time_us(each, num_rows, length) for each in subjects.values()]
        rows.append([f"{num_rows} of {length:,}", *(f"{each:,.1f}" for each in times)])
    print(heading("one layer, in microseconds", describe_machine()), end="\n\n")
    print(table(["Rows of tokens", *subjects], rows))


@torch.inference_mode()
def _time_us(subject: Subject, num_rows: int, length: int) -> float:
    layers = [subject(number, num_rows, length) for number in range(NUM_LAYERS)]
    for launch in layers:
        launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for launch in layers:
            launch()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(NUM_REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end) / NUM_REPLAYS / NUM_LAYERS)


def _our_delta_net(_: int, num_rows: int, length: int) -> Launch:
    p, rows = DELTA_NET, torch.arange(num_rows + 1, dtype=torch.int32, device=DEVICE)
    pages, counts = rows[:-1], (num_rows, 0) if length == 1 else (0, num_rows)
    entries = torch.stack([pages, *[0 * pages] * 3], dim=1)
    seq_lens, tokens = torch.full_like(pages, 2 * length), rows.new_zeros(num_rows * length)
    batch = AttentionMetadata(
        tokens, tokens, rows * length, seq_lens, entries, *counts, length, 2 * length
    )
    stored = {"conv1d.weight": _noise(p.conv_width, 1, 4), "norm.weight": _noise(p.value_size)}
    stored |= {"A_log": _noise(p.num_heads), "dt_bias": _noise(p.num_heads) - 3}
    projected = _noise(1, len(tokens), p.projected_width + p.gates_width)
    gates, weights = projected[..., p.projected_width :], LinearAttentionWeights.of(stored, p)
    states = torch.zeros(num_rows, p.state_size, device=DEVICE)
    return partial(linear_attention, projected, gates, weights, states, batch, p, None, torch.half)


def _their_delta_net(_: int, num_rows: int, length: int, is_whole: bool = True) -> Launch:
    """As in the library's own layer, with a convolution each for queries, keys and values."""
    from fla.modules.causal_conv1d.ops import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    p, tokens = DELTA_NET, (num_rows, length)
    rule = partial(
        fused_recurrent_gated_delta_rule if length == 1 else chunk_gated_delta_rule,
        g=_noise(*tokens, p.num_heads),
        beta=_noise(*tokens, p.num_heads),
        A_log=_noise(p.num_heads).float(),
        dt_bias=_noise(p.num_heads).float() - 3,
        initial_state=torch.zeros(num_rows, p.num_heads, p.key_size, p.value_size, device=DEVICE),
        output_final_state=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
    )
    widths = p.key_width, p.key_width, p.value_width
    inputs = [_noise(*tokens, width) for width in widths]
    if not is_whole:
        return partial(rule, *(x.view(*tokens, -1, p.key_size) for x in inputs))
    histories, taps = ([_noise(*rows, width, 4) for width in widths] for rows in ([num_rows], []))
    gate, gain = _noise(*tokens, p.num_heads, p.value_size), _noise(p.value_size)

    def convolve(x: Tensor, history: Tensor, weight: Tensor) -> Any:
        if length == 1:
            result = causal_conv1d_update(x, history, weight=weight, activation="silu")
        else:
            result = causal_conv1d(x, weight, None, None, history, True, "silu")
        return result[0].view(*tokens, -1, p.key_size)

    return lambda: rms_norm_gated(
        rule(*map(convolve, inputs, histories, taps))[0], gate, gain, None
    )


def _our_dense(bits: int, layer: int, num_rows: int, length: int) -> Launch:
    """A model adds split-K's partials in its next kernel, so this overstates exserve's time."""
    linears = [_our_linear(bits, layer, *shape) for shape in MATRICES]
    inputs = [_noise(num_rows * length, size) for size, _ in MATRICES]
    return lambda: [_summed(linear(x)) for linear, x in zip(linears, inputs, strict=True)]


def _their_dense(bits: int, layer: int, num_rows: int, length: int) -> Launch:
    linears = [_their_linear(bits, layer, *shape) for shape in MATRICES]
    inputs = [_noise(num_rows * length, size) for size, _ in MATRICES]
    return lambda: [linear(x) for linear, x in zip(linears, inputs, strict=True)]


def _our_experts(layer: int, num_rows: int, length: int) -> Launch:
    expert_ids = _routes(layer, num_rows * length).T.contiguous()
    weights = torch.full_like(expert_ids, 1 / TOP_K, dtype=torch.float32)
    return partial(_our_stack(layer), _noise(num_rows * length, HIDDEN_SIZE), weights, expert_ids)


def _their_experts(layer: int, num_rows: int, length: int) -> Launch:
    """Its two GEMMs alone, without SwiGLU between them."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    routes, launches = _routes(layer, num_rows * length), []
    sides = (HIDDEN_SIZE, 2 * EXPERT_SIZE, TOP_K), (EXPERT_SIZE, HIDDEN_SIZE, 1)
    for num_inputs, num_outputs, top_k in sides:
        linear = _their_linear(16, layer, num_inputs, num_outputs, NUM_EXPERTS)
        tuning = get_heuristics_config(linear.humming_config, routes.numel(), gemm_type="indexed")
        blocks = generate_moe_tensors(routes, NUM_EXPERTS, "indexed", tuning["block_shape"][0])
        options = dict(
            zip(("sorted_ids", "expert_ids", "num_tokens_padded"), blocks[2:], strict=True)
        )
        options |= {"top_k": top_k, "compute_config": {"gemm_type": "indexed"}}
        x = _noise(routes.numel() // top_k, num_inputs)
        launches.append(partial(linear, x, tuning_config=tuning, **options))
    return lambda: [launch() for launch in launches]


@cache
def _our_linear(bits: int, _: int, num_inputs: int, num_outputs: int) -> Linear:
    linear = gptq_linear([_gptq(num_inputs, num_outputs)], None)
    return fp8_linear(linear, None, torch.half) if bits == 8 else linear


@cache
def _our_stack(_: int) -> Experts:
    wide, narrow = _gptq(HIDDEN_SIZE, EXPERT_SIZE), _gptq(EXPERT_SIZE, HIDDEN_SIZE)
    experts = [Expert(wide, wide, narrow)] * NUM_EXPERTS
    return triton_backend().experts(experts, None, "silu", torch.half, DEVICE)


@cache
def _their_linear(bits: int, _: int, num_inputs: int, num_outputs: int, *experts: int) -> Any:
    from humming.layer import HummingLayer

    linear = HummingLayer(
        shape_n=num_outputs,
        shape_k=num_inputs,
        weight_config={"dtype": "int4", "group_size": GROUP_SIZE},
        input_config={"dtype": "float8e4m3"} if bits == 8 else None,
        num_experts=experts[0] if experts else None,
        torch_dtype=torch.half,
    ).to(DEVICE)
    linear.load_from_unquantized(_noise(*experts, num_outputs, num_inputs) / 64)
    linear.transform()
    return linear


def _gptq(num_inputs: int, num_outputs: int) -> GptqMatrix:
    size, groups = (num_inputs // 8, num_outputs), (num_inputs // GROUP_SIZE, num_outputs)
    return GptqMatrix(
        torch.randint(-(2**31), 2**31 - 1, size, dtype=torch.int32, device=DEVICE),
        torch.full(groups, 8, dtype=torch.int32, device=DEVICE),
        0.003 * _noise(*groups).sign(),
        torch.arange(num_inputs, device=DEVICE) // GROUP_SIZE,
    )


def _routes(layer: int, num_tokens: int) -> Tensor:
    scores = torch.rand(num_tokens, NUM_EXPERTS, generator=torch.Generator().manual_seed(layer))
    return scores.topk(TOP_K).indices.to(DEVICE, torch.int32)


def _summed(partials: Tensor) -> Tensor:
    return sum_partials(partials) if len(partials) > 1 else partials[0]


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.half, device=DEVICE)


if __name__ == "__main__":
    main()
