"""The settings of sliding windows, in every spelling that configs use."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from exserve.engine.checkpoint.architecture import Sliding
from exserve.engine.checkpoint.rope import Rope
from exserve.engine.checkpoint.settings import Settings, unsupported
from exserve.errors import ModelLoadError

_MAX_LAYERS = 10_000


class WindowSettings(Settings):
    sliding_window: int | None = None
    use_sliding_window: bool = True
    # transformers 4 says which layers slide with the first two; transformers 5 lists them.
    max_window_layers: NonNegativeInt = 0
    sliding_window_pattern: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def sliding(self, num_layers: int, rope: Rope) -> Sliding | None:
        window = self.sliding_window
        if window is None or not self.use_sliding_window:
            return None
        if window < 2:
            raise unsupported(f"sliding_window {window}", "null, or 2 and more")
        if num_layers > _MAX_LAYERS:
            raise unsupported(f"num_hidden_layers {num_layers}", f"up to {_MAX_LAYERS}")
        if self.layer_types and len(self.layer_types) != num_layers:
            raise ModelLoadError(
                "config.json's layer_types does not have num_hidden_layers entries"
            )
        layers = tuple(filter(self._slides, range(num_layers)))
        return Sliding(window, layers, rope) if layers else None

    def _slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        period = self.sliding_window_pattern
        return layer >= self.max_window_layers and not (period and (layer + 1) % period == 0)
