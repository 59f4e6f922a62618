"""Modules that stand in for transformers' own where the weights are quantized."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from exserve.engine.checkpoint.weights import text_name
from exserve.engine.layers.base import ExpertsConfig, LinearConfig, TensorConfig
from exserve.engine.models.loader import Loader
from exserve.engine.quantization.exl3 import PaddedFormat
from exserve.kernels import reference
from exserve.kernels.linear import sum_partials
from exserve.kernels.metadata import Activation, ClampedSwiglu

_EXPERT_RENAMES = (
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"\.block_sparse_moe\.input_linear\.weight", ".block_sparse_moe.experts.gate_up_proj"),
    (r"\.block_sparse_moe\.output_linear\.weight", ".block_sparse_moe.experts.down_proj"),
)
_ROUTERS = (".gate", ".router")


class QuantizedLinear(nn.Module):
    def __init__(self, config: LinearConfig, loader: Loader) -> None:
        super().__init__()
        self._linear, self._reorder = loader.linear(config), loader.backend.reorder
        self._dtype = loader.dtype
        self.in_features, (self.out_features,) = config.num_inputs, config.widths

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self._dtype).contiguous()
        output = sum_partials(self._linear(self._reorder(rows, self._linear.order), None))
        return output[:, : self.out_features].to(x.dtype).reshape(*x.shape[:-1], -1).contiguous()


class QuantizedExperts(nn.Module):
    """transformers' router chooses, and the grouped GEMM computes."""

    def __init__(self, config: ExpertsConfig, activation: Activation, loader: Loader) -> None:
        super().__init__()
        self.num_experts, self._dtype = config.num_experts, loader.dtype
        self._experts = loader.backend.experts(
            loader.experts(config), None, activation, loader.dtype, loader.device
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden], and [tokens, choices] twice."""
        x = hidden_states.to(self._dtype).contiguous()
        parts = self._experts(
            x, top_k_weights.float().T.contiguous(), top_k_index.int().T.contiguous()
        )
        return sum_partials(parts).to(hidden_states.dtype)


class Substitutes:
    """Finds a place among a model's modules for each quantized matrix of the loader's."""

    def __init__(self, build_model: Callable[[], Any], loader: Loader) -> None:
        """The loader's experts get the names that it reads."""
        self.builders: dict[str, Callable[[], nn.Module]] = {}
        """By the name of the module that each replaces."""
        self.tensors: dict[str, Tensor] = {}
        """For transformers: placeholders that take no memory, and dequantized routers."""
        self.hidden: set[str] = set()
        """The stored names of the tensors that transformers must not be given."""
        self.unplaced: dict[str, str] = {}
        """The format of each module that has no place. It may be a tower's, and so not needed."""
        if not loader.weights.is_quantized:
            return
        with torch.device("meta"):
            self._model = build_model()
        self._modules, self._loader = dict(self._model.named_modules()), loader
        tensors = {_expert_name(name): each for name, each in loader.weights.tensors.items()}
        self._weights = loader.weights = replace(loader.weights, tensors=tensors)
        owners: dict[str, list[str]] = {}
        for name in tensors:
            before, experts, _ = name.partition(".experts.")
            owner = f"{before}.experts" if experts else name.rpartition(".")[0]
            owners.setdefault(owner, []).append(name)
        for owner, names in sorted(owners.items()):
            self._place(owner, names)

    def _place(self, owner: str, names: list[str]) -> None:
        weights, is_experts = self._weights, owner.endswith(".experts")
        matrices = {name.rpartition(".")[0] for name in names}
        if is_experts:
            matrices |= {f"{owner}.{each}_proj" for each in ("gate_up", "up", "down")}
        if not (packed := sorted(each for each in matrices if self._needs_format(each))):
            return
        name = self._own_name(owner, text_name(weights.tensors[names[0]].name))
        place = self._place_experts if is_experts else self._place_matrix
        if name in self._modules and place(owner, name, self._modules[name]):
            self.hidden |= {weights.tensors[each].name for each in names}
        elif not weights.online_format:  # Otherwise it simply stays plain.
            self.hidden |= {weights.tensors[each].name for each in names}
            self.unplaced[packed[0]] = weights.format_of(packed[0]).name

    def _needs_format(self, stored: str) -> bool:
        """Whether it is quantized, or is plain with padding that its module would not take."""
        format_, module = self._weights.format_of(stored), self._modules.get(stored)
        if isinstance(format_, PaddedFormat) and type(module) is nn.Linear:
            return module.weight.shape != self._weights.tensors[f"{stored}.weight"].shape
        return format_.is_quantized

    def _own_name(self, owner: str, stored_name: str) -> str:
        """transformers renames some models' tensors as it loads them."""
        if owner in self._modules:
            return owner
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        rules = get_model_conversion_mapping(self._model)
        renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        name, _ = rename_source_key(stored_name, renamings, [])
        before, experts, _ = name.partition(".experts.")
        name = f"{before}.experts" if experts else name.rpartition(".")[0]
        prefix = f"{self._model.base_model_prefix}."
        spellings = name, prefix + name, name.removeprefix(prefix)
        return next(filter(self._modules.__contains__, spellings), name)

    def _place_matrix(self, stored: str, name: str, module: Any) -> bool:
        if isinstance(module, nn.Embedding) and self._weights.is_packed_embedding(stored):
            # A family's own subclass may scale its rows, so it keeps its place and gets the table.
            shape = module.num_embeddings, module.embedding_dim
            self._weights.check_linear(LinearConfig.one(stored, *shape))
            table = self._loader.embedding(TensorConfig(f"{stored}.weight", shape))
            self.tensors[f"{name}.weight"] = (table.decode() if callable(table) else table).cpu()
            return True
        is_linear = type(module) is nn.Linear
        if not is_linear and not (name.endswith(_ROUTERS) and hasattr(module, "weight")):
            return False
        has_bias = getattr(module, "bias", None) is not None
        num_outputs, num_inputs = module.weight.shape
        config = LinearConfig.one(stored, num_outputs, num_inputs, has_bias)
        self._weights.check_linear(config)
        if is_linear:
            loader = self._loader.with_16_bit_activations() if self._is_last(name) else self._loader
            self._replace(name, module, partial(QuantizedLinear, config, loader))
            return True
        self.tensors[f"{name}.weight"] = self._loader.matrix(config).cpu()
        for part in {"bias", "e_score_correction_bias"} & module.state_dict().keys():
            self.tensors[f"{name}.{part}"] = self._loader.read(f"{stored}.{part}").cpu()
        return True

    def _is_last(self, name: str) -> bool:
        """Whether it is the head, or in the last layer's MLP."""
        num_layers = getattr(self._model.config.get_text_config(), "num_hidden_layers", 0)
        is_head = self._modules[name] is self._model.get_output_embeddings()
        return is_head or f".{num_layers - 1}.mlp." in name

    def _place_experts(self, stored: str, name: str, module: Any) -> bool:
        if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
            return False
        count, *sizes = module.down_proj.shape
        hidden_size, inner_size = sizes[::-1] if module.is_transposed else sizes
        is_interleaved = not getattr(module, "is_concatenated", True)
        config = ExpertsConfig(
            stored, count, hidden_size, inner_size, module.has_gate, module.has_bias, is_interleaved
        )
        if (activation := _activation_of(module, is_interleaved)) is None:
            return False
        self._weights.check_experts(config)
        self._replace(name, module, partial(QuantizedExperts, config, activation, self._loader))
        return True

    def _replace(self, name: str, module: nn.Module, build: Callable[[], nn.Module]) -> None:
        self.builders[name], zero = build, torch.zeros((), dtype=self._loader.dtype)
        for part, parameter in module.named_parameters():
            self.tensors[f"{name}.{part}"] = zero.expand(parameter.shape)


def _expert_name(name: str) -> str:
    for stored, declared in _EXPERT_RENAMES:
        name = re.sub(stored, declared, name)
    return name


def _activation_of(experts: Any, is_interleaved: bool) -> Activation | None:
    """The one of the grouped GEMM's that gives the same values, large ones included."""
    steps = torch.tensor([-200, -20, -3, -1, -0.3, 0.2, 0.7, 2, 5, 30, 300])
    pairs = torch.cartesian_prod(steps, steps).T
    if not experts.has_gate:
        is_same = torch.allclose(experts.act_fn(steps), steps.relu().square())
        return "relu2" if is_same else None
    choices: list[Activation] = ["silu", "gelu"]
    if hasattr(experts, "alpha") and hasattr(experts, "limit"):
        choices.append(ClampedSwiglu(float(experts.alpha), float(experts.limit)))
    theirs = experts._apply_gate((pairs.T if is_interleaved else pairs).reshape(1, -1))
    for each in choices:
        ours = reference.act_and_mul(pairs.reshape(1, 1, -1), each, torch.float32)
        if ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-4):
            return each
    return None
