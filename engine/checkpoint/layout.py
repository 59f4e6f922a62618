"""Checking that the stored tensors are the ones that the architecture calls for."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from exserve.engine.checkpoint.architecture import Architecture
from exserve.engine.checkpoint.files import USE_ANOTHER
from exserve.engine.checkpoint.gptq import check_widths, is_awq
from exserve.engine.checkpoint.headers import StoredTensor
from exserve.engine.checkpoint.names import FUSED, text_names
from exserve.errors import ModelLoadError

_FLOATS = ("F16", "BF16", "F32")
# Some files store these too, though they follow from the rest.
_DERIVED = (".inv_freq", ".cos_cached", ".sin_cached", ".q_perm")
# The last part of a tensor name that gives a format away.
_FORMAT_MARKS = {
    "trellis": "EXL3",
    "B": "repacked for Marlin",
    "B_24": "repacked for Marlin",
    "weight_packed": "compressed-tensors",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "biases": "MLX",
}
_QUANT_METHODS = {
    "awq": "AWQ",
    "bitsandbytes": "bitsandbytes",
    "exl3": "EXL3",
    "fp8": "fp8",
}


class _Expected(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]


def refuse_other_formats(tensors: Mapping[str, StoredTensor]) -> None:
    """The tensors decide, since configs are copied from model to model."""
    marks = {name.rpartition(".")[2] for name in tensors}
    found = next((format_ for mark, format_ in _FORMAT_MARKS.items() if mark in marks), None)
    if is_awq(tensors):
        found = "AWQ"
    if any(tensor.dtype.startswith("F8") for tensor in tensors.values()):
        found = found or "fp8"
    if found:
        raise _other_format(found)


def refuse_declared_formats(config: Mapping[str, Any]) -> None:
    """For a model whose tensors are yet to be downloaded."""
    match config.get("quantization_config"):
        case {"quant_method": str(method)} if method.lower() in _QUANT_METHODS:
            raise _other_format(_QUANT_METHODS[method.lower()])
        case {"quant_method": "gptq", "bits": int(bits)}:
            check_widths({bits})


def _other_format(name: str) -> ModelLoadError:
    return ModelLoadError(f"its weights are {name}, which exserve does not load; {USE_ANOTHER}")


def check_layout(tensors: Mapping[str, StoredTensor], architecture: Architecture) -> None:
    tensors = {name: tensors[stored] for name, stored in text_names(tensors).items()}
    used = set()
    for name, dtypes, shape in _expected_tensors(tensors, architecture):
        tensor = _require(tensors, name)
        if tensor.dtype not in dtypes:
            raise ModelLoadError(f"{name} is {tensor.dtype}, but should be {' or '.join(dtypes)}")
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        used.add(name)
    for name in sorted(tensors.keys() - used):
        if name.startswith(("model.layers.", "lm_head.")) and not name.endswith(_DERIVED):
            raise ModelLoadError(f"the weights hold {name!r}, which config.json has no place for")


def _expected_tensors(
    tensors: Mapping[str, StoredTensor], architecture: Architecture
) -> Iterator[_Expected]:
    hidden = architecture.hidden_size
    modules = {name.rpartition(".")[0] for name in tensors}
    yield _Expected("model.embed_tokens.weight", _FLOATS, (architecture.vocab_size, hidden))
    for index in range(architecture.num_layers):
        layer = f"model.layers.{index}"
        yield from _norms(tensors, layer, architecture)
        for name, (outputs, inputs, has_bias) in _projections(modules, layer, architecture).items():
            yield from _linear(tensors, f"{layer}.{name}", outputs, inputs, has_bias=has_bias)
    yield _Expected("model.norm.weight", _FLOATS, (hidden,))
    if not architecture.has_tied_head or any(name.startswith("lm_head.") for name in tensors):
        yield from _linear(tensors, "lm_head", architecture.vocab_size, hidden, has_bias=False)


def _norms(
    tensors: Mapping[str, StoredTensor], layer: str, architecture: Architecture
) -> Iterator[_Expected]:
    parts = ["input", "post_attention"]
    if architecture.has_output_norms:
        parts += ["pre_feedforward", "post_feedforward"]
    for part in parts:
        yield _Expected(f"{layer}.{part}_layernorm.weight", _FLOATS, (architecture.hidden_size,))
    if architecture.has_head_norms:
        for part, num_heads in ("q", architecture.num_heads), ("k", architecture.num_kv_heads):
            name = f"{layer}.self_attn.{part}_norm.weight"
            # ExLlamaV2's converter repeats the weight for each head.
            rows = (num_heads,) if len(_require(tensors, name).shape) > 1 else ()
            yield _Expected(name, _FLOATS, (*rows, architecture.head_size))


def _projections(
    modules: set[str], layer: str, architecture: Architecture
) -> dict[str, tuple[int, int, bool]]:
    """Of each matrix in a layer: its outputs, its inputs, and whether it has a bias."""
    projections = {
        name: (*shape, name.partition(".")[2] in architecture.biased)
        for name, shape in architecture.projections.items()
    }
    for group, fused in FUSED.items():
        if f"{layer}.{fused}" in modules:
            widths, _, biases = zip(*map(projections.pop, group), strict=True)
            projections[fused] = (sum(widths), architecture.hidden_size, any(biases))
    return projections


def _linear(
    tensors: Mapping[str, StoredTensor],
    name: str,
    num_outputs: int,
    num_inputs: int,
    *,
    has_bias: bool,
) -> Iterator[_Expected]:
    if any(f"{name}.{part}" in tensors for part in ("q_weight", "q_groups")):
        num_outputs += -num_outputs % 32
        # These two depend on the bit widths, which only the data gives.
        num_words = _length(_require(tensors, f"{name}.q_weight"))
        num_groups = _length(_require(tensors, f"{name}.q_scale_max"))
        yield _Expected(f"{name}.q_invperm", ("I32",), (num_inputs,))
        yield _Expected(f"{name}.q_weight", ("I32",), (num_words, num_outputs))
        yield _Expected(f"{name}.q_scale", ("I32",), (num_groups, num_outputs // 8))
        yield _Expected(f"{name}.q_scale_max", ("F16",), (num_groups,))
        yield _Expected(f"{name}.q_groups", ("I16",), (2 * num_groups,))
    elif any(f"{name}.{part}" in tensors for part in ("qweight", "qzeros")):
        num_outputs += -num_outputs % 8
        num_groups = _length(_require(tensors, f"{name}.scales"))
        yield _Expected(f"{name}.qweight", ("I32",), (num_inputs // 8, num_outputs))
        yield _Expected(f"{name}.qzeros", ("I32",), (num_groups, num_outputs // 8))
        yield _Expected(f"{name}.scales", _FLOATS, (num_groups, num_outputs))
        if f"{name}.g_idx" in tensors:
            yield _Expected(f"{name}.g_idx", ("I32",), (num_inputs,))
    else:
        yield _Expected(f"{name}.weight", _FLOATS, (num_outputs, num_inputs))
    if has_bias:
        yield _Expected(f"{name}.bias", _FLOATS, (num_outputs,))


def _require(tensors: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    if name not in tensors:
        raise ModelLoadError(f"the weights lack the tensor {name}, which config.json calls for")
    return tensors[name]


def _length(tensor: StoredTensor) -> int:
    return tensor.shape[0] if tensor.shape else 0
