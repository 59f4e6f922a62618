"""The facts of this machine. exllamav2 is never imported: that would compile it, for minutes."""

import contextlib
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

_LIBRARIES = ("torch", "triton", "ray", "exllamav2", "flash-attn")
_TOOL_TIMEOUT_S = 30
_CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    free: int
    total: int


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    error: str | None = None
    """What nvidia-smi said instead of a version."""
    has_card: bool = False
    """Whether the PCI bus has an NVIDIA GPU, driver or not."""
    are_gpus_hidden: bool = False


@dataclass(frozen=True)
class Torch:
    cuda: str | None = None
    """The version of CUDA that it was built for."""
    targets: tuple[str, ...] = ()
    """The GPUs that it was built for, as `sm_90`; `compute_90` is for that one and all later."""
    gpus: tuple[Gpu, ...] = ()
    cuda_error: str | None = None


@dataclass(frozen=True)
class Tools:
    python: str
    pip: str
    """The command that installs into this Python."""
    c_compiler: str | None
    has_python_headers: bool
    nvcc: str | None
    """Its version."""
    has_exllama_extension: bool


@dataclass(frozen=True)
class Machine:
    python: str
    versions: Mapping[str, str]
    """Of the libraries that are installed."""
    driver: Driver
    torch: Torch
    tools: Tools
    free_memory: int
    total_memory: int
    is_container: bool = False
    import_errors: Mapping[str, str] = field(default_factory=dict)


def inspect_machine() -> Machine:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    errors = {
        name: error for name in versions if name != "exllamav2" and (error := _import_error(name))
    }
    memory = psutil.virtual_memory()  # With torch loaded, as in an engine.
    return Machine(
        python=sysconfig.get_python_version(),
        versions=versions,
        driver=inspect_driver(),
        torch=_inspect_torch() if "torch" in versions.keys() - errors else Torch(),
        tools=_inspect_tools(),
        free_memory=memory.available,
        total_memory=memory.total,
        is_container=any(map(Path.exists, _CONTAINER_MARKS)),
        import_errors=errors,
    )


def inspect_driver() -> Driver:
    answer = _run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    version = re.search(r"^\d+(\.\d+)+$", answer or "", re.MULTILINE)
    return Driver(
        version=version[0] if version else None,
        error=None if version or answer is None else _first_line(answer),
        has_card=any(map(_is_nvidia_gpu, Path("/sys/bus/pci/devices").glob("*"))),
        are_gpus_hidden=os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"),
    )


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS)


def _import_error(library: str) -> str | None:
    try:
        importlib.import_module(library.replace("-", "_"))
    except Exception as error:
        return _first_line(f"{type(error).__name__}: {error}")
    return None


def _inspect_torch() -> Torch:
    import torch

    if (cuda := torch.version.cuda) is None:
        return Torch()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
            gpus = tuple(
                Gpu(
                    torch.cuda.get_device_name(index),
                    torch.cuda.get_device_capability(index),
                    *torch.cuda.mem_get_info(index),
                )
                for index in range(torch.cuda.device_count())
            )
            return Torch(cuda, tuple(torch.cuda.get_arch_list()), gpus)
    except Exception as error:
        return Torch(cuda, cuda_error=_first_line(str(error)))


def _inspect_tools() -> Tools:
    python = shlex.quote(sys.executable)
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # As Triton looks.
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = _run(f"{toolkit}/bin/nvcc", "--version") or _run("nvcc", "--version") or ""
    return Tools(
        python=python,
        pip=f"{python} -m pip install" if find_spec("pip") else f"uv pip install -p {python}",
        c_compiler=next(filter(None, map(shutil.which, compilers)), None),
        has_python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        nvcc=next(iter(re.findall(r"release (\d+\.\d+)", nvcc)), None),
        has_exllama_extension=find_spec("exllamav2_ext") is not None,
    )


def _run(*command: str) -> str | None:
    """All that it prints, or `None` if there is no such program."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TOOL_TIMEOUT_S)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return f"no answer in {_TOOL_TIMEOUT_S} s"
    return (done.stdout + done.stderr).decode(errors="replace")


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0] or "no reason was given"
