"""From a checkpoint and its settings to an engine core that is ready to serve."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from exserve.config import ModelConfig, SpeculationConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.core import EngineCore
from exserve.engine.encoder_core import EncoderCore
from exserve.engine.layers.mla import MLAConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.models.base import Model
from exserve.engine.models.decoder import Decoder
from exserve.engine.models.draft_heads import Eagle3Config
from exserve.engine.models.exllamav2.selection import load_exllama_model, needs_exllamav2
from exserve.engine.models.loader import Loader
from exserve.engine.parallel.collectives import ALONE, Group
from exserve.engine.parallel.loader import ShardLoader
from exserve.engine.parallel.ranks import Ranks, end_process
from exserve.engine.parallel.sharding import check_sharding
from exserve.engine.processors.grammar import compiler_for
from exserve.engine.quantization.activations import choose_activation_bits
from exserve.engine.runners.base import EngineLimits, Runner
from exserve.engine.runners.memory import (
    Memory,
    Savings,
    choose_context_len,
    choose_limits,
)
from exserve.engine.runners.model_runner import ModelRunner, warm_up
from exserve.engine.speculation.draft_model import DraftModelProposer
from exserve.engine.speculation.head import HeadProposer
from exserve.engine.speculation.ngram import NgramProposer
from exserve.engine.speculation.speculator import Proposer, Speculator
from exserve.engine.stopwatch import startup
from exserve.engine.types import NO_TOWER
from exserve.engine.vision.base import NoVisionError, Vision, open_vision
from exserve.engine.vision.encoder_cache import EncoderCache
from exserve.errors import ModelLoadError
from exserve.kernels.backend import Backend, select_backend, with_compact_weights, with_invariance

logger = logging.getLogger(__name__)

DRAFT_CHUNK_SIZE = 1024
ENCODER_STEP_VALUES = {"cpu": 2**19, "cuda": 2**25}
"""Tokens times hidden size, in an encoder's step. On the CPU its activations stay in the caches."""
ENCODER_PADDING = {"cpu": 64, "cuda": 16384}
"""The padding that costs about as much as the launches of another step."""


def load_engine_core(
    checkpoint: Checkpoint,
    config: ModelConfig,
    vocabulary: Sequence[bytes],
    draft: Checkpoint | None = None,
    on_warm_up: Callable[[], object] = lambda: None,
    adapters: Sequence[LoraAdapter] = (),
    on_rank_failure: Callable[[str], object] = end_process,
    *,
    ranks: Ranks | None = None,
) -> EngineCore:
    """`draft` is the checkpoint that `config.speculation` names, if it names one.

    Under tensor parallelism it starts the other ranks, unless it is given them.
    """
    checkpoint = checkpoint.with_draft(draft, config)
    check_sharding(checkpoint.with_settings(config), config)
    device = choose_device(config)
    has_head = config.uses_mtp or checkpoint.draft is not None
    if config.tensor_parallel > 1 and ranks is None:
        ranks = Ranks.start(config.tensor_parallel, device, on_rank_failure)
        startup.lap("device")
    vocab_size = min(len(vocabulary), checkpoint.architecture.vocab_size)
    vocabulary = vocabulary[:vocab_size]
    compiler_for(vocabulary)  # Later it would stall every stream.
    startup.lap("grammar index")
    proposer: Proposer = NgramProposer()
    if (settings := config.speculation) and draft and not has_head:
        # First, since the model's cache takes all the memory that is left.
        proposer = load_draft_model(draft, config, settings, vocab_size)
    load = partial(load_runner, checkpoint, config, vocab_size, adapters=adapters)

    def make_core(
        images: EncoderCache | None = None, min_chunk_size: int = 0, why_no_images: str = NO_TOWER
    ) -> EngineCore:
        load_rank = partial(load, min_chunk_size=min_chunk_size)
        load_all = partial(ranks.load, load_rank) if ranks else load_rank
        runner, speculator = load_all(on_warm_up=on_warm_up), None
        if settings:
            sizes = settings.max_draft_tokens, settings.max_batch_size
            own = HeadProposer(runner, vocab_size, *sizes) if has_head else proposer
            speculator = Speculator(own, *sizes)
        return EngineCore(
            lambda: runner,
            vocabulary,
            speculator,
            adapters=adapters,
            images=images,
            why_no_images=why_no_images,
        )

    try:
        vision = choose_vision(checkpoint, config, device.type == "cpu")
        from exserve.engine.vision.tower import Tower

        dtype = choose_dtype(checkpoint, config, device)
        tower = Tower(vision, device, dtype, config.limits.max_decoded_pixels)
    except NoVisionError as error:
        why_no_images = str(error)
        if checkpoint.vision and config.vision:
            logger.warning("The model takes no images, since %s.", why_no_images)
    else:
        with tower.reserving(config):
            images = EncoderCache(tower.encode, config.encoder_cache_bytes)
            return make_core(images, vision.block_size)
    return make_core(why_no_images=why_no_images)


