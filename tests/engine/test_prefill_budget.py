"""The token budget of one step, for any sizes."""

import random

from exserve.engine.scheduling.prefill_budget import PrefillBudget


def test_a_step_keeps_within_chunk_size_and_every_prompt_moves_on():
    rng = random.Random(0)
    for _ in range(5000):
        chunk_size, batch_size = rng.randint(1, 2 ** rng.randint(1, 15)), rng.randint(1, 256)
        num_decodes = rng.randint(0, batch_size)
        budget = PrefillBudget(chunk_size, num_decodes, rng.randint(0, num_decodes), batch_size)
        chunks = []
        for length in rng.choices(range(2, 2 ** rng.randint(2, 16)), k=4):
            chunks.append(budget.chunk_of(length, length + rng.choice([0, 5000])))
            budget.spend(chunks[-1])
            assert 1 <= chunks[-1] <= length
        assert sum(each for each in chunks if each > 1) <= chunk_size
