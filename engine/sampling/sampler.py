"""The sampler: logits processors, filters, the sampling kernel and logprobs, all on the device.

It keeps no state. All that decides a token is in its `SamplingMetadata`, and its Gumbel noise is a
hash of seed and position, so another replica or a speculative step samples the same token.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from exserve.engine.runners.base import SamplerOutput, SamplingMetadata
from exserve.engine.runners.cuda_graphs import GraphPool
from exserve.engine.runners.transfer import download, upload
from exserve.engine.sampling.filters import apply_filters, apply_filters_alone, rows_to_filter
from exserve.engine.sampling.params import MIN_TEMPERATURE, SamplingParams
from exserve.engine.sampling.penalties import process_logits
from exserve.engine.types import TokenLogprobs
from exserve.kernels import reference
from exserve.kernels.backend import ApplyMasks

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold."""
MAX_LOGPROB_ROWS = 256
"""Prompt logprobs run the head in slices: 4,096 rows of a 128k vocabulary would take 2 GB."""

_PLAIN, _GREEDY = SamplingParams(), SamplingParams(temperature=0)
_ROW_BYTES = 24
"""Four settings in fp32, and a noise key."""

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


class SamplerGraph:
    """The upload, the kernel and the download as one replay, over logits that never move.

    Its host buffers never move either, so one replay must be read before the next is launched.
    """

    def __init__(self, logits: Tensor, kernel: Kernel, out: Tensor, pool: GraphPool) -> None:
        num_rows, is_pinned = len(logits), logits.is_cuda
        inputs = torch.zeros(num_rows * _ROW_BYTES, dtype=torch.uint8, pin_memory=is_pinned)
        self._settings, self._keys = (each.numpy() for each in _split_inputs(inputs))
        self._host_ids = torch.zeros(num_rows, dtype=torch.int32, pin_memory=is_pinned)
        self._token_ids = out[:num_rows]

        def launch() -> None:
            uploaded = inputs.to(logits.device, non_blocking=True)
            self._token_ids.copy_(kernel(logits, *_split_inputs(uploaded)))
            self._host_ids.copy_(self._token_ids, non_blocking=True)

        self._replay, _ = pool.capture(launch)

    def replay(
        self, settings: NDArray[np.float32], keys: NDArray[np.int64]
    ) -> tuple[Tensor, Tensor]:
        """The first rows' tokens, on the device and on the host. Any other rows are greedy."""
        count = len(keys)
        self._settings[:count], self._settings[count:], self._keys[:count] = settings, 0, keys
        self._replay()
        return self._token_ids, self._host_ids


class PendingSamples:
    """Launches sampling when it is made. The tokens can be read after the step's wait."""

    def __init__(
        self,
        logits: Tensor,
        metadata: Sequence[SamplingMetadata],
        kernel: Kernel,
        out: Tensor | None = None,
        graph: SamplerGraph | None = None,
        *,
        apply_masks: ApplyMasks = reference.apply_masks,
        is_invariant: bool = False,
    ) -> None:
        """The tokens also go to the start of `out`. `graph` is over these logits and `out`."""
        self._count = count = len(metadata)
        if metadata[-1].row != count - 1:
            graph = None
        logits = _select(logits, [request.row for request in metadata])
        samplings, keys = [request.sampling for request in metadata], _noise_keys(metadata)
        filtered = rows_to_filter(samplings, keys)
        # The kernel orders its sums by the logits' dtype, which one row's penalty would change.
        copy = is_invariant or bool(filtered)
        processed = process_logits(logits, metadata, apply_masks, copy=copy)
        if filtered:
            (apply_filters_alone if is_invariant else apply_filters)(processed, filtered)
            for index, sampling in filtered.items():
                samplings[index] = _GREEDY if sampling.is_greedy else _PLAIN
        settings = kernel_settings(samplings)
        if graph and processed is logits:
            self._token_ids, self._host_ids = graph.replay(settings, keys)
        else:
            inputs = np.concatenate([settings.ravel().view(np.uint8), keys.view(np.uint8)])
            self._token_ids = kernel(processed, *_split_inputs(upload(inputs, logits.device)))
            self._host_ids = download(self._token_ids)
            if out is not None:
                out[:count] = self._token_ids

        self._nums_top = {
            index: request.num_top_logprobs
            for index, request in enumerate(metadata)
            if request.num_top_logprobs is not None
        }
        self._logprobs = None
        if rows := list(self._nums_top):
            self._logprobs = PendingLogprobs(
                _select(logits, rows),
                _select(self._token_ids, rows),
                max(self._nums_top.values()),
                is_invariant,
            )

    def read(self) -> list[SamplerOutput | None]:
        logprobs = self._logprobs.read(self._nums_top.values()) if self._logprobs else []
        by_index = {index: (entry,) for index, entry in zip(self._nums_top, logprobs, strict=True)}
        return [
            SamplerOutput((token_id,), by_index.get(index, ())) if token_id >= 0 else None
            for index, token_id in enumerate(self._host_ids.tolist()[: self._count])
        ]


