"""The KV cache's memory on the devices, laid out from the layers' specs.

A device's memory is `[layers in a group, pages, words]`. Every page has the same size and belongs
to one cache group at a time, so the groups' layers are different views of the same memory. A group
whose kernels want smaller pages fits several *kernel pages* into each.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exserve.engine.kv_cache.spec import CacheGroup, KVCacheSpec, group_layers
from exserve.kernels.backend import Backend

_WORD = torch.int16
_LEAST_FILL = 0.85
"""Pages are enlarged until every group of tokens fills this much of one."""


class LayerCache(NamedTuple):
    pages: Tensor
    """`[planes, kernel pages, tokens, ...]`, or for a state `[pages, ...]`."""
    group: int
    """Whose page table says which of them a sequence holds."""


class KernelPages(NamedTuple):
    """Where a group's kernel pages lie: in each page, a run of them for each plane in turn."""

    num_tokens: int
    num_per_page: int
    words: int
    page_words: int

    def of(self, pages: NDArray[np.int32]) -> NDArray[np.integer]:
        """A table of pages, `[rows, n]`, as a table of kernel pages."""
        return (self.firsts(pages)[..., None] + np.arange(self.num_per_page)).reshape(
            len(pages), -1
        )

    def firsts(self, pages: NDArray[np.int32]) -> NDArray[np.integer]:
        """Each page's first kernel page."""
        return -(-pages.astype(np.int64) * self.page_words // self.words)


class KVCacheLayout:
    """Sizes only, so `doctor` can use it too."""

    def __init__(
        self,
        specs: Sequence[KVCacheSpec],
        devices: Sequence[torch.device],
        backend: Backend,
        dtype: torch.dtype,
    ) -> None:
        """specs and devices: one for each layer that has a cache."""
        group_specs, groups = group_layers(specs)
        self._metas = [spec.meta_page(backend, dtype) for spec in group_specs]
        of_tokens = [m for m, s in zip(self._metas, group_specs, strict=True) if s.is_per_token]
        self._page_words = _page_words(of_tokens, max(map(_words, self._metas)))
        self.kernel_pages = [
            _kernel_pages(meta, self._page_words) if spec.is_per_token else None
            for spec, meta in zip(group_specs, self._metas, strict=True)
        ]
        sizes = [each.num_tokens * each.num_per_page if each else 0 for each in self.kernel_pages]
        self.groups = tuple(
            CacheGroup(spec, size or max(sizes))
            for spec, size in zip(group_specs, sizes, strict=True)
        )
        self._places: list[tuple[torch.device, int, int]] = []
        """Each layer's device, its group, and its index among that group's layers there."""
        seen = Counter[tuple[torch.device, int]]()
        self._depths: dict[torch.device, int] = {}
        for device, group in zip(devices, groups, strict=True):
            self._places.append((device, group, seen[device, group]))
            seen[device, group] += 1
            self._depths[device] = max(self._depths.get(device, 0), seen[device, group])

    @property
    def page_bytes(self) -> dict[torch.device, int]:
        layer_bytes = self._page_words * _WORD.itemsize
        return {device: depth * layer_bytes for device, depth in self._depths.items()}

    def allocate(self, num_pages: int, num_scratch_pages: int = 0) -> "KVCache":
        """Scratch pages come last. The layers have them, and nothing copies or swaps them."""
        total = num_pages + num_scratch_pages
        memory = {
            device: torch.empty(depth, total, self._page_words, dtype=_WORD, device=device)
            for device, depth in self._depths.items()
        }
        layers = [
            LayerCache(self._view(memory[device][index], group), group)
            for device, group, index in self._places
        ]
        return KVCache({device: each[:, :num_pages] for device, each in memory.items()}, layers)

    def _view(self, pages: Tensor, group: int) -> Tensor:
        meta, kernel_pages = self._metas[group], self.kernel_pages[group]
        if kernel_pages is None:
            return pages[:, : _words(meta)].view(meta.dtype).view(len(pages), *meta.shape)
        flat, run = pages.flatten().view(meta.dtype), kernel_pages.num_per_page
        # The planes overlap, each offset by a run, so that one index finds a kernel page in all.
        length = len(flat) // meta.stride(0) - (len(meta) - 1) * run
        strides = (run * meta.stride(0), *meta.stride())
        return flat.as_strided((len(meta), length, *meta.shape[1:]), strides)


class KVCache(NamedTuple):
    memory: dict[torch.device, Tensor]
    layers: list[LayerCache]

    def copy_page(self, source: int, target: int) -> None:
        for memory in self.memory.values() if source != target else ():
            memory[:, target] = memory[:, source]


def _words(meta: Tensor) -> int:
    return meta.nbytes // _WORD.itemsize


def _kernel_pages(meta: Tensor, page_words: int) -> KernelPages:
    words = _words(meta[0])
    # Where a page does not begin on a kernel page's boundary, one may be lost.
    num_whole = page_words // words - (page_words % words > 0)
    return KernelPages(meta.shape[1], num_whole // len(meta), words, page_words)


def _page_words(metas: Sequence[Tensor], least_words: int) -> int:
    unit = max(map(_words, metas))
    return next(
        words
        for words in count(least_words + -least_words % unit, unit)
        if all(
            _kernel_pages(meta, words).num_per_page * _words(meta) >= _LEAST_FILL * words
            for meta in metas
        )
    )
