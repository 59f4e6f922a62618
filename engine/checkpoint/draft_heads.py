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
        if _can_round(own):
            head = replace(head, lm_head=own)
            tensors = {**weights.tensors, f"{own.modules[0]}.weight": shared}
            weights = replace(weights, tensors=tensors)
    modules = frozenset(
        module
        for linear in filter(_can_round, head.roundable())
        if not any(map(weights.is_packed, weights.stored_widths(linear)))
        for module in weights.stored_widths(linear)
    )
    *quantized, plain = weights.formats
    format_ = RoundedHead("int4", frozenset(), device, modules)
    return head, replace(weights, formats=(*quantized, format_, plain))


def _can_round(linear: LinearConfig) -> bool:
    return not any(size % 8 for size in (*linear.widths, linear.num_inputs))