class PendingLogprobs:
    """The logprobs of given tokens and of the likeliest ones, to be read after the same wait."""

    def __init__(
        self, logits: Tensor, token_ids: Tensor, num_top: int, is_invariant: bool = False
    ) -> None:
        num_top = min(num_top, vocab_size := logits.shape[1])
        if is_invariant:  # On a GPU, torch orders a row's sum by how the row is aligned.
            logits = functional.pad(logits, (0, -vocab_size % 16), value=-torch.inf)
        logprobs = logits.float().log_softmax(-1).nan_to_num_(LOWEST_LOGPROB, None, LOWEST_LOGPROB)
        ranked = _without_ties(logprobs[:, :vocab_size]) if is_invariant and num_top else logprobs
        top = ranked.topk(num_top).indices
        chosen = logprobs.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]
        self._tensors = [download(tensor) for tensor in (chosen, top, logprobs.gather(1, top))]

    def read(self, nums_top: Iterable[int] | None = None) -> list[TokenLogprobs]:
        """Each row's logprobs; with `nums_top`, each with no more alternatives than its number."""
        chosen, top_ids, top_logprobs = (tensor.tolist() for tensor in self._tensors)
        counts = [None] * len(chosen) if nums_top is None else nums_top
        return [
            TokenLogprobs(logprob, tuple(zip(ids[:count], logprobs[:count], strict=True)))
            for logprob, ids, logprobs, count in zip(
                chosen, top_ids, top_logprobs, counts, strict=True
            )
        ]


def _without_ties(logprobs: Tensor) -> Tensor:
    """int64 in the same order, where of equal logprobs the lowest id is the greatest.

    Which of them `topk` takes depends on the number of rows, and on how many it is asked for.
    """
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    return logprobs.abs().view(torch.int32).long().mul_(-(2**32)).sub_(ids)


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    """The given rows, which are in ascending order."""
    if rows[-1] == len(rows) - 1:
        return tensor if len(rows) == tensor.shape[0] else tensor[: len(rows)]
    return tensor[upload(np.array(rows), tensor.device)]


def _split_inputs(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The settings and the keys in one upload's bytes. Both stay aligned to 16, as Triton likes."""
    settings, keys = inputs.tensor_split([inputs.shape[0] // _ROW_BYTES * 16])
    return settings.view(torch.float32).view(-1, 4), keys.view(torch.int64)


def kernel_settings(samplings: Sequence[SamplingParams]) -> NDArray[np.float32]:
    packed = bytearray().join([each.kernel_settings for each in samplings])
    settings = np.frombuffer(packed, np.float32).reshape(-1, 4)
    settings[settings[:, 0] < MIN_TEMPERATURE, 0] = 0
    return settings


def _noise_keys(metadata: Sequence[SamplingMetadata]) -> NDArray[np.int64]:
    seeds = np.array([request.sampling.seed for request in metadata], np.uint64)
    return noise_keys(seeds, np.array([len(request.token_ids) for request in metadata], np.uint64))


def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.int64]:
    """A noise key from seed and position, by SplitMix64. The row and the step never enter it."""
    x = seeds + positions * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    keys: NDArray[np.int64] = (x ^ (x >> 31)).view(np.int64)
    return keys
