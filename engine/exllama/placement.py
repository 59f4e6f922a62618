"""Which GPU holds which layers."""

from collections.abc import Sequence
from itertools import pairwise

from exserve.errors import ModelLoadError


def split_layers(num_layers: int, rooms: Sequence[float]) -> list[range]:
    """A run of at least one layer for each device, in proportion to the bytes that it has left.

    A layer's weights and its part of the cache stay together, so all devices fill up at once.
    """
    if num_layers < len(rooms):
        raise ModelLoadError(f"The model has only {num_layers} layers: lower gpus_per_replica")
    counts = [1] * len(rooms)
    for _ in range(num_layers - len(rooms)):
        counts[max(range(len(rooms)), key=lambda index: rooms[index] / (counts[index] + 1))] += 1
    bounds = (sum(counts[:index]) for index in range(len(rooms) + 1))
    return [range(*pair) for pair in pairwise(bounds)]
