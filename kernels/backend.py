"""The set of kernels that a model runs on. A GPU's libraries are imported only when chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from exserve.config import ModelConfig
from exserve.errors import ModelLoadError
from exserve.kernels import reference
from exserve.kernels.bidirectional import AttendBlock, attend_block
from exserve.kernels.invariant import cpu
from exserve.kernels.kv_quant import reference as cache_reference
from exserve.kernels.linear import InvariantWrapper, Linear, dense_linear
from exserve.kernels.linear_attention import reference as recurrent_reference
from exserve.kernels.metadata import (
    Activation,
    AttentionMetadata,
    AttentionParams,
    LoraStack,
    QkvLayout,
    RMSNorm,
)
from exserve.kernels.moe import reference as moe_reference
from exserve.kernels.moe.interface import Experts, MakeExperts, Router

AddLora = Callable[[Tensor, Tensor, LoraStack, Tensor], None]
ApplyMasks = Callable[[Tensor, Tensor, Tensor], None]


class Reorder(Protocol):
    def __call__(
        self, x: Tensor, order: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor: ...


class RopeAndCache(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        norm: RMSNorm | None,
        cos_sin_cache: Tensor | None,
        cache: Tensor,
        batch: AttentionMetadata,
        layout: QkvLayout | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Backend:
    """Each operation has the signature and meaning of its default, which is in plain torch."""

    reorder: Reorder = reference.reorder
    add_rms_norm: Callable[
        [Tensor, Tensor, RMSNorm | None, RMSNorm, Tensor | None, torch.dtype], Tensor
    ] = reference.add_rms_norm
    rms_norm: Callable[[Tensor, RMSNorm, Tensor | None, torch.dtype], Tensor] = reference.rms_norm
    rms_norm_pair: Callable[[Tensor, Tensor, tuple[RMSNorm, RMSNorm], torch.dtype], Tensor] = (
        reference.rms_norm_pair
    )
    act_and_mul: Callable[[Tensor, Activation, torch.dtype], Tensor] = reference.act_and_mul
    new_cache: Callable[[tuple[int, ...], tuple[int, int], torch.dtype, torch.device], Tensor] = (
        reference.new_cache
    )
    rope_and_cache: RopeAndCache = reference.rope_and_cache
    attend: Callable[[Tensor, Tensor, AttentionMetadata, AttentionParams], Tensor] = (
        reference.attend
    )
    attend_block: AttendBlock = attend_block
    gate_output: Callable[[Tensor, Tensor, Tensor | None, torch.dtype], Tensor] = (
        reference.gate_output
    )
    rope_and_cache_latent: Callable[
        [Tensor, Tensor, RMSNorm, Tensor, Tensor, Tensor, AttentionMetadata, bool], Tensor
    ] = reference.rope_and_cache_latent
    attend_latent: Callable[[Tensor, Tensor, AttentionMetadata, AttentionParams, int], Tensor] = (
        reference.attend_latent
    )
    dense_linear: Callable[[Sequence[Tensor], Tensor | None], Linear] = dense_linear
    linear_attention: Callable[..., Tensor] = recurrent_reference.linear_attention
    route: Callable[[Tensor, Router, Tensor], tuple[Tensor, Tensor]] = moe_reference.route
    experts: MakeExperts = moe_reference.Experts
    shift_states: Callable[[Tensor, AttentionMetadata, Tensor], Tensor] = reference.shift_states
    add_lora: AddLora = reference.add_lora
    soft_cap: Callable[[Tensor, float], Tensor] = reference.soft_cap
    apply_masks: ApplyMasks = reference.apply_masks
    sample: Callable[[Tensor, Tensor, Tensor], Tensor] = reference.sample

    matmul_name: str = "torch"
    """Whose kernels a weight format is to multiply with: torch, triton or exllamav2."""
    attention_name: str = "torch"
    is_compact: bool = False
    """EXL2 matrices take the layout that is 0.2 bits a weight smaller, and slower."""
    activation_bits: int = 16
    """At 8, a quantized format makes `Linear`s that multiply in FP8."""
    invariant_linear: InvariantWrapper | None = None
    """If it is deterministic, every `Linear` goes through this."""
    page_size: int = 16
    is_async: bool = False
    """No operation waits for the device, so steps can overlap and decodes can be captured."""
    captures_prefills: bool = False

    @property
    def is_deterministic(self) -> bool:
        """Every operation is batch-invariant: a token's result does not depend on the others."""
        return self.invariant_linear is not None


def select_backend(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, is_quantized: bool = False
) -> Backend:
    kernels = _select_kernels(config, device, dtype, is_quantized)
    return with_invariant_attention(kernels) if config.deterministic else kernels


