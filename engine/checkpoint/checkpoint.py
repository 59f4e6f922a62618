"""A model's folder, checked before anything costly is started."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.config import ModelConfig
from exserve.config.model import DEFAULT_DRAFT_TOKENS
from exserve.engine.checkpoint.config import read_eos_ids, read_json
from exserve.engine.checkpoint.draft_heads import own_mtp_head, rounded
from exserve.engine.checkpoint.eagle3 import fitted, is_eagle3, layer_settings, read_eagle3
from exserve.engine.checkpoint.files import StoredTensor, find_weight_files, read_header
from exserve.engine.checkpoint.fingerprint import fingerprint
from exserve.engine.checkpoint.pooling import LAST_TOKEN, Pooling, read_pooling
from exserve.engine.checkpoint.vision import VisionFiles, read_vision_files
from exserve.engine.checkpoint.weights import Weights
from exserve.engine.models.architecture import Architecture, DecoderConfig
from exserve.engine.models.draft_heads import DraftHeadConfig, Eagle3Config
from exserve.engine.models.registry import parse_architecture
from exserve.engine.models.transformers.config import encoder_architecture
from exserve.engine.quantization.base import Tensors
from exserve.engine.quantization.dense import DenseFormat
from exserve.engine.quantization.online import OnlineFormat
from exserve.errors import ModelLoadError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: Architecture
    weights: Weights
    eos_ids: frozenset[int]
    fingerprint: bytes
    """Eight bytes, the same for every copy of the model however it is sharded."""
    pooling: Pooling | None = None
    """Present if its files say that it embeds or reranks."""
    vision: VisionFiles | None = None
    eagle3: Eagle3Config | None = None
    """Present if the folder holds an EAGLE-3 head, and no model."""
    draft: Checkpoint | None = None
    """Such a head, which `with_settings` joins to this model."""

    @classmethod
    def open(cls, folder: Path | str) -> Self:
        """Check the folder without loading its weights, or raise `ModelLoadError`."""
        try:
            return cls._open(Path(folder))
        except (ModelLoadError, OSError) as error:
            raise ModelLoadError(f"cannot load {str(folder)!r}: {error}") from None

    @classmethod
    def of_eagle3(cls, folder: Path, config: Mapping[str, Any], stored: Tensors) -> Self:
        """A head alone, which is of use only to `with_draft`."""
        head, tensors = read_eagle3(config, stored)
        architecture = parse_architecture(layer_settings(config))
        weights = Weights(tensors, (DenseFormat(),))
        return cls(folder, architecture, weights, frozenset(), b"", eagle3=head)

    def with_draft(self, draft: Checkpoint | None, config: ModelConfig) -> Self:
        """Takes on what `draft_model` names if that is an EAGLE-3 head, and not a whole model."""
        method = config.speculation and config.speculation.method
        if not (draft and draft.eagle3):
            if draft and method == "eagle3":
                raise ModelLoadError(
                    "speculation's method is eagle3, but draft_model is no EAGLE-3 head: use auto"
                )
            return self
        if method == "draft_model":
            raise ModelLoadError(
                "speculation's method is draft_model, but that names an EAGLE-3 head: use auto"
            )
        is_native = self.architecture.decoder and config.runner in ("auto", "native")
        if not is_native or config.num_gpus > 1:
            raise ModelLoadError(
                "An EAGLE-3 head needs a model on the native runner, on one GPU: remove runner, "
                "tensor_parallel and gpus_per_replica, or choose another speculation method"
            )
        return replace(self, draft=draft)

    def with_settings(self, config: ModelConfig, device: torch.device | None = None) -> Self:
        """As the settings will have it read, on that device: `quantize`, and `speculation`."""
        if self.eagle3:
            raise ModelLoadError(
                f"{str(self.folder)!r} is an EAGLE-3 head: serve the model that it was trained "
                "for, and name this as speculation's draft_model"
            )
        if config.activation_bits == 8 and not (self.weights.is_quantized or config.quantize):
            raise ModelLoadError(
                "activation_bits is 8, but the weights are not quantized: set quantize to fp8, "
                "or leave activation_bits out"
            )
        decoder = self.architecture.decoder
        if self.architecture.draft_head:
            return self
        if config.uses_mtp:
            mtp = own_mtp_head(decoder, self.weights)
            joined = self._with_head(mtp, self.weights)._rounded(config, device)
        elif decoder and self.draft and self.draft.eagle3:
            alone = self._rounded(config, device)
            tensors = {**alone.weights.tensors, **self.draft.weights.tensors}
            head = fitted(self.draft.eagle3, decoder)
            joined = alone._with_head(head, replace(alone.weights, tensors=tensors))
        else:
            joined = self._rounded(config, device)
        return joined._with_rounded_head(config, device)._with_room_for_drafts(config)

    def _with_room_for_drafts(self, config: ModelConfig) -> Self:
        decoder, settings = self.architecture.decoder, config.speculation
        if not (decoder and settings):
            return self
        kind = "head" if decoder.draft_head else "draft_model" if settings.draft_model else "ngram"
        count = settings.max_draft_tokens or DEFAULT_DRAFT_TOKENS[kind]
        if (enlarged := decoder.with_room_for_drafts(count)) == decoder:
            return self
        return replace(self, architecture=Architecture.of(enlarged))

    def _with_head(self, head: DraftHeadConfig, weights: Weights) -> Self:
        assert self.architecture.decoder
        decoder = replace(self.architecture.decoder, draft_head=head)
        weights.check_headers(decoder)
        return replace(self, architecture=Architecture.of(decoder), weights=weights)

    def _with_rounded_head(self, config: ModelConfig, device: torch.device | None) -> Self:
        decoder, settings = self.architecture.decoder, config.speculation
        is_wanted = settings and settings.quantize_head and config.matmul != "exllamav2"
        if not (is_wanted and self.weights.is_quantized and decoder and decoder.draft_head):
            return self
        return self._with_head(*rounded(decoder.draft_head, decoder, self.weights, device))

    def _rounded(self, config: ModelConfig, device: torch.device | None) -> Self:
        weights, scheme = self.weights, config.quantize
        if scheme is None or weights.online_format:
            return self
        if weights.is_quantized:
            raise ModelLoadError(
                f"quantize is {scheme}, but the weights are already {weights.formats[0].name}: "
                "leave quantize out, or use the model's plain weights"
            )
        online = OnlineFormat.choose(scheme, weights.tensors, self.architecture.decoder, device)
        digest = hashlib.blake2b(self.fingerprint + scheme.encode(), digest_size=8).digest()
        weights = replace(weights, formats=(online, *weights.formats))
        return replace(self, weights=weights, fingerprint=digest)

    def pooling_under(self, config: ModelConfig) -> Pooling | None:
        return self.pooling or (LAST_TOKEN if config.task == "embed" else None)

    @property
    def files(self) -> set[Path]:
        return {tensor.file for tensor in self.weights.tensors.values()}

    @property
    def num_bytes(self) -> int:
        return sum(tensor.num_bytes for tensor in self.weights.tensors.values())

    @classmethod
    def _open(cls, folder: Path) -> Self:
        if not folder.is_dir():
            raise ModelLoadError("there is no such folder")
        paths = find_weight_files(folder)
        if not (folder / "config.json").exists():
            raise ModelLoadError("it has no config.json")
        config = read_json(folder / "config.json")
        if is_eagle3(config):
            return cls.of_eagle3(folder, config, _read_headers(paths))
        pooling = read_pooling(folder, config)
        has_kv_cache = pooling is None or pooling.uses_kv_cache
        architecture = (parse_architecture if has_kv_cache else encoder_architecture)(config)
        stored = _read_headers(paths)
        if pooling and architecture.decoder:
            architecture, stored = _as_causal_lm(architecture, architecture.decoder, stored)
        weights = Weights.detect(folder, config, stored)
        if architecture.decoder:
            weights = weights.checked(architecture.decoder)
        eos_ids = read_eos_ids(folder, architecture.vocab_size)
        digest = fingerprint(config, architecture, weights)
        vision = read_vision_files(folder, config)
        return cls(folder, architecture, weights, eos_ids, digest, pooling, vision)


def _as_causal_lm(
    architecture: Architecture, decoder: DecoderConfig, stored: dict[str, StoredTensor]
) -> tuple[Architecture, dict[str, StoredTensor]]:
    """A decoder that embeds is often saved without its head, and without `model.` in its names."""
    if "embed_tokens.weight" in stored:
        stored = {f"model.{name}": tensor for name, tensor in stored.items()}
    return replace(architecture, decoder=replace(decoder, has_tied_head=True)), stored


def _read_headers(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        header = read_header(path)
        if repeated := header.keys() & tensors.keys():
            name = min(repeated)
            raise ModelLoadError(
                f"{tensors[name].file.name} and {path.name} both hold {name!r}; "
                "keep one set of weights in the folder"
            )
        tensors |= header
    return tensors
