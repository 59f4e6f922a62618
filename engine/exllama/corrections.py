"""Where ExLlamaV2 0.3.2 computes something other than what a model was trained with.

Two more are in `layer.py`: Cohere 2's rotation, and the routing of 128 experts.
"""

from typing import Any

import torch
from exllamav2 import ExLlamaV2, ExLlamaV2Config
from exllamav2.architecture import RopeStyle
from exllamav2.mlp import ExLlamaV2MLP

from exserve.engine.checkpoint.rope import RopeSettings
from exserve.engine.checkpoint.settings import parse
from exserve.engine.model.rope import rotation_table


def correct_head_norms(config: ExLlamaV2Config) -> None:
    """It would subtract each head's mean, which Qwen3 does not."""
    if config.architecture.startswith("Qwen3"):
        config.arch.lm.headnorm = "rmsnorm"


def correct_biases(model: ExLlamaV2) -> None:
    """It puts an MLP's inner outputs in the order of `down_proj`'s rows, but not their biases."""
    for module in model.modules:
        mlp = getattr(module, "mlp", module)
        if not (isinstance(mlp, ExLlamaV2MLP) and mlp.up_proj.has_bias):
            continue
        if stored := mlp.load_multi(mlp.down_proj.key, ["q_invperm"]):
            for projection in filter(None, (mlp.gate_proj, mlp.up_proj)):
                bias = projection.q_tensors["bias"]
                bias.copy_(bias[stored["q_invperm"].argsort()])


def correct_yarn(model: ExLlamaV2, scaling: dict[str, Any]) -> None:
    """It chooses the frequencies to stretch by the context in use, not the original one."""
    config = model.config
    if config.alt_rope_method != "yarn":
        return
    given = {
        "max_position_embeddings": config.original_max_seq_len,
        "rope_theta": config.rotary_embedding_base,
        "rope_scaling": scaling,
    }
    size = int(config.head_dim * config.partial_rotary_factor)
    rope, _ = parse(RopeSettings, given, "config.json").ropes(size)
    halves = torch.stack(rotation_table(rope, size, config.max_seq_len).chunk(2, dim=-1))
    is_neox = config.arch.lm.rope_style == RopeStyle.NEOX
    cos, sin = halves.tile(2) if is_neox else halves.repeat_interleave(2, dim=-1)
    for tables in map(model.get_device_context, model.device_context):
        tables.cos[0].copy_(cos)
        tables.sin[0].copy_(sin)
