"""Where CUDA C++ cannot be compiled, Hopper runs Triton's kernels."""

import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from exserve.kernels.hopper import nvrtc


@pytest.mark.parametrize(
    ("major", "torch_cuda", "expected"),
    [(13, "13.0", True), (14, "14.1", True), (12, "12.8", False), (13, "12.8", False)],
)
def test_nvrtc_must_be_recent_and_match_torch(major, torch_cuda, expected, monkeypatch, caplog):
    bindings = SimpleNamespace(nvrtc=SimpleNamespace(nvrtcVersion=lambda: (0, major, 0)))
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    assert nvrtc.can_compile.__wrapped__() == expected
    assert ("built for CUDA 12.8" in caplog.text) != expected


def test_missing_bindings_leave_hopper_to_triton(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "is_hopper", lambda: True)
    monkeypatch.setattr(nvrtc, "can_compile", nvrtc.can_compile.__wrapped__)
    assert not nvrtc.runs_on(SimpleNamespace(is_cuda=True))
    assert "cuda-bindings" in caplog.text


def test_machine_code_is_cached_for_one_version_of_the_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    outputs, cubins = iter([b"first", b"second"]), []
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: (next(outputs), ""))
    for minor in 0, 5, 0:
        compiler = SimpleNamespace(nvrtcVersion=lambda minor=minor: (0, 13, minor))
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(nvrtc=compiler))
        cubins.append(nvrtc._cached_cubin("rms_norm", {}))
    assert cubins == [b"first", b"second", b"first"]
