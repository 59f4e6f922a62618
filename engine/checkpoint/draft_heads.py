"""A draft head joins its decoder's weights, and the two are checked, sized and loaded as one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from exserve.engine.checkpoint.weights import Weights
from exserve.engine.layers.base import LinearConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.models.draft_heads import DraftHeadConfig, MtpConfig
from exserve.engine.quantization.base import Tensors
from exserve.engine.quantization.online import OnlineFormat
from exserve.errors import ModelLoadError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class RoundedHead(OnlineFormat):
    """A head's matrices in 4 bits. Drafts are verified, so rounding cannot change the output."""

    modules: frozenset[str] = frozenset()
    """The rounded ones, by name among the decoder's. Their stored names may be the model's too."""

    def holds(self, module: str, tensors: Tensors) -> bool:
        return module in self.modules

    @property
    def prefers_float16(self) -> bool:
        return False


def own_mtp_head(decoder: DecoderConfig | None, weights: Weights) -> MtpConfig:
    if not (decoder and decoder.mtp):
        reason = "exserve runs only the MTP heads of Qwen3-Next, Qwen3.5 and its successors"
    elif not any(each.startswith("mtp.") for each in weights.modules):
        reason = "this checkpoint holds no MTP head"
    elif any(each.startswith("mtp.layers.1.") for each in weights.modules):
        reason = "exserve runs only MTP heads of one layer, and this one has more"
    else:
        return decoder.mtp
    raise ModelLoadError(
        f"speculation's method is mtp, but {reason}: use ngram, or name a draft_model"
    )


def rounded(
    head: DraftHeadConfig, decoder: DecoderConfig, weights: Weights, device: torch.device | None
) -> tuple[DraftHeadConfig, Weights]:
    """With its plain matrices in 4 bits. It gets a copy of a plain LM head that it would share."""
    is_tied = "lm_head" not in weights.modules
    shared = weights.tensors.get(decoder.embedding.name if is_tied else "lm_head.weight")
    if not head.lm_head and shared and not weights.is_packed("lm_head"):
        own = LinearConfig.one(f"{head.prefix}lm_head", decoder.vocab_size, decoder.hidden_size)
        tensors = {**weights.tensors, f"{own.modules[0]}.weight": shared}
        with_copy = replace(weights, tensors=tensors)
        if _can_round(own, with_copy):
            head, weights = replace(head, lm_head=own), with_copy
    modules = frozenset(
        module
        for linear in head.roundable()
        if _can_round(linear, weights)
        for module in weights.stored_widths(linear)
    )
    quantized = (each for each in weights.formats if each.is_quantized)
    plain = (each for each in weights.formats if not each.is_quantized)
    format_ = RoundedHead("int4", frozenset(), device, modules)
    return head, replace(weights, formats=(*quantized, format_, *plain))


def _can_round(linear: LinearConfig, weights: Weights) -> bool:
    """Whether it is stored plain, and without the padding that EXL3's converter may add."""
    is_plain = all(
        not weights.is_packed(module)
        and weights.tensors[f"{module}.weight"].shape == (width, linear.num_inputs)
        for module, width in weights.stored_widths(linear).items()
    )
    return is_plain and not any(size % 8 for size in (*linear.widths, linear.num_inputs))
