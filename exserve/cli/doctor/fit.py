"""Judging whether a model fits, and with how much cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from exserve.cli.console import size
from exserve.cli.doctor.footprint import Footprint
from exserve.cli.doctor.machine import Machine
from exserve.cli.doctor.software import Finding
from exserve.cli.doctor.weights import InspectedModel
from exserve.config import ModelConfig
from exserve.config.base import given_settings
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.loading import choose_runner, choose_vision, encoder_limits
from exserve.engine.models.exllamav2.selection import check_settings, needs_exllamav2
from exserve.engine.parallel.sharding import check_sharding
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.memory import Memory, choose_context_len
from exserve.engine.vision.base import NoVisionError
from exserve.errors import ConfigError, ModelLoadError

_PLENTY = 2**50


@dataclass(frozen=True)
class Case:
    """One model on one machine."""

    name: str
    config: ModelConfig
    model: InspectedModel
    draft: InspectedModel | None
    machine: Machine
    serve_command: str
    adapters: Sequence[LoraAdapter] = ()

    @property
    def needed_libraries(self) -> set[str]:
        runner = "exllamav2" if self.on_exllamav2 else "native"
        return {"exllamav2", "flash-attn"} & {runner, self.config.matmul, self.config.attention}

    @property
    def on_exllamav2(self) -> bool:
        return needs_exllamav2(self.model.checkpoint, self.config, self.on_cpu)

    @property
    def on_cpu(self) -> bool:
        has_none = self.config.ray_actor_options.get("num_gpus") == 0
        return self.config.device == "cpu" or has_none or not self.machine.torch.gpus

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.config, self.model, self.on_cpu, self.draft, self.adapters)

    def limits(self) -> EngineLimits:
        check_sharding(self.model.checkpoint, self.config)
        if choose_runner(self.model.checkpoint, self.config, self.on_cpu) == "exllamav2":
            check_settings(self.config)
            if self.on_cpu:
                raise ModelLoadError("It runs on ExLlamaV2's modules, which need an NVIDIA GPU")
        return self.footprint.limits(self.memories())

    def memories(self) -> list[Memory]:
        machine, count = self.machine, self.config.num_gpus
        if self.on_cpu:
            count = self.config.tensor_parallel
            return [Memory(machine.free_memory // count, machine.total_memory // count, 0)] * count
        if count > len(gpus := machine.torch.gpus):
            raise ModelLoadError(f"It asks for {count} GPUs, and this machine has {len(gpus)}")
        return [Memory(gpu.free, gpu.total, 0) for gpu in gpus[:count]]

    def cache_tokens(self) -> int:
        """0 if it does not fit."""
        try:
            limits = self.limits()
        except ModelLoadError:
            return 0
        return limits.num_pages * limits.page_size

    def cache_tokens_with(self, **settings: int | str | None) -> int:
        """0 also if these settings conflict with the others."""
        try:
            config = ModelConfig.parse(given_settings(self.config) | settings)
        except ConfigError:
            return 0
        return replace(self, config=config).cache_tokens()

    def with_free_memory(self, num_bytes: int | None = None) -> Self:
        """Each device has this much, or else what it really has, and all of it is free."""
        machine = self.machine
        gpus = tuple(
            gpu._replace(free=num_bytes or gpu.total, total=num_bytes or gpu.total)
            for gpu in machine.torch.gpus
        )
        memory, torch = num_bytes or machine.total_memory, replace(machine.torch, gpus=gpus)
        machine = replace(machine, torch=torch, free_memory=memory, total_memory=memory)
        return replace(self, machine=machine)


def judge_fit(case: Case) -> Iterator[Finding]:
    checkpoint, free_disk = case.model.checkpoint, case.model.free_disk
    kind = checkpoint.weights.formats[0].name
    text = f"{case.name}: {size(checkpoint.num_bytes)} of {kind} weights"
    if free_disk is None:
        yield Finding("ok", "model", text)
    elif free_disk > checkpoint.num_bytes:
        yield Finding("ok", "model", f"{text}, not downloaded yet")
    else:
        text += f" to download, and the disk has {size(free_disk)} free"
        yield Finding("problem", "model", text, "export HF_HUB_CACHE=/FOLDER/ON/A/LARGER/DISK")
    try:
        draft = case.draft.checkpoint if case.draft else None
        checkpoint.with_draft(draft, case.config).with_settings(case.config)
    except ModelLoadError as error:
        yield Finding("problem", "fit", str(error))
        return
    try:
        if checkpoint.architecture.kv_cache_specs:
            yield from _judge_images(case)
            yield _describe(case, limits := case.limits())
            if case.config.host_cache:
                yield _judge_host_cache(case, limits)
        else:
            yield _judge_encoder(case)
    except ModelLoadError as error:
        yield _mend(case, str(error))


def _judge_host_cache(case: Case, limits: EngineLimits) -> Finding:
    config, free = case.config, case.machine.free_memory
    num_bytes, num_tokens = config.host_cache or 0, limits.num_host_pages * limits.page_size
    text = f"{size(num_bytes)} holds about {num_tokens:,} tokens"
    if num_bytes * config.max_replicas <= free:
        return Finding("ok", "host cache", text)
    if num_bytes > free:
        return Finding("problem", "host cache", f"{text}, but only {size(free)} is free: lower it")
    text += f", but {size(free)} is free: too little for {config.max_replicas} replicas on one node"
    return Finding("warning", "host cache", text)


def _judge_images(case: Case) -> Iterator[Finding]:
    if case.model.checkpoint.vision is None:
        return
    try:
        choose_vision(case.model.checkpoint, case.config, case.on_cpu)
    except NoVisionError as error:
        yield Finding("note", "images", f"{case.name} takes no images, since {error}")
    else:
        text = f"its vision tower takes {size(case.footprint.tower_bytes)} beside the weights"
        yield Finding("ok", "images", f"{case.name}: {text}")


def _judge_encoder(case: Case) -> Finding:
    try:
        check_sharding(case.model.checkpoint, case.config)
        limits = encoder_limits(case.model.checkpoint, case.config, case.on_cpu)
    except ModelLoadError as error:
        return Finding("problem", "fit", str(error))
    free = case.machine.free_memory if case.on_cpu else case.machine.torch.gpus[0].free
    if (weight_bytes := case.footprint.weight_bytes) > free:
        text = f"its weights take {size(weight_bytes)}, and {size(free)} is free"
        return Finding("problem", "fit", text)
    text = f"on the {'CPU' if case.on_cpu else 'GPU'}, {size(weight_bytes)} of weights"
    return Finding("ok", "fit", f"{text} and no KV cache; context {limits.context_len:,}")


def _describe(case: Case, limits: EngineLimits) -> Finding:
    footprint, num_gpus = case.footprint, case.config.gpus_per_replica
    place = "the CPU" if case.on_cpu else "the GPU" if num_gpus == 1 else f"{num_gpus} GPUs"
    if (num_ranks := case.config.tensor_parallel) > 1:
        place = f"each of {num_ranks} {'ranks on the CPU' if case.on_cpu else 'GPUs'}"
    memory = case.memories()[0]
    text = (
        f"on {place}, {size(footprint.device_bytes(memory))} of weights and a cache of about "
        f"{case.cache_tokens():,} tokens ({size(limits.num_pages * footprint.page_bytes())})"
    )
    if head := footprint.model.checkpoint.architecture.draft_head:
        text += f", both with the {head.name} head's"
    if footprint.savings(memory).offloads_embeddings:
        text += ", with the embeddings in host memory"
    wanted_len = choose_context_len(case.model.checkpoint.architecture, case.config)
    if limits.context_len == wanted_len:
        return Finding("ok", "fit", f"{text}; context {wanted_len:,}")
    text += f", which cuts the context from {wanted_len:,} to {limits.context_len:,}"
    # The first helps on the CPU, whose cache takes only a part of the memory unless it is told to.
    for setting, value in ("cache_tokens", wanted_len), ("cache_bits", 8), ("cache_bits", 4):
        if case.cache_tokens_with(**{setting: value}) >= wanted_len:
            return Finding("warning", "fit", text, _serve_with(case, setting, value))
    if case.cache_tokens_with(cache_bits=4) > limits.context_len:
        return Finding("warning", "fit", text, _serve_with(case, "cache_bits", 4))
    return Finding("warning", "fit", text)


def _mend(case: Case, reason: str) -> Finding:
    """Try the cures in turn, from the least costly."""
    gpus = () if case.on_cpu else case.machine.torch.gpus
    if case.config.cache_tokens and (room := case.cache_tokens_with(cache_tokens=None)):
        # A little less, since free memory drifts.
        return Finding("problem", "fit", reason, _serve_with(case, "cache_tokens", room * 19 // 20))
    if case.config.vision and case.cache_tokens_with(vision=False):
        text = f"{reason}. It fits without its vision tower"
        return Finding("problem", "fit", text, _serve_with(case, "vision", "off"))
    if gpus and case.with_free_memory().cache_tokens():
        text = "it would fit, but other processes hold the GPU's memory: end them"
        command = "nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv"
        return Finding("problem", "fit", text, command)
    if case.with_free_memory(_PLENTY).cache_tokens():
        frees = [gpu.free for gpu in gpus[: case.config.gpus_per_replica]]
        free = size(sum(frees) or case.machine.free_memory)
        whose = "its" if case.config.tensor_parallel == 1 else "a rank's"
        taken = size(case.footprint.weight_bytes)
        reason = f"{whose} weights take {taken}, and {free} is free. {reason}"
    for count in range(1, len(gpus) + 1):
        if case.cache_tokens_with(tensor_parallel=count):
            text = f"{reason}. It fits on {count}{' GPUs' if count > 1 else ''}"
            return Finding("problem", "fit", text, _serve_with(case, "tensor_parallel", count))
        if case.cache_tokens_with(gpus_per_replica=count):
            text = f"{reason}. It fits on {count}{' GPUs, with exllamav2' if count > 1 else ''}"
            return Finding("problem", "fit", text, _serve_with(case, "gpus_per_replica", count))
    for scheme in ("int8", "int4") if gpus else ():
        if case.cache_tokens_with(quantize=scheme):
            text = f"{reason}. It fits if it is quantized to {scheme} as it loads"
            return Finding("problem", "fit", text, _serve_with(case, "quantize", scheme))
    return Finding("problem", "fit", reason)


def _serve_with(case: Case, setting: str, value: int | str) -> str:
    return f"{case.serve_command} --{setting.replace('_', '-')} {value}"
