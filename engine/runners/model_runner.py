"""The model runner: it feeds a model the scheduler's steps, and samples from its logits."""

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.kv_cache.manager import KVCacheManager
from exserve.engine.kv_cache.storage import LayerCache
from exserve.engine.layers.base import ForwardBatch
from exserve.engine.models.base import Model
from exserve.engine.models.decoder import Decoder
from exserve.engine.parallel.collectives import ALONE, Group
from exserve.engine.runners.base import EngineLimits, Runner, RunnerOutput, SamplingMetadata
from exserve.engine.runners.cuda_graphs import CudaGraphs, graph_shapes
from exserve.engine.runners.host_cache import HostCache
from exserve.engine.runners.input_batch import BatchShape, InputBatch
from exserve.engine.runners.new_slots import NewSlots
from exserve.engine.runners.transfer import download, mark, upload
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.sampling.sampler import (
    MAX_LOGPROB_ROWS,
    PendingLogprobs,
    PendingSamples,
    SamplerGraph,
)
from exserve.engine.scheduling.output import PageCopy, ScheduledRequest, SchedulerOutput
from exserve.engine.stopwatch import startup

MAX_GRAPH_HEAD_ROWS = 32
"""Each graph keeps its own logits, and a larger step's launches hide behind the device's work."""
LONG_SIZES = (513, 1024, 2048, 4096, 8192)


