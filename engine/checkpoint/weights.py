"""A checkpoint's tensors and their formats, checked against what its architecture declares."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from exserve.engine.checkpoint.files import other_format
from exserve.engine.layers.base import ExpertsConfig, LinearConfig, TensorConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.quantization.base import (
    FLOATS,
    ExpectedTensor,
    Tensors,
    WeightFormat,
    require,
    weight_formats,
)
from exserve.engine.quantization.config import declared_settings
from exserve.engine.quantization.online import OnlineFormat
from exserve.engine.quantization.scaled import ScaledFormat
from exserve.errors import ModelLoadError

PREFIXES = {"language_model.": "", "model.language_model.": "model.", "model.text_model.": "model."}
"""How a wrapped text model's tensor names begin, and how they would begin if it stood alone."""

_DERIVED = (".inv_freq", ".cos_cached", ".sin_cached", ".q_perm")
"""Some files store these too, though they follow from the rest."""
_CALIBRATED = re.compile(
    r"[._](input_(global_scale|scale|scale_ub|zero_point)|activation_scale|output_scale)$"
    r"|\.([qkv]|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$"
)
"""Scales for quantized activations and keys, for which weight-only GEMMs have no use."""
_FORMAT_MARKS = {
    "B": "repacked for Marlin",
    "B_24": "repacked for Marlin",
    "weight_packed": "compressed-tensors of an unknown kind",
    "bitmask": "sparse compressed-tensors",
    "W_q": "HQQ",
    "codebooks": "AQLM",
    "gate_up_proj_weight_scale_2": "NVFP4 with stacked experts",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "biases": "MLX",
}
"""The last part of a tensor's name that gives a format away, unless a class here claims it."""
_METHOD_NAMES = {
    "aqlm": "AQLM",
    "bitnet": "BitNet",
    "gguf": "GGUF",
    "hqq": "HQQ",
    "quark": "AMD Quark's",
    "torchao": "TorchAO's",
}


