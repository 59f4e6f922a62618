"""A replica's LoRA adapters by name, which change while it serves."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import MERGE_IT, LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.frontend.engine_client import EngineCoreClient
from exserve.engine.frontend.model_files import check_takes_adapters
from exserve.engine.protocol import AddAdapter, RemoveAdapter
from exserve.errors import InvalidRequestError, ModelLoadError
from exserve.status import adapters_version

logger = logging.getLogger(__name__)


class AdapterRegistry:
    """The engine knows an adapter by a number that is never used again.

    So a replacement is another adapter, and the requests that began on the old one finish on it.
    """

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        engine: EngineCoreClient,
        adapters: Sequence[LoraAdapter],
        sources: Mapping[str, str],
    ) -> None:
        """adapters: those that the engine started with. sources: as the user's config has them."""
        self.by_name = {each.name: (n, each.digest) for n, each in enumerate(adapters, 1)}
        """The number and the digest of those in force. Other threads may read it."""
        self._text_only = {n for n, each in enumerate(adapters, 1) if each.changes_tower}
        self.errors: dict[str, str] = {}
        self.version = adapters_version(sources)
        self._config, self._checkpoint, self._engine = config, checkpoint, engine
        self._limits = LoraLimits.choose(checkpoint, config, adapters)
        self._default = config.defaults.get("adapter")
        self._sources, self._wanted = dict(sources), sources
        self._numbers = itertools.count(len(adapters) + 1)
        self._lock = asyncio.Lock()
        self._progress = asyncio.Event()
        self._answer: asyncio.Future[str] | None = None
        self._failure = ""

    async def update(self, sources: Mapping[str, str]) -> None:
        """Serve these from now on. One that cannot load goes to `errors`, and changes nothing."""
        self._wanted = sources
        async with self._lock:
            self.version, errors = "", {}
            for name in self._sources.keys() - sources.keys():
                if name == self._default:
                    errors[name] = f"cannot remove the adapter {name!r}, which is in defaults"
                else:
                    del self._sources[name]
                    self._engine.send(RemoveAdapter(self.by_name.pop(name)[0]))
            for name, source in sources.items():
                if self._sources.get(name) != source and (error := await self._add(name, source)):
                    errors[name] = error
                self._wake_requests()
            for error in errors.values():
                logger.error("Not changed: %s", error)
            self.version, self.errors = adapters_version(sources), errors
        self._wake_requests()

    def is_missing(self, name: object) -> bool:
        return isinstance(name, str) and name not in self.by_name and name in self._wanted

    async def wait_for(self, name: str | None) -> None:
        """A request may come for an adapter that is still being read."""
        while self.is_missing(name):
            if self._lock.locked():
                await self._progress.wait()
            elif name in self.errors:
                reason = f"{name!r} could not be loaded; the model's status says why"
                raise InvalidRequestError.of("adapter", reason)
            else:
                return

    def is_in_force(self, number: int) -> bool:
        return not number or any(number == each for each, _ in self.by_name.values())

    def check_takes_images(self, number: int) -> None:
        if number in self._text_only:
            reason = f"it adapts the vision tower too, so it takes only text; {MERGE_IT}"
            raise InvalidRequestError.of("adapter", reason)

    def on_read(self, error: str) -> None:
        """The engine's answer to `AddAdapter`."""
        if self._answer and not self._answer.done():
            self._answer.set_result(error)

    def close(self, reason: str) -> None:
        self._failure = reason
        self.on_read(reason)

    def _wake_requests(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _add(self, name: str, source: str) -> str:
        """Returns why it could not be added, or else nothing."""
        try:
            adapter, slots = await asyncio.to_thread(self._open, name, source)
        except ModelLoadError as error:
            return str(error)
        except Exception as error:
            logger.exception("Could not read the adapter %r.", name)
            return f"cannot load the adapter {name!r}: {error!r}"
        number, self._answer = next(self._numbers), asyncio.get_running_loop().create_future()
        self._engine.send(AddAdapter(number, adapter, slots))
        if reason := self._failure or await self._answer:
            self._engine.send(RemoveAdapter(number))
            return reason
        self._limits = slots or self._limits
        if adapter.changes_tower:
            self._text_only.add(number)
        if name in self.by_name:
            self._engine.send(RemoveAdapter(self.by_name[name][0]))
        self.by_name[name], self._sources[name] = (number, adapter.digest), source
        return ""

    def _open(self, name: str, source: str) -> tuple[LoraAdapter, LoraLimits | None]:
        """With the larger slots that it needs, if any. Requests may still use the present ones."""
        checkpoint = self._checkpoint
        config = self._config.model_copy(update={"adapters": {**self._wanted, name: source}})
        check_takes_adapters(config, checkpoint)
        if checkpoint.architecture.decoder is None:
            reason = f"it needs the native runner, which lacks this architecture; {MERGE_IT}"
            raise ModelLoadError(f"cannot load the adapter {name!r}: {reason}")
        adapter = LoraAdapter.open(name, source, checkpoint)
        if self._limits.fits(adapter):
            return adapter, None
        return adapter, self._limits | LoraLimits.choose(checkpoint, config, [adapter])