def _select_kernels(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, is_quantized: bool
) -> Backend:
    bits = config.cache_bits
    kernels = Backend()
    if device.type == "cpu" or dtype == torch.float32:
        if (config.matmul, config.attention) != ("auto", "auto"):
            raise ModelLoadError("matmul and attention apply to a GPU in a 16-bit dtype; use auto")
        return with_quantized_cache(kernels, bits, dtype) if bits else kernels

    kernels = triton_backend()
    if not is_quantized:
        kernels = replace(kernels, matmul_name="torch")
    elif config.matmul == "exllamav2":
        _require("exllamav2")
        kernels = replace(kernels, matmul_name="exllamav2")
    if config.attention == "flash-attn":
        _require("flash_attn")
        from exserve.kernels import flash

        kernels = replace(
            kernels,
            attend=flash.attend,
            attention_name="flash-attn",
            page_size=flash.PAGE_SIZE,
            captures_prefills=False,
        )
    return with_quantized_cache(kernels, bits, dtype) if bits else kernels


def with_quantized_cache(kernels: Backend, bits: int, dtype: torch.dtype) -> Backend:
    rope_and_cache = cache_reference.rope_and_cache
    attend: Callable[..., Tensor] = cache_reference.attend
    if kernels.attention_name == "triton":
        from exserve.kernels.kv_quant import write

        rope_and_cache, attend = write.rope_and_cache, kernels.attend
    return replace(
        kernels,
        new_cache=partial(cache_reference.new_cache, bits=bits),
        rope_and_cache=partial(rope_and_cache, bits=bits, dtype=dtype),
        attend=partial(attend, bits=bits),
        attend_block=partial(attend_block, bits=bits),
        attention_name=f"{kernels.attention_name} {bits}-bit cache",
    )


def with_invariant_attention(kernels: Backend) -> Backend:
    """A query's output then depends on its own keys alone. Apply this after a quantized cache."""
    if kernels.attention_name.startswith("flash-attn"):
        raise ModelLoadError("flash-attn is not deterministic: set attention to auto")
    both: list[Callable[..., Tensor]] = [kernels.attend, kernels.attend_latent]
    if kernels.attention_name.startswith("triton"):
        attend, attend_latent = (partial(each, is_invariant=True) for each in both)
    else:
        attend, attend_latent = (partial(reference.attend_by_token, each) for each in both)
    return replace(kernels, attend=attend, attend_latent=attend_latent)


def with_compact_weights(kernels: Backend) -> Backend:
    if kernels.matmul_name != "triton":
        return kernels
    experts: Callable[..., Experts] = kernels.experts
    return replace(kernels, is_compact=True, experts=partial(experts, is_compact=True))


def with_invariance(kernels: Backend) -> Backend:
    """Make all but attention batch-invariant."""
    if not kernels.is_async:
        return replace(
            kernels,
            invariant_linear=cpu.BlockedLinear,
            act_and_mul=cpu.act_and_mul,
            rope_and_cache=partial(cpu.rope_and_cache, kernels.rope_and_cache),
            gate_output=cpu.gate_output,
            linear_attention=cpu.linear_attention,
            route=cpu.route,
            experts=partial(
                moe_reference.Experts, invariant_linear=cpu.BlockedLinear, activate=cpu.act_and_mul
            ),
            add_lora=cpu.add_lora,
            soft_cap=cpu.soft_cap,
        )
    from exserve.kernels.invariant.linear import invariant_linear
    from exserve.kernels.moe.experts import GroupedExperts
    from exserve.kernels.moe.router import route
    from exserve.kernels.norm import add_rms_norm

    return replace(
        kernels,
        add_rms_norm=partial(add_rms_norm, is_invariant=True),
        invariant_linear=invariant_linear,
        linear_attention=partial(kernels.linear_attention, is_invariant=True),
        route=partial(route, is_invariant=True),
        experts=partial(GroupedExperts, is_invariant=True),
    )


def triton_backend() -> Backend:
    from exserve.kernels import activation, attention, lora, norm, rope, sampling, shift
    from exserve.kernels.gemm.plain import plain_linear
    from exserve.kernels.linear_attention.fused import linear_attention
    from exserve.kernels.moe.experts import GroupedExperts
    from exserve.kernels.moe.router import route

    return Backend(
        reorder=norm.reorder,
        add_rms_norm=norm.add_rms_norm,
        rms_norm=norm.rms_norm,
        rms_norm_pair=shift.rms_norm_pair,
        act_and_mul=activation.act_and_mul,
        rope_and_cache=rope.rope_and_cache,
        attend=attention.attend,
        gate_output=norm.gate_output,
        rope_and_cache_latent=rope.rope_and_cache_latent,
        attend_latent=attention.attend_latent,
        dense_linear=plain_linear,
        linear_attention=linear_attention,
        route=route,
        experts=GroupedExperts,
        add_lora=lora.add_lora,
        soft_cap=activation.soft_cap,
        shift_states=shift.shift_states,
        apply_masks=sampling.apply_masks,
        sample=sampling.sample,
        matmul_name="triton",
        attention_name="triton",
        page_size=attention.PAGE_SIZE,
        is_async=True,
        captures_prefills=True,
    )


def _require(module: str) -> None:
    if find_spec(module) is None:
        raise ModelLoadError(
            f"{module} is not installed: run `make cuda` in a checkout, or leave matmul and "
            "attention at auto"
        )
