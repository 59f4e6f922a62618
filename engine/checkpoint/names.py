"""What a checkpoint calls its tensors."""

from collections.abc import Iterable

from exserve.engine.checkpoint.wrappers import PREFIXES

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
FUSED = {QKV: "self_attn.qkv_proj", GATE_UP: "mlp.gate_up_proj"}
"""Phi-3 stores each group as one matrix, which ExLlamaV2's converter splits again."""


def text_names(stored_names: Iterable[str]) -> dict[str, str]:
    """Each stored name, by the name it would have in a model that takes only text."""
    return {_unwrap(name): name for name in stored_names}


def _unwrap(name: str) -> str:
    for prefix, plain in PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name
