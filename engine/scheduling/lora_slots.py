"""Which LoRA adapters are on the device, and who waits for a slot."""

import itertools
from dataclasses import dataclass, field

from exserve.engine.scheduling.output import LoraLoad
from exserve.engine.scheduling.sequence import SequenceState


@dataclass
class _Slot:
    adapter: int = 0
    loaded: int | None = 0
    """What the device has been told to hold, unless that step failed."""
    users: set[SequenceState] = field(default_factory=set)
    is_draining: bool = False
    last_used: int = -1


class LoraSlots:
    """A sequence takes its slot at the head of the queue, and keeps it until it ends.

    If it gets none, it is parked outside the queue, where it holds up nobody. Parked adapters get
    slots first come, first served. For each of them one slot *drains*: it takes no new sequences,
    so a busy adapter cannot keep its slot for ever.
    """

    def __init__(self, num_slots: int, max_batch_size: int) -> None:
        self._slots = [_Slot() for _ in range(num_slots)]
        self._max_batch_size = max_batch_size
        self._parked: dict[int, dict[SequenceState, None]] = {}
        """By adapter, in the order of their turns. None is empty."""
        self._clock = itertools.count()

    @property
    def num_parked(self) -> int:
        return sum(map(len, self._parked.values()))

    def acquire(self, sequence: SequenceState) -> bool:
        """Whether it may run. If not, it is parked until `unpark` returns it."""
        if not (adapter := sequence.request.adapter):
            return True
        slot = self._slot_of(adapter)
        if slot and sequence in slot.users:
            return True
        if not (slot or self._parked):
            slot = self._idle_slot()
        if slot and not slot.is_draining:
            slot.adapter = adapter
            slot.users.add(sequence)
            return True
        self._parked.setdefault(adapter, {})[sequence] = None
        return False

    def is_parked(self, sequence: SequenceState) -> bool:
        return sequence in self._parked.get(sequence.request.adapter, ())

    def release(self, sequence: SequenceState) -> None:
        if not (adapter := sequence.request.adapter):
            return
        if self.is_parked(sequence):
            del self._parked[adapter][sequence]
            if not self._parked[adapter]:
                del self._parked[adapter]
        elif slot := self._slot_of(adapter):
            slot.users.discard(sequence)
            slot.last_used = next(self._clock)

    def unpark(self) -> list[SequenceState]:
        """Those that have a slot now. An adapter's go together, up to a batch of them."""
        granted: list[SequenceState] = []
        num_unserved = 0
        for adapter in list(self._parked):
            own = self._slot_of(adapter)
            if own and own.is_draining and num_unserved:
                continue
            if (slot := own or (None if num_unserved else self._idle_slot())) is None:
                num_unserved += 1
                continue
            waiting = iter(self._parked.pop(adapter))
            granted += (batch := list(itertools.islice(waiting, self._max_batch_size)))
            slot.adapter, slot.is_draining = adapter, False
            slot.users.update(batch)
            if rest := dict.fromkeys(waiting):
                self._parked[adapter] = rest
        # Those that drain already stay first, or none might ever become idle.
        order = sorted(self._slots, key=lambda slot: (not slot.is_draining, len(slot.users)))
        for index, slot in enumerate(order):
            slot.is_draining = index < num_unserved
        return granted

    def take_loads(self) -> tuple[LoraLoad, ...]:
        """What the next step must write, for the device to hold each adapter in just one slot."""
        loads = []
        for index, slot in enumerate(self._slots):
            if slot.loaded != slot.adapter:
                loads.append(LoraLoad(index, slot.adapter))
                slot.loaded = slot.adapter
        return tuple(loads)

    def forget(self, adapter: int) -> None:
        """It has no sequences, and will never have any."""
        if slot := self._slot_of(adapter):
            slot.adapter, slot.last_used = 0, -1

    def forget_loads(self) -> None:
        for slot in self._slots:
            slot.loaded = None

    def resize(self, num_slots: int) -> None:
        """The device has new slots, which are empty, and no fewer."""
        self._slots += [_Slot() for _ in range(num_slots - len(self._slots))]
        for slot in self._slots:
            slot.loaded = 0

    def _slot_of(self, adapter: int) -> _Slot | None:
        return next((slot for slot in self._slots if slot.adapter == adapter), None)

    def _idle_slot(self) -> _Slot | None:
        idle = (slot for slot in self._slots if not slot.users)
        return min(idle, key=lambda s: (s.adapter in self._parked, s.last_used), default=None)