def choose_vision(checkpoint: Checkpoint, config: ModelConfig, on_cpu: bool) -> Vision:
    """Raises `NoVisionError`."""
    vision = open_vision(checkpoint, config)
    if (runner := choose_runner(checkpoint, config, on_cpu)) != "native":
        raise NoVisionError(f"it is on the {runner} runner, and images need the native one")
    return vision


def load_encoder_core(checkpoint: Checkpoint, config: ModelConfig) -> EncoderCore:
    """For a model without a KV cache."""
    from exserve.engine.models.transformers.encoder import Encoder  # Slow to import.

    device = choose_device(config)
    checkpoint = checkpoint.with_settings(config, device)
    limits = encoder_limits(checkpoint, config, on_cpu=device.type == "cpu")
    dtype = choose_dtype(checkpoint, config, device)
    backend = choose_backend(checkpoint, config, device, dtype)
    encoder = Encoder(checkpoint, Loader(checkpoint, backend, device, dtype, limits.context_len))
    limits = replace(limits, context_len=encoder.context_len)
    name = "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return EncoderCore(encoder, limits, ENCODER_PADDING[device.type], name)


def encoder_limits(checkpoint: Checkpoint, config: ModelConfig, on_cpu: bool) -> EngineLimits:
    if choose_runner(checkpoint, config, on_cpu) != "transformers":
        raise ModelLoadError(
            "An encoder runs on transformers' modules, on one GPU: set runner to auto"
        )
    for setting in "speculation", "cache_bits", "host_cache":
        if getattr(config, setting):
            raise ModelLoadError(f"An encoder has no KV cache: leave {setting} out")
    context_len = choose_context_len(checkpoint.architecture, config)
    if checkpoint.pooling and checkpoint.pooling.max_len and not config.max_seq_len:
        context_len = min(context_len, checkpoint.pooling.max_len)
    most_tokens = (
        ENCODER_STEP_VALUES["cpu" if on_cpu else "cuda"] // checkpoint.architecture.hidden_size
    )
    chunk_size = config.chunk_size or most_tokens
    return EngineLimits(
        0, 1, context_len, config.max_batch_size or 1024, chunk_size, overlaps=False
    )


def load_runner(
    checkpoint: Checkpoint,
    config: ModelConfig,
    vocab_size: int,
    on_warm_up: Callable[[], object] = lambda: None,
    adapters: Sequence[LoraAdapter] = (),
    min_chunk_size: int = 0,
    group: Group = ALONE,
) -> Runner:
    try:
        model = load_model(checkpoint, config, adapters, group)
        limits = choose_limits(model, config, min_chunk_size, group)
        if model.device.type == "cpu":
            return ModelRunner(model, limits, vocab_size, group)
        on_warm_up()
        return warm_up(ModelRunner(model, limits, vocab_size, group))
    except torch.OutOfMemoryError:
        raise ModelLoadError(
            f"The GPU ran out of memory for {checkpoint.num_bytes / 2**30:.1f} GiB of weights and "
            "their cache: free the card, lower memory_fraction, raise tensor_parallel, set "
            "quantize, or use a smaller model"
        ) from None


def load_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    adapters: Sequence[LoraAdapter] = (),
    group: Group = ALONE,
) -> Model:
    checkpoint = checkpoint.with_settings(config, device := choose_device(config))
    match choose_runner(checkpoint, config, device.type == "cpu"):
        case "native":
            return load_decoder(checkpoint, config, adapters, group)
        case "exllamav2":
            return load_exllama_model(checkpoint, config)
        case _:
            return load_transformers_model(checkpoint, config)


def choose_runner(checkpoint: Checkpoint, config: ModelConfig, on_cpu: bool) -> str:
    is_native = checkpoint.architecture.decoder is not None
    if config.runner == "native" and not is_native:
        raise ModelLoadError("The native runner lacks this architecture: set runner to auto")
    if config.deterministic:
        check_deterministic(checkpoint.architecture.decoder)
    if needs_exllamav2(checkpoint, config, on_cpu):
        return "exllamav2"
    if is_native and config.runner != "transformers":
        return "native"
    if config.has_lora_slots:
        raise ModelLoadError(
            "This model runs on transformers' modules, which take no adapters: merge one into "
            "the weights, and leave adapters out"
        )
    return "transformers"


def check_deterministic(decoder: DecoderConfig | None) -> None:
    if decoder is None:
        raise ModelLoadError(
            "deterministic needs the native runner, which lacks this architecture; leave it out"
        )
    if any(isinstance(block.module, MLAConfig) for block in decoder.blocks):
        raise ModelLoadError("deterministic does not support latent attention; leave it out")


