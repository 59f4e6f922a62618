"""What a family declares of its vision side. Importing this does not import torch."""

from __future__ import annotations

import copy
import importlib
import math
import pkgutil
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.config import explained
from exserve.engine.checkpoint.files import StoredTensor
from exserve.engine.quantization.base import FLOATS
from exserve.engine.text.image_tokens import ImageLayout, ImageTokens
from exserve.engine.types import NO_TOWER
from exserve.engine.vision import families
from exserve.errors import ModelLoadError

if TYPE_CHECKING:
    from torch import Tensor

Pixels = NDArray[np.uint8]
"""[height, width, 3]. A PIL image would be one more copy for the processor to hold."""
Inputs = dict[str, NDArray[Any]]
"""The arguments of a model's `get_image_features`, for one image."""


class NoVisionError(Exception):
    """Why a model takes no images, in words that follow "since". It still takes text."""


class Vision(ABC):
    """A model's image processor, and the names of its tower's weights. Threads can share it.

    The replica counts an image's tokens from its size alone. Only the engine runs the processor,
    so what crosses the socket is the caller's file, and not pixel values many times as large.
    """

    model_types: ClassVar[tuple[str, ...]]
    modules: ClassVar[tuple[str, ...]]
    """The tower and its projector, as transformers' model names them."""
    processor_class: ClassVar[str]
    """Its path within `transformers.models`. It works on PIL images, without torchvision."""
    input_names: ClassVar[tuple[str, ...]] = ("pixel_values",)
    tokens: ClassVar[ImageTokens]

    def __init__(self, config: Any, processor: Any, checkpoint: Checkpoint) -> None:
        """`config` and `processor` are transformers'."""
        self.config, self.processor = config, processor
        self.tensors = {module: _tensors_of(module, checkpoint) for module in self.modules}
        self.architecture = checkpoint.architecture

    @abstractmethod
    def layout(self, height: int, width: int) -> ImageLayout:
        """Raises `ValueError` for a size that the processor does not take."""

    @property
    @abstractmethod
    def patches_per_token(self) -> int: ...

    @property
    def block_size(self) -> int:
        """The most tokens that attend to each other both ways, or 0 if attention is causal."""
        return 0

    def preprocess(self, pixels: Pixels, **options: Any) -> Inputs:
        options |= {"do_convert_rgb": False, "input_data_format": "channels_last"}
        batch = self.processor(images=[pixels], return_tensors="np", **options)
        return {name: batch[name] for name in self.input_names}

    def embeddings(self, output: Any) -> list[Tensor]:
        """From what `get_image_features` returns: the rows, and any deepstack features."""
        return [output.pooler_output]

    def positions(self, inputs: Inputs) -> NDArray[np.int32] | None:
        """See `PromptEmbeds.positions`."""
        return None

    @property
    def num_weights(self) -> int:
        return sum(each.num_elements for own in self.tensors.values() for each in own.values())

    def max_patches(self, config: ModelConfig) -> int:
        side = math.isqrt(config.limits.max_image_pixels)
        num_tokens = max(sum(self.layout(side, side).runs), self.block_size)
        context_len = min(self.architecture.context_len, config.max_seq_len or math.inf)
        return int(min(num_tokens, context_len)) * self.patches_per_token

    def num_activations(self, num_patches: int) -> int:
        """A generous count of the temporary 16-bit numbers that the tower holds for one image."""
        tower = self.config.vision_config
        hidden = getattr(tower, "embed_dim", None) or tower.hidden_size
        inner = getattr(tower, "intermediate_size", None) or 4 * hidden
        return num_patches * int(max(20 * hidden, 8 * hidden + 3 * inner))


def open_vision(checkpoint: Checkpoint, config: ModelConfig) -> Vision:
    """Raises `NoVisionError`, or `ModelLoadError` for a bad setting."""
    if (files := checkpoint.vision) is None or checkpoint.pooling_under(config):
        raise NoVisionError(NO_TOWER)
    if not config.vision:
        raise NoVisionError("it is served with vision off")
    model_type = str(files.config.get("model_type"))
    if not (family := _families().get(model_type)) or not checkpoint.architecture.decoder:
        raise NoVisionError(f"exserve does not run the vision tower of {model_type[:40]!r}")
    if files.problem:
        raise NoVisionError(files.problem)
    from transformers import CONFIG_MAPPING

    module, _, name = f"transformers.models.{family.processor_class}".rpartition(".")
    processor_class = getattr(importlib.import_module(module), name)
    changes = config.mm_processor_kwargs
    if unknown := changes.keys() - processor_class.valid_kwargs.__annotations__.keys():
        raise ModelLoadError(f"mm_processor_kwargs: {name} has no setting {min(unknown)!r}")
    try:
        with explained():
            parsed = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(files.config))
    except ModelLoadError as error:
        raise NoVisionError(str(error)) from None
    replaced = ("min_pixels", "max_pixels") if "size" in changes else ()  # They would outrank it.
    own = {key: value for key, value in files.image_processor.items() if key not in replaced}
    try:
        processor = processor_class.from_dict(copy.deepcopy(own | changes))
        vision = family(parsed, processor, checkpoint)
        vision.max_patches(config)
    except NoVisionError:
        raise
    except Exception as error:  # transformers takes these settings on trust.
        reason = f"the image processor's settings are not valid: {one_line(error)}"
        if changes:
            raise ModelLoadError(f"mm_processor_kwargs: {reason}") from None
        raise NoVisionError(reason) from None
    return vision


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _families() -> dict[str, type[Vision]]:
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
    found: dict[str, type[Vision]] = {}
    classes = Vision.__subclasses__()
    while classes:
        family = classes.pop()
        found |= dict.fromkeys(family.model_types, family)
        classes += family.__subclasses__()
    return found


def _tensors_of(module: str, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """By their names within the module. Older files have no `model.` before it."""
    stored = checkpoint.weights.tensors.values()
    names = ((each.name.removeprefix("model.").partition("."), each) for each in stored)
    tensors = {rest: each for (first, _, rest), each in names if first == module}
    if not tensors:
        raise NoVisionError(f"its weights hold no {module}")
    if any(each.dtype not in FLOATS for each in tensors.values()):
        raise NoVisionError(f"its {module} is quantized, and exserve runs only plain towers")
    return tensors
