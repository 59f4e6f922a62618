"""Where ExLlamaV2 0.3.2 computes something other than what a model was trained with.

Two more are in `layer.py`: Cohere 2's rotation, and the routing of 128 experts.
"""

import torch
from exllamav2 import ExLlamaV2, ExLlamaV2Config
from exllamav2.architecture import RopeStyle
from exllamav2.attn import ExLlamaV2Attention
from exllamav2.mlp import ExLlamaV2MLP
from exllamav2.module import ExLlamaV2Module

from exserve.engine.exllama.positions import Positions
from exserve.engine.model.rope import rotation_table


def correct_head_norms(config: ExLlamaV2Config) -> None:
    """It would subtract each head's mean, which Qwen3 does not."""
    if config.architecture.startswith("Qwen3"):
        config.arch.lm.headnorm = "rmsnorm"


def correct_biases(module: ExLlamaV2Module) -> None:
    """It puts an MLP's inner outputs in the order of `down_proj`'s rows, but not their biases."""
    mlp = getattr(module, "mlp", module)
    if not (isinstance(mlp, ExLlamaV2MLP) and mlp.up_proj.has_bias):
        return
    if stored := mlp.load_multi(mlp.down_proj.key, ["q_invperm"]):
        for projection in filter(None, (mlp.gate_proj, mlp.up_proj)):
            bias = projection.q_tensors["bias"]
            bias.copy_(bias[stored["q_invperm"].argsort()])


def correct_windows(model: ExLlamaV2, positions: Positions) -> None:
    """It knows only the windows of models whose layers alternate."""
    sliding, has_two_ropes = positions.sliding, bool(model.config.rotary_embedding_base_alt)
    for module in model.modules:
        attention = getattr(module, "attn", module)
        if isinstance(attention, ExLlamaV2Attention):
            window = sliding.window if sliding and attention.layer_idx in sliding.layers else 0
            attention.sliding_window = window
            attention.rope_index = 1 if window and has_two_ropes else 0


def correct_rotations(model: ExLlamaV2, positions: Positions) -> None:
    """It scales YaRN and longrope by the context in use, not the one that they were trained for."""
    config, style = model.config, model.config.arch.lm.rope_style
    if style == RopeStyle.NONE:
        return
    ropes = [positions.rope]
    if positions.sliding and config.rotary_embedding_base_alt:
        ropes.append(positions.sliding.rope)
    size = int(config.head_dim * config.partial_rotary_factor)
    for index, rope in enumerate(ropes):
        halves = torch.stack(rotation_table(rope, size, config.max_seq_len).half().chunk(2, dim=-1))
        cos, sin = halves.tile(2) if style == RopeStyle.NEOX else halves.repeat_interleave(2, -1)
        for tables in map(model.get_device_context, model.device_context):
            tables.cos[index].copy_(cos)
            tables.sin[index].copy_(sin)
