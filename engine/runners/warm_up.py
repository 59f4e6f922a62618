"""Running each size of step and each kind of draw once, so that no request waits for a compiler."""

from itertools import product

from exserve.engine.runners.base import Draw, Runner
from exserve.engine.sampling import Sampling
from exserve.engine.scheduling.plan import Plan, Row


def warm_up(runner: Runner) -> Runner:
    capacity = runner.capacity
    adjusted = Sampling(repetition_penalty=2, logit_bias=((0, 1.0),), top_k=5, tfs=0.9, typical=0.9)
    token_ids = [0] * min(capacity.chunk_size, capacity.context_len)
    pages = tuple(range(-(-len(token_ids) // capacity.page_size)))
    # The head sees any number of rows, from a batch or from a scored prompt.
    sizes = (1, 17, 33, 65, 129, 256)
    plans = [(Row(0, 0, [0], pages),) * min(size, capacity.max_batch_size) for size in sizes]
    plans += [(Row(0, 0, token_ids[:size], pages, token_ids[:size]),) for size in sizes]
    for rows in *plans, (Row(0, 0, token_ids, pages),):
        runner.forward(Plan(rows))
        for row, sampling in product({0, len(rows) - 1}, (Sampling(), adjusted)):
            runner.sample([Draw(row, sampling, [0], 1, num_top_logprobs=1)])()
    return runner