@dataclass(frozen=True)
class Weights:
    tensors: Tensors
    """By the name that each would have in a model that takes only text."""
    formats: tuple[WeightFormat[Any], ...]
    """Those that it uses, with plain weights last."""
    placeholders: Tensors = field(default_factory=dict)
    """What a quantizer wrote only to fill a place. These are not among `tensors`."""

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], stored: Tensors) -> Self:
        tensors = {text_name(name): tensor for name, tensor in stored.items()}
        found = (each.detect(folder, config, tensors) for each in weight_formats())
        weights = cls(tensors, tuple(filter(None, found)))
        if any(each.heeds_config for each in weights.formats):
            check_declared_format(config)
        weights._refuse_other_formats()
        return weights

    @cached_property
    def modules(self) -> frozenset[str]:
        return frozenset(name.rpartition(".")[0] for name in self.tensors)

    @property
    def is_quantized(self) -> bool:
        return self.formats[0].is_quantized

    @property
    def online_format(self) -> OnlineFormat | None:
        return first if isinstance(first := self.formats[0], OnlineFormat) else None

    def loaded_bytes(self, name: str) -> int:
        """A tensor's stored bytes, unless it is rounded at load."""
        module = name.removesuffix(".weight")
        for each in self.formats:
            if isinstance(each, OnlineFormat) and each.holds(module, self.tensors):
                return each.device_bytes(module, self.tensors)
        return self.tensors[name].num_bytes

    def format_of(self, module: str) -> WeightFormat[Any]:
        return next(each for each in self.formats if each.holds(module, self.tensors))

    def stored_widths(self, linear: LinearConfig) -> dict[str, int]:
        """The outputs of each matrix that the file stores for a linear layer."""
        if linear.fused in self.modules:
            return {linear.fused: sum(linear.widths)}
        return dict(zip(linear.modules, linear.widths, strict=True))

    def declared(self, decoder: DecoderConfig) -> Iterator[TensorConfig | LinearConfig]:
        """The decoder's weights, as these files lay them out."""
        return self._laid_out(decoder.weights(self.modules))

    def _laid_out(
        self, weights: Iterable[TensorConfig | LinearConfig]
    ) -> Iterator[TensorConfig | LinearConfig]:
        for weight in weights:
            match weight:
                case TensorConfig(name, (count, outputs, inputs)) if self.is_packed(name):
                    tall = LinearConfig.one(name, count * outputs, inputs)
                    yield replace(tall, channels=weight.channels)
                case TensorConfig(name, (count, size)) if self.is_packed_embedding(name):
                    yield LinearConfig.one(name.removesuffix(".weight"), count, size)
                case _:
                    yield weight

    def is_packed(self, module: str) -> bool:
        return self.format_of(module).is_quantized

    def is_packed_embedding(self, name: str) -> bool:
        """`name` is that of the plain table."""
        module = name.removesuffix(".weight")
        return any(each.holds_embedding(module, self.tensors) for each in self.formats)

    def checked(self, decoder: DecoderConfig) -> Self:
        """As the decoder names them, if they are what it needs and nothing else."""
        return self.renamed(decoder)._checked(decoder)

    def renamed(self, decoder: DecoderConfig) -> Self:
        tensors = {decoder.declared_name(name): each for name, each in self.tensors.items()}
        used = {name: each for name, each in tensors.items() if not name.startswith(decoder.unused)}
        return replace(self, tensors=used)

    def _checked(self, decoder: DecoderConfig) -> Self:
        # More weights than tensors means that one is missing, however many a config calls for.
        declared = list(islice(self.declared(decoder), len(self.tensors) + 1))
        linears = [each for each in declared if isinstance(each, LinearConfig)]
        placeholders = {
            name: self.tensors[name]
            for linear in linears
            for module in self.stored_widths(linear)
            for name in self.format_of(module).placeholders(module, linear.has_bias, self.tensors)
        }
        tensors = {name: each for name, each in self.tensors.items() if name not in placeholders}
        weights = replace(self, tensors=tensors, placeholders=placeholders)
        expected = [each for weight in declared for each in weights._expected(weight)]
        for each in expected:
            _check_tensor(tensors, each)
        for name in sorted(tensors.keys() - {each.name for each in expected}):
            is_unused = name.endswith(_DERIVED) or _CALIBRATED.search(name)
            if name.startswith(("model.layers.", "lm_head.")) and not is_unused:
                raise ModelLoadError(
                    f"the weights hold {name!r}, which config.json has no place for"
                )
        for linear in linears:
            weights._check_linear(linear)
        return weights

    def _expected(self, weight: TensorConfig | LinearConfig) -> Iterator[ExpectedTensor]:
        if not isinstance(weight, LinearConfig):
            shape = require(self.tensors, weight.name).shape
            other = weight.other_shape
            is_other = shape == other or len(weight.shape) != len(shape) == len(other or ())
            yield ExpectedTensor(weight.name, FLOATS, other if other and is_other else weight.shape)
            return
        for module, width in self.stored_widths(weight).items():
            format_ = self.format_of(module)
            yield from format_.expected_tensors(module, width, weight.num_inputs, self.tensors)
            if weight.has_bias:
                yield ExpectedTensor(f"{module}.bias", FLOATS, (format_.padded_outputs(width),))

    def check_headers(self, decoder: DecoderConfig) -> None:
        """Without reading any data, which a model that is yet to be downloaded lacks."""
        for weight in self.declared(decoder):
            for each in self._expected(weight):
                _check_tensor(self.tensors, each)

    def check_linear(self, linear: LinearConfig) -> None:
        """For a matrix that no decoder declares."""
        for each in self._expected(linear):
            _check_tensor(self.tensors, each)
        self._check_linear(linear)

    def check_experts(self, experts: ExpertsConfig) -> None:
        """For those that no decoder declares."""
        for weight in self._laid_out(experts.as_stored(self.modules)):
            for each in self._expected(weight):
                _check_tensor(self.tensors, each)
            if isinstance(weight, LinearConfig):
                self._check_linear(weight)

    def _check_linear(self, linear: LinearConfig) -> None:
        for module in self.stored_widths(linear):
            self.format_of(module).check_data(module, self.tensors)

    def _refuse_other_formats(self) -> None:
        for name, tensor in self.tensors.items():
            module, _, part = name.rpartition(".")
            if part == "pre_quant_scale":
                raise other_format("ModelOpt's AWQ or SmoothQuant")
            if module.endswith("embed_tokens") and isinstance(self.format_of(module), ScaledFormat):
                raise other_format(f"{self.format_of(module).name} with quantized embeddings")
            found = _FORMAT_MARKS.get(part) or (tensor.dtype == "F8_E5M2" and "FP8 in E5M2")
            if found and not self.is_packed(module):
                raise other_format(found)


def check_declared_format(config: Mapping[str, Any]) -> None:
    """For a model whose tensors are yet to be downloaded."""
    if any(each.check_config(config) for each in weight_formats()):
        return
    match declared_settings(config):
        case {"quant_method": str(method)}:
            raise other_format(_METHOD_NAMES.get(method.lower(), repr(method)[1:-1][:40]))


def text_name(name: str) -> str:
    for prefix, plain in PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name


def _check_tensor(tensors: Tensors, expected: ExpectedTensor) -> None:
    name, dtypes, shape = expected
    tensor = require(tensors, name)
    if tensor.dtype not in dtypes:
        raise ModelLoadError(f"{name} is {tensor.dtype}, but should be {' or '.join(dtypes)}")
    if tensor.shape != shape:
        raise ModelLoadError(
            f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
        )
