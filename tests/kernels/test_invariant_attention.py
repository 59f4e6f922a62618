from dataclasses import replace

import pytest
import torch

from exserve.engine.scheduling.output import ScheduledRequest
from exserve.errors import ModelLoadError
from exserve.kernels import backend
from exserve.kernels.kv_quant import reference as cache_reference
from exserve.kernels.metadata import AttentionParams
from tests.kernels.batches import batch_of, noise
from tests.support.devices import HAS_GPU, relative_error

PAGE = 64
EDGE = 3584 if HAS_GPU else 384
"""Where one of the kernel's segments ends."""
FIRST, END = EDGE - 14, EDGE + 6
NUM_PAGES = EDGE // PAGE + 2

CASES = [
    pytest.param(6, 2, 48, None, None, id="plain"),
    pytest.param(8, 1, 64, 261, None, id="window, cap and sinks"),
    pytest.param(2, 1, 64, None, 4, id="quantized"),
    pytest.param(2, 1, 48, None, "latent", id="latent"),
    *([(32, 8, 128, None, None), (16, 2, 256, None, None), (32, 8, 128, None, 8)] * HAS_GPU),
    *([(16, 1, 576, None, "latent")] * HAS_GPU),
]


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window", "kind"), CASES)
@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.usefixtures("tensor_core_order")
def test_a_query_gets_the_same_bits_in_any_batch(
    kernels, heads, kv_heads, size, window, kind, device
):
    if kernels == "triton":
        pytest.importorskip("triton")
        ops, dtype = backend.triton_backend(), torch.float16
    else:
        ops, dtype, device = backend.Backend(), torch.float32, "cpu"
    cache = noise(2, NUM_PAGES, PAGE, kv_heads, size, device=device, dtype=dtype, seed=1)
    params, plain_ops, rank = AttentionParams(size**-0.5), backend.Backend(), ()
    if window:
        sinks = 3 + noise(heads, device=device, dtype=torch.float32, seed=2)
        params = AttentionParams(0.3, 3.0, window, sinks)
    if kind == "latent":
        cache, rank = cache[:1], (512 if size > 512 else 32,)
    elif kind:
        cache = cache_reference.quantize(cache.float(), cache.float().flip(-1), kind)
        ops, plain_ops = (backend.with_quantized_cache(o, kind, dtype) for o in (ops, plain_ops))
    ops = backend.with_invariant_attention(ops)
    queries = noise(END, heads, size, device=device, dtype=dtype)

    def attend(ops, spans, num_padding=0):
        """The output at each of the spans' positions. All rows are of one sequence."""
        table = tuple(reversed(range(NUM_PAGES)))
        rows = [ScheduledRequest(0, start, [0] * (end - start), (table,)) for start, end in spans]
        batch = batch_of(rows, PAGE, NUM_PAGES, device, num_padding)
        function = ops.attend_latent if rank else ops.attend
        output = function(queries[batch.positions], cache, batch, params, *rank)
        return zip([p for span in spans for p in range(*span)], output, strict=False)

    whole = dict(attend(ops, [(FIRST, END)]))
    assert max(relative_error(whole[p], x) for p, x in attend(plain_ops, [(FIRST, END)])) < 3e-3
    decodes = [(p, p + 1) for p in (EDGE - 1, EDGE, END - 1)]
    crowd = [(p, p + 1) for p in range(FIRST, END)] * 12 if HAS_GPU else decodes
    batches = [[decodes[1]], [*crowd, (0, 1), (FIRST + 3, EDGE + 1), (EDGE + 1, END), (0, 2)]]
    if kernels == "triton" and (HAS_GPU or size == 48):  # Enough that none of them is split.
        batches.append(crowd * (1 if HAS_GPU else 3))
    if HAS_GPU:
        batches += [[(EDGE - 500, END)], decodes]
    for spans in batches:
        for position, output in attend(ops, spans, num_padding=2 * (kernels == "triton")):
            assert position < FIRST or torch.equal(output, whole[position]), (position, spans)


def test_flash_attn_is_refused():
    with pytest.raises(ModelLoadError, match="set attention to auto"):
        backend.with_invariant_attention(replace(backend.Backend(), attention_name="flash-attn"))
