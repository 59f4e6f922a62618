"""Compiling and launching CUDA C++. NVRTC and its bindings come with torch, so no toolkit does."""

import ctypes
import hashlib
import logging
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from exserve.kernels.triton_utils import is_hopper

MAX_SHARED_BYTES = 227 * 1024
"""For one thread block."""

MIN_CUDA_MAJOR = 13
"""No earlier compiler has been tried, and `setmaxnreg` hangs if one allots fewer registers."""

_FOLDER = Path(__file__).parent

logger = logging.getLogger(__name__)


def runs_on(tensor: Tensor) -> bool:
    return tensor.is_cuda and is_hopper() and can_compile()


@cache
def can_compile() -> bool:
    """The driver loads what an NVRTC of torch's own major version gives."""
    try:
        from cuda.bindings import nvrtc

        _, major, _ = nvrtc.nvrtcVersion()
        if major >= MIN_CUDA_MAJOR and str(torch.version.cuda).startswith(f"{major}."):
            return True
        reason = f"NVRTC is version {major}, and torch was built for CUDA {torch.version.cuda}"
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error)
    logger.warning(
        "Triton's kernels replace the faster CUDA ones, which need torch for CUDA %d or later, "
        "with its cuda-bindings and NVRTC: %s",
        MIN_CUDA_MAJOR,
        reason,
    )
    return False


class Kernel:
    """The function `NAME` of the file `NAME.cu`, with these macros, for launches by PDL."""

    deferred: ClassVar[dict[Hashable, Callable[[], object]] | None] = None
    """If set, it collects the compilations that launches need, and those launches are skipped."""

    def __init__(self, name: str, device: torch.device, **macros: int) -> None:
        from cuda.bindings import driver

        self._driver, self._name, self._device = driver, name, device
        self._compile = partial(_cached_cubin, name, macros)
        self._function = None
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs, config.numAttrs = [pdl], 1

    def launch(
        self, num_blocks: int, num_threads: int, shared_bytes: int, arguments: ctypes.Structure
    ) -> None:
        """The function takes one struct, and declares no shared memory of a fixed size."""
        if self._function is None:
            if self.deferred is not None:
                self.deferred[self] = self._compile
                return
            with torch.cuda.device(self._device):
                self._function = self._load()
        config = self._config
        config.gridDimX, config.blockDimX = num_blocks, num_threads
        config.sharedMemBytes = shared_bytes
        config.hStream = torch.cuda.current_stream().cuda_stream
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        checked(self._driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))

    def _load(self) -> Any:
        driver = self._driver
        module = checked(driver.cuModuleLoadData(self._compile()))
        function = checked(driver.cuModuleGetFunction(module, self._name.encode()))
        # With the least carve-out that it needs, no other kernel's block would fit beside its own.
        settings = {
            "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": MAX_SHARED_BYTES,
            "CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
        }
        for setting, value in settings.items():
            attribute = getattr(driver.CUfunction_attribute, setting)
            checked(driver.cuFuncSetAttribute(function, attribute, value))
        return function


kernel = cache(Kernel)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def compile_cubin(name: str, macros: dict[str, int], *more_options: str) -> tuple[bytes, str]:
    """The machine code, and the compiler's report of registers, spills and warnings."""
    from cuda.bindings import nvrtc

    options = [
        "-arch=sm_90a",
        "-std=c++20",
        "-default-device",
        "--ptxas-options=-v",
        f"-I{_FOLDER}",
        *more_options,
    ]
    options += [f"-D{macro}={int(value)}" for macro, value in macros.items()]
    source = (_FOLDER / f"{name}.cu").read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode().rstrip("\0")
        if status:
            raise RuntimeError(f"cannot compile {name}.cu with {macros}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cached_cubin(name: str, macros: dict[str, int]) -> bytes:
    """It is kept in Triton's cache, so the same setting moves both."""
    from cuda.bindings import nvrtc

    # This file has the compiler's options.
    files = [_FOLDER / f"{name}.cu", *sorted(_FOLDER.glob("*.cuh")), Path(__file__)]
    key = repr((macros, nvrtc.nvrtcVersion()[1:], [file.read_text() for file in files]))
    folder = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    file = f"{name}.cubin"
    path = folder.get_file(file) or folder.put(compile_cubin(name, macros)[0], file)
    return Path(path).read_bytes()


def checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any value."""
    if result[0]:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[-1]