def load_transformers_model(checkpoint: Checkpoint, config: ModelConfig) -> Model:
    from exserve.engine.models.transformers.model import TransformersModel  # Slow to import.

    device = choose_device(config)
    dtype = choose_dtype(checkpoint, config, device)
    backend, exact_backend = (
        choose_backend(checkpoint, each, device, dtype)
        for each in (config, config.model_copy(update={"cache_bits": None}))
    )
    context_len = choose_context_len(checkpoint.architecture, config)
    loader = Loader(checkpoint, backend, device, dtype, context_len)
    return TransformersModel(checkpoint, loader, exact_backend)


def load_decoder(
    checkpoint: Checkpoint,
    config: ModelConfig,
    adapters: Sequence[LoraAdapter] = (),
    group: Group = ALONE,
) -> Decoder:
    checkpoint = checkpoint.with_settings(config, device := choose_device(config))
    architecture = checkpoint.architecture
    assert architecture.decoder is not None
    dtype = choose_dtype(checkpoint, config, device)
    backend = choose_backend(checkpoint, config, device, dtype)
    context_len = choose_context_len(architecture, config)
    savings = Savings()
    if device.type != "cpu":
        savings = Savings.choose(checkpoint, config, Memory.of(device))
    if savings.is_compact:
        backend = with_compact_weights(backend)
    lora_limits = LoraLimits.choose(checkpoint, config, adapters)
    kind = Loader if group.size == 1 else ShardLoader
    loader = kind(checkpoint, backend, device, dtype, context_len, lora_limits, group)
    loader.offloads_embeddings = savings.offloads_embeddings
    return architecture.decoder.load(loader)


def load_draft_model(
    draft: Checkpoint, config: ModelConfig, settings: SpeculationConfig, vocab_size: int
) -> Proposer:
    if (num_known := draft.architecture.vocab_size) < vocab_size:
        raise ModelLoadError(
            f"draft_model knows {num_known:,} tokens, and the model {vocab_size:,}: choose "
            "one with the same tokenizer"
        )
    runner = partial(load_runner, draft, draft_config(draft, config, settings), vocab_size)
    return DraftModelProposer(EngineCore(runner, vocabulary=()))


def draft_config(
    draft: Checkpoint, config: ModelConfig, settings: SpeculationConfig
) -> ModelConfig:
    most_tokens = settings.max_batch_size * choose_context_len(draft.architecture, config)
    changes = {
        "cache_tokens": min(settings.draft_cache_tokens, most_tokens),
        "max_batch_size": settings.max_batch_size,
        "chunk_size": DRAFT_CHUNK_SIZE,
        "runner": "auto",
        "gpus_per_replica": 1,
        "tensor_parallel": 1,
        "adapters": {},
        "max_loras": None,
        "max_lora_rank": None,
        "host_cache": None,
        "quantize": None,
        "activation_bits": None if config.activation_bits == 8 else config.activation_bits,
        "deterministic": False,
        "speculation": None,
    }
    return config.model_copy(update=changes)


def choose_device(config: ModelConfig) -> torch.device:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if config.device == "cuda":
        raise ModelLoadError("device is cuda, but torch sees no GPU: check the driver, or use cpu")
    return torch.device("cpu")


def choose_dtype(checkpoint: Checkpoint, config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        if device.type == "cpu":
            return torch.float32
        # The packed GEMM needs float16, in which an overflow saturates.
        decoder, weights = checkpoint.architecture.decoder, checkpoint.weights
        own = (e for name, e in weights.tensors.items() if not name.startswith(Eagle3Config.prefix))
        is_trained_wide = any(each.dtype == "BF16" for each in own)
        is_wide = is_trained_wide or (decoder is not None and decoder.prefers_bfloat16)
        # EmbeddingGemma is stored in float32, and overflows as every Gemma does.
        is_wide |= not decoder and any("pre_feedforward_layernorm" in m for m in weights.modules)
        is_wide &= not any(each.prefers_float16 for each in weights.formats)
        return torch.bfloat16 if is_wide else torch.float16
    dtype: torch.dtype = getattr(torch, config.dtype)
    return dtype


def choose_backend(
    checkpoint: Checkpoint, config: ModelConfig, device: torch.device, dtype: torch.dtype
) -> Backend:
    capability = None
    if device.type != "cpu" and dtype != torch.float32:
        if torch.cuda.is_available():  # `doctor` also plans for a card that torch does not see.
            capability = torch.cuda.get_device_capability(device)
        for format_ in checkpoint.weights.formats:
            format_.check_settings(config, str(dtype).removeprefix("torch."))
    bits = choose_activation_bits(checkpoint.weights.formats, config, capability)
    backend = select_backend(config, device, dtype, checkpoint.weights.is_quantized)
    if not config.deterministic:
        return replace(backend, activation_bits=bits)
    if device.type != "cpu" and dtype == torch.float32:
        raise ModelLoadError("deterministic needs a 16-bit dtype on a GPU; set dtype to auto")
    return with_invariance(backend)
