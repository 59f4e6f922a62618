"""The engine process: one thread that owns the engine core, and talks to its replica by a socket.

Usage: python -m exserve.engine.worker SOCKET_FD PARENT_PID
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from exserve.engine.core import EngineCore
from exserve.engine.encoder_core import EncoderCore
from exserve.engine.protocol import (
    HEADER,
    AbortRequests,
    AddAdapter,
    AddRequests,
    EngineCoreOutputs,
    Failed,
    LoadModel,
    Message,
    Ready,
    RemoveAdapter,
    WarmingUp,
    frame,
)
from exserve.engine.stopwatch import startup
from exserve.errors import ModelLoadError

logger = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
MAX_READ_S = 0.05
_ADAPTER_POLL_S = 0.01
_STANDBY_S = 10
"""An engine that gets no model in this time stands by for one that sleeps."""
_MAX_RECV_BYTES = 2**20
_GPU_DRIVER = Path("/dev/nvidiactl")

Loader = Callable[[LoadModel], EngineCore | EncoderCore]


class Pipe:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._sending = threading.Lock()
        """The thread that watches the other ranks may send too."""
        self._frame = bytearray()
        """What has arrived of the next message."""

    def receive(self) -> Message:
        while self._num_missing():
            self._read_part()
        return self._take()

    def wait(self, timeout_s: float) -> bool:
        """Whether a message has begun to arrive by then."""
        return bool(self._frame or self._poller.poll(timeout_s * 1000))

    def messages(self, timeout_s: float) -> Iterator[Message]:
        """Those that have begun to arrive, after waiting up to `timeout_s` for the first.

        It stops after `MAX_READ_S`, even inside a message, so that a flood holds up no step.
        """
        if not self.wait(timeout_s):
            return
        deadline = time.monotonic() + MAX_READ_S
        while (left_s := deadline - time.monotonic()) > 0:
            if not self._poller.poll(left_s * 1000 if self._frame else 0):
                return
            self._read_part()
            if not self._num_missing():
                yield self._take()

    def send(self, message: Message) -> None:
        with self._sending:
            self._socket.sendall(frame(message))

    def _num_missing(self) -> int:
        """The bytes that the frame's header still lacks, or else its body."""
        size = HEADER.unpack_from(self._frame)[0] if len(self._frame) >= HEADER.size else 0
        return HEADER.size + size - len(self._frame)

    def _read_part(self) -> None:
        if not (piece := self._socket.recv(min(self._num_missing(), _MAX_RECV_BYTES))):
            raise ConnectionResetError("the replica has gone")
        self._frame += piece

    def _take(self) -> Message:
        whole, self._frame = self._frame, bytearray()
        message: Message = pickle.loads(memoryview(whole)[HEADER.size :])
        return message


def serve(pipe: Pipe, core: EngineCore | EncoderCore, heartbeat_s: float) -> None:
    reading: Future[Any] | None = None
    if isinstance(core, EngineCore):
        core.send_early = lambda outputs: pipe.send(EngineCoreOutputs(outputs, core.stats))
    while True:
        idle_s = _ADAPTER_POLL_S if reading else heartbeat_s
        for message in pipe.messages(idle_s if core.is_idle else 0):
            match message:
                case AddRequests(requests):
                    for request in requests:
                        core.add_request(request)
                case AbortRequests(request_ids):
                    for request_id in request_ids:
                        core.abort_request(request_id)
                case AddAdapter(number, adapter, slots) if isinstance(core, EngineCore):
                    reading = core.add_adapter(number, adapter, slots)
                case RemoveAdapter(number) if isinstance(core, EngineCore):
                    core.remove_adapter(number)
        adapter_error = None
        if reading and reading.done():
            error, reading = reading.exception(), None
            adapter_error = "" if error is None else str(error) or type(error).__name__
        pipe.send(EngineCoreOutputs(core.step(), core.stats, adapter_error))