class ModelRunner:
    @torch.inference_mode()
    def __init__(
        self, model: Model, limits: EngineLimits, vocab_size: int, group: Group = ALONE
    ) -> None:
        startup.lap("weights")
        self.limits = limits
        self._model, self._group = model, group
        self._plain_decoder = model if type(model) is Decoder else None
        """A decoder with a draft head needs every token's hidden state."""
        self._device = device = model.device
        self.vocab_size = vocab_size
        self.device_name = "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)
        backend = model.backend
        self.kernel_names = f"{backend.matmul_name} matmul, {backend.attention_name} attention"

        self._cache = model.cache_layout.allocate(limits.num_pages, limits.num_scratch_pages)
        self._host_cache = HostCache(self._cache, limits) if limits.num_host_pages else None
        self._inputs = InputBatch(limits, model.cache_layout.kernel_pages, device)
        shapes = graph_shapes(limits, backend.captures_prefills, limits.max_loras > 0)
        shapes = [shape for shape in shapes if model.wants_graph(shape.num_tokens)]
        self._graphs = CudaGraphs(self._graph_forward, self._inputs, shapes)
        self._sampler_graphs = {
            shape: self._capture_sampler(logits)
            for shape, (_, logits) in self._graphs.results.items()
            if logits is not None
        }
        self._wait: Callable[[], object] = lambda: None
        self._new_slots: NewSlots | None = None
        startup.lap("cache and graphs")

        # What `forward` leaves for `sample`.
        self._logits = torch.empty(0)
        self._sampler_graph: SamplerGraph | None = None
        self._prompt_logprobs: dict[int, list[PendingLogprobs]] = {}
        self._hidden_states: dict[int, Tensor] = {}

    @property
    def model(self) -> Model:
        return self._model

    @property
    def cache(self) -> Sequence[LayerCache]:
        return self._cache.layers

    @property
    def sampled_ids(self) -> Tensor:
        """What the next step's ids of `~i` stand for. A draft head reads and replaces them."""
        return self._inputs.sampled_ids

    @property
    def nums_accepted(self) -> Tensor:
        """Where a draft head leaves the outcome of `UnverifiedDrafts`."""
        return self._inputs.nums_accepted

    @torch.inference_mode()
    def forward(self, scheduled: SchedulerOutput) -> None:
        if self._host_cache:
            self._host_cache.launch(scheduled)
        else:
            for source, target in scheduled.copies:
                self._cache.copy_page(source, target)
        for slot, number in scheduled.lora_loads:
            assert self._model.loras
            self._model.loras.load(slot, number)

        rows = scheduled.rows
        starts = list(accumulate((len(row.token_ids) for row in rows), initial=0))
        embeddings = [
            (start + offset, upload(vectors, self._device))
            for row, start in zip(rows, starts, strict=False)
            for offset, vectors in row.embeddings
        ]
        shape = None if embeddings else self._graphs.fit(BatchShape.of(rows))
        if self.limits.overlaps:  # Only rank 0 samples, and the host has not seen its latest ids.
            self._group.broadcast(self._inputs.sampled_ids)
        batch = self._inputs.write(rows, shape)
        if self._host_cache:
            self._host_cache.launch_queued()
        metadata, last_hidden, logits = batch.groups[0], None, None
        last: Tensor | slice = slice(len(rows))
        if metadata.num_prefills:
            last = metadata.cu_seqlens_q[1 : len(rows) + 1] - 1
        needs_all = embeddings or any(row.prompt_logprob_ids for row in rows)
        if shape:
            hidden, logits = self._graphs.replay(shape)
        elif self._plain_decoder and isinstance(last, Tensor) and not needs_all:
            hidden = last_hidden = self._plain_decoder.forward_for(last, batch, self._cache.layers)
        else:
            hidden = self._model(batch, self._cache.layers, embeddings)
        if last_hidden is None:
            last_hidden = hidden[last]
        if logits is None:
            adapters = None if batch.adapters is None else batch.adapters[last]
            logits = self._head(last_hidden, adapters)
        self._logits = logits
        self._sampler_graph = self._sampler_graphs.get(shape) if shape else None

        self._prompt_logprobs = {
            index: self._score_prompt(row, hidden[starts[index] :])
            for index, row in enumerate(rows)
            if row.prompt_logprob_ids
        }
        self._hidden_states = {
            index: download(self._model.hidden_states(last_hidden[index, None])[0].float())
            for index, row in enumerate(rows)
            if row.wants_hidden_state
        }

    @torch.inference_mode()
    def sample(self, samples: Sequence[SamplingMetadata]) -> Callable[[], RunnerOutput]:
        pending, prompt_logprobs, hidden_states = None, self._prompt_logprobs, self._hidden_states
        if samples:
            if self._sampler_graph:
                self._wait()  # It would overwrite the last step's tokens, if those are unread.
            backend, out = self._model.backend, self._inputs.sampled_ids
            pending = PendingSamples(
                self._logits,
                samples,
                backend.sample,
                out,
                self._sampler_graph,
                apply_masks=backend.apply_masks,
                is_invariant=backend.is_deterministic,
            )
        # `wait` must not hold the runner, whose memory would then be freed only by a collection.
        wait_for_device, host_cache = mark(self._device), self._host_cache

        @cache
        def wait() -> RunnerOutput:
            wait_for_device()
            return RunnerOutput(
                pending.read() if pending else [],
                {
                    index: [logprobs for piece in pieces for logprobs in piece.read()]
                    for index, pieces in prompt_logprobs.items()
                },
                {index: state.numpy() for index, state in hidden_states.items()},
                host_cache.poll() if host_cache else (),
            )

        self._wait = wait
        return wait

    def add_adapter(self, number: int, adapter: LoraAdapter) -> Future[Any]:
        assert self._model.loras
        return self._model.loras.add(number, adapter)

    def remove_adapter(self, number: int) -> None:
        assert self._model.loras
        self._model.loras.remove(number)

    @torch.inference_mode()
    def resize_slots(self, limits: LoraLimits) -> Future[bool]:
        assert self._model.loras
        if self._new_slots is None:
            steps = self._adapter_shapes(), self._launch_padding, self._capture
            self._new_slots = NewSlots(self._model.loras, limits, *steps, self._group.size > 1)
        return self._new_slots.advance()

    def end_resizing(self, has_succeeded: bool) -> None:
        new_slots, self._new_slots = self._new_slots, None
        if new_slots:
            new_slots.end(has_succeeded)

    def check_device(self) -> None:
        for device in self._cache.memory:
            mark(device)()

    def _adapter_shapes(self) -> list[BatchShape]:
        """Those that between them launch every kernel of a step with adapters, on a GPU."""
        limits, backend = self.limits, self._model.backend
        shapes = graph_shapes(limits, backend.captures_prefills) if backend.is_async else []
        if shapes and backend.captures_prefills:
            long = (BatchShape(size, 1, 0, 1) for size in LONG_SIZES if size <= limits.chunk_size)
            shapes += long
        return [shape._replace(has_adapters=True) for shape in shapes]

    def _launch_padding(self, shape: BatchShape) -> None:
        self._graph_forward(self._inputs.write([], shape))

    def _capture(self, shape: BatchShape) -> Callable[[], None] | None:
        """For a shape that has a graph without adapters. Returns what puts the new one to use."""
        if shape._replace(has_adapters=False) not in self._graphs.results:
            return None
        _, (_, logits) = graph = self._graphs.capture(self._graph_forward, shape)
        sampler = {} if logits is None else {shape: self._capture_sampler(logits)}

        def add() -> None:
            self._graphs.add(shape, *graph)
            self._sampler_graphs |= sampler

        return add

    def _capture_sampler(self, logits: Tensor) -> SamplerGraph:
        """It samples once, and the next step may need the ids that this overwrites."""
        ids, before = self.sampled_ids, self.sampled_ids.clone()
        try:
            return SamplerGraph(logits, self._model.backend.sample, ids, self._graphs.pool)
        finally:
            ids.copy_(before)

    def _graph_forward(self, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """Hidden states, and the logits of a few decodes. Other libraries' heads may sync."""
        hidden = self._model(batch, self._cache.layers)
        is_decode = not batch.groups[0].num_prefills
        if is_decode and len(hidden) <= MAX_GRAPH_HEAD_ROWS and isinstance(self._model, Decoder):
            return hidden, self._head(hidden, batch.adapters)
        return hidden, None

    def _head(self, hidden: Tensor, adapters: Tensor | None) -> Tensor:
        """Logits of the real tokens: the head's padding rows are never sampled."""
        return self._model.logits(hidden, adapters)[:, : self.vocab_size]

    def _score_prompt(self, row: ScheduledRequest, hidden: Tensor) -> list[PendingLogprobs]:
        token_ids = upload(np.array(row.prompt_logprob_ids), self._device)
        adapters = torch.full_like(token_ids, row.adapter, dtype=torch.int32)
        parts = hidden[: len(token_ids)], adapters, token_ids
        is_invariant = self._model.backend.is_deterministic
        return [
            PendingLogprobs(
                self._head(states, own if row.adapter else None),
                ids,
                row.num_top_logprobs,
                is_invariant,
            )
            for states, own, ids in zip(
                *(each.split(MAX_LOGPROB_ROWS) for each in parts), strict=True
            )
        ]


def warm_up(runner: ModelRunner) -> Runner:
    """Compile the kernels that no CUDA graph holds, so that no request waits for one."""
    limits = runner.limits
    masked = SamplingParams(allowed=b"\xff" * -(-runner.vocab_size // 8))
    adjusted = replace(
        masked, repetition_penalty=2, logit_bias=((0, 1.0),), top_k=5, tfs=0.9, typical=0.9
    )
    longest = min(limits.chunk_size, limits.context_len)
    cache = KVCacheManager(limits.cache_groups, limits.num_pages, limits.chunk_size)
    tables = cache.new_page_tables(b"")
    cache.admit(tables, array("i"), longest)

    def row_of(num_tokens: int) -> ScheduledRequest:
        entries = tuple(table.entries(0, num_tokens) for table in tables)
        return ScheduledRequest(0, 0, [0] * num_tokens, entries)

    def rows_of(num_tokens: int) -> tuple[ScheduledRequest, ...]:
        num_whole, rest = divmod(num_tokens, longest)
        rows = tuple(row_of(size) for size in (rest, *[longest] * num_whole) if size)
        return rows[-limits.max_batch_size :]

    # The head sees any number of rows, from a batch or from a scored prompt.
    sizes = (1, 5, 17, 33, 65, 129, 256)
    steps = [(row_of(1),) * min(size, limits.max_batch_size) for size in sizes]
    prompts = (row_of(min(size, longest)) for size in sizes)
    steps += [(row._replace(prompt_logprob_ids=row.token_ids),) for row in prompts]
    # Long steps have kernels of their own, also where the context is shorter than they are.
    # Scored, all their tokens reach the last block.
    long_sizes = [size for size in LONG_SIZES if size <= limits.chunk_size]
    for adapter, size in product((0, 1) if limits.max_loras else (0,), long_sizes):
        # The adapter is in no slot, which changes no launch.
        own = (row._replace(adapter=adapter, prompt_logprob_ids=[0]) for row in rows_of(size))
        steps.append(tuple(own))
    # CUDA loads a kernel at its first launch, which waits for the whole device.
    for size in range(MAX_GRAPH_HEAD_ROWS + 8, min(limits.max_batch_size, max(sizes)), 8):
        runner.forward(SchedulerOutput((row_of(1),) * size))  # cuBLAS has many for a plain head.
    swaps = (PageCopy(0, limits.num_pages), PageCopy(limits.num_pages, 0))
    for rows in *steps, rows_of(limits.chunk_size):
        runner.forward(SchedulerOutput(rows, swaps if limits.num_host_pages else ()))
        for row, sampling in product({0, len(rows) - 1}, (SamplingParams(), masked, adjusted)):
            runner.sample([SamplingMetadata(row, sampling, [0], 1, num_top_logprobs=1)])()
    startup.lap("warm-up")
    return runner
