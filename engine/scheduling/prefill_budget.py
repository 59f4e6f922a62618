"""The token budget of chunked prefill. Long chunks prefill fastest, but delay every decode."""

SHORT_STEP_TOKENS = 1024
"""Among many decodes a step shrinks to this, or to a quarter of `chunk_size` if that is less."""
LONG_STEP_TOKENS = 2048
"""The same for a prefill of more than this, which waits for the decodes in each of its steps."""
MAX_TAIL_FRACTION = 1 / 8
"""Its last step may be this much longer, since a few tokens cost more in a step of their own."""


class PrefillBudget:
    """The prompt tokens of one step."""

    def __init__(
        self, chunk_size: int, num_decodes: int = 0, num_earlier: int = 0, batch_size: int = 1
    ) -> None:
        """It shrinks with `num_earlier`, the decodes that began before the next prompt came."""
        num_parts = max(chunk_size // SHORT_STEP_TOKENS, 4)
        num_parts_left = max(num_parts - num_parts * num_earlier // batch_size, 1)
        self._size = _beside_decodes(chunk_size * num_parts_left // num_parts, num_decodes)
        self._long_size = _beside_decodes(min(chunk_size // 4, LONG_STEP_TOKENS), num_decodes)
        self._chunk_size = chunk_size
        self._num_spent = 0

    @property
    def is_spent(self) -> bool:
        return self._num_spent >= self._size

    @property
    def most_tokens(self) -> int:
        """For a block that cannot be cut, such as an image."""
        return self._chunk_size - self._num_spent

    def chunk_of(self, num_tokens: int, prefill_len: int) -> int:
        """How many of a sequence's uncomputed tokens it may have. That is at least one."""
        can_lengthen = not self._num_spent and self._size <= self._long_size
        if can_lengthen and prefill_len > self._long_size:
            is_last = num_tokens <= self._long_size * (1 + MAX_TAIL_FRACTION)
            return num_tokens if is_last else self._long_size
        return min(num_tokens, max(self._size - self._num_spent, 1))

    def spend(self, num_tokens: int) -> None:
        """For a row of this length. A decode is free."""
        if num_tokens > 1:
            self._num_spent += num_tokens


def _beside_decodes(step_size: int, num_decodes: int) -> int:
    """With the decodes, a step should be a round number of tokens, as the GEMMs' tiles are."""
    return max(step_size - num_decodes, step_size // 2, 1)