def import_libraries() -> None:
    """Do all that needs neither the model nor GPU memory, so that a standby engine has it done."""
    gc.disable()  # Imports make many objects and little garbage.
    importlib.import_module("torch")
    with ThreadPoolExecutor(2) as pool:
        if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and _GPU_DRIVER.exists():
            # Starting the driver takes no GPU memory. torch would set the variable first too.
            os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")
            pool.submit(lambda: ctypes.CDLL("libcuda.so.1").cuInit(0))
            with contextlib.suppress(ImportError, AttributeError):
                # Before its first launch Triton hashes its own 400 MB, which needs no GIL.
                pool.submit(importlib.import_module("triton.runtime.cache").triton_key)
        for name in "configuration_utils", "modeling_rope_utils":
            importlib.import_module(f"transformers.{name}")
    gc.freeze()
    gc.enable()


def import_loader(
    on_warm_up: Callable[[], object] = lambda: None,
    on_failure: Callable[[str], object] = lambda reason: None,
) -> Loader:
    """`on_failure` hears why another rank is lost, just before this process ends."""
    import torch

    from exserve.engine.loading import choose_device, load_encoder_core, load_engine_core
    from exserve.engine.parallel.ranks import end_process

    def end(reason: str) -> None:
        with contextlib.suppress(ConnectionError):
            on_failure(reason)
        end_process(reason)

    def load(message: LoadModel) -> EngineCore | EncoderCore:
        checkpoint, config, draft = message.checkpoint, message.config, message.draft
        if message.num_threads:
            torch.set_num_threads(message.num_threads)
        choose_device(config)  # It starts CUDA, which is a phase of its own.
        startup.lap("device")
        if not checkpoint.architecture.kv_cache_specs:
            return load_encoder_core(checkpoint, config)
        return load_engine_core(
            checkpoint, config, message.vocabulary, draft, on_warm_up, message.adapters, end
        )

    return load


def run(pipe: Pipe, load: Loader) -> None:
    startup.lap("imports")
    message = pipe.receive()
    startup.lap("waiting")
    assert isinstance(message, LoadModel)
    try:
        core = load(message)
    except ModelLoadError as error:
        pipe.send(Failed(str(error)))
        return
    except Exception as error:
        logger.exception("The model failed to load")
        pipe.send(Failed(f"{type(error).__name__}: {error}".splitlines()[0]))
        return

    startup.lap("weights")
    logger.info("Loaded on %s, with %s, in %s", core.device_name, core.kernel_names, startup)
    gc.freeze()  # A full collection of torch's objects would stall every stream.
    limits = core.limits
    pipe.send(
        Ready(
            core.device_name,
            core.kernel_names,
            limits.context_len,
            limits.page_size,
            limits.num_pages,
            limits.max_batch_size,
            limits.num_host_pages,
            core.why_no_images if isinstance(core, EngineCore) else None,
        )
    )
    serve(pipe, core, heartbeat_s=min(1, message.config.stall_timeout_s / 4))


def die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, which works even if it is frozen."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        sys.exit()


def main(load: Loader | None = None) -> None:
    descriptor, parent_pid = map(int, sys.argv[1:])
    die_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The replica decides when its engine stops.
    logging.basicConfig(format="%(levelname)s %(asctime)s engine -- %(message)s")
    logger.setLevel(logging.INFO)
    with contextlib.suppress(ConnectionError):
        pipe = Pipe(descriptor)
        if load is None:  # It takes seconds, which the replica spends on loading the tokenizer.
            import_libraries()
            load = import_loader(
                lambda: pipe.send(WarmingUp()), lambda reason: pipe.send(Failed(reason))
            )
            startup.lap("imports")
            has_model = pipe.wait(_STANDBY_S)
            startup.lap("waiting")
            if not has_model:
                # A vision tower or transformers' modules would need most of what this imports.
                importlib.import_module("transformers.models.llama.configuration_llama")
        run(pipe, load)


if __name__ == "__main__":
    main()
