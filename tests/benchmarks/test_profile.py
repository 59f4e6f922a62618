from benchmarks.profiling import attribution
from benchmarks.profiling.attribution import KernelSpan, attribute
from benchmarks.profiling.report import Profile
from benchmarks.profiling.steps import Step

STEP = [
    KernelSpan("Memcpy HtoD (Pinned -> Device)", 0, 1),
    KernelSpan("_add_rms_norm", 3, 4),
    KernelSpan("_gemm", 3.5, 10),
    KernelSpan("_decode", 4, 11),
    KernelSpan("_merge", 5, 12),
    KernelSpan("prefill", 6, 13),
    KernelSpan("_dequantize", 13, 14),
    KernelSpan("_fp8_expand", 13, 15),
    KernelSpan("nvjet_sm90_hsh_256x128", 15, 22),
    KernelSpan("_add_rms_norm", 16, 23),
    KernelSpan("_gemm", 22, 27),
    KernelSpan("void at::native::reduce_kernel", 27, 28),
    KernelSpan("_sample", 28, 30),
]


def test_overlapping_kernels_share_the_time_and_gaps_count_apart():
    later = [KernelSpan(name, start + 34, end + 34) for name, start, end in STEP]
    times = attribute(reversed(STEP + later), num_steps=2)
    assert {kind: sum(kernels.values()) for kind, kernels in times.items()} == {
        attribution.MATMULS: 6 + 7,
        attribution.HEAD: 4,
        attribution.ATTENTION: 3,
        attribution.SMALL: 1 + 1,
        attribution.EXPANSION: 2,
        attribution.SAMPLING: 1 + 1 + 2,
        attribution.IDLE: 2 + 4 / 2,
    }


def test_the_table_gives_each_kind_its_share():
    step = Step(1, 576, 0.029, 0.001, attribute(STEP, num_steps=1000))
    table = Profile("model", {}, 4 * 10**9, 5 * 10**9, {"1 stream": step}).markdown()
    assert "| Attention | 3.00 ms (10%) |" in table
    assert "| Total, under the profiler | 30.00 ms |" in table
    assert "1.250 times" in table
