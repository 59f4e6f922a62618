"""A request's images, fetched and checked against the model and its limits."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import TypeVar

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.frontend.image_urls import fetch
from exserve.engine.frontend.queues import ThreadLanes
from exserve.engine.text.image_tokens import CheckedImage, ImageLayout
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.types import ImageInput
from exserve.engine.vision.base import NoVisionError, Vision, one_line, open_vision
from exserve.errors import InvalidRequestError
from exserve.request import Prompt
from exserve.request.images import Image

_P = TypeVar("_P", bound=Prompt)

FETCH_TIMEOUT_S = 30
"""For all the URLs of one request."""
MAX_REMEMBERED = 16_384


def refuse_images(prompt: Prompt, reason: str) -> None:
    for index, message in enumerate(prompt.messages or ()):
        if message.images:
            cause = f"this model takes no images, since {reason}"
            raise InvalidRequestError.of(f"messages.{index}.content", cause)


class ImageChecker:
    """Belongs to one event loop. Its threads are its own, so no text waits behind an image."""

    def __init__(self, vision: Vision, tokenizer: ModelTokenizer, config: ModelConfig) -> None:
        """Raises `NoVisionError`."""
        if (placeholder_id := tokenizer.token_id(vision.tokens.placeholder)) is None:
            raise NoVisionError(f"its tokenizer has no {vision.tokens.placeholder}")
        self._vision, self._placeholder_id = vision, placeholder_id
        self._hosts, self._limits = config.allowed_media_domains, config.limits
        self._threads = ThreadLanes(num_threads=4, per_lane=2)
        self._layouts: OrderedDict[bytes, ImageLayout] = OrderedDict()
        """By digest, since a chat sends all its images again with every turn."""

    async def check(self, prompt: _P, tenant: str = "", salt: str = "") -> _P:
        """The prompt, with a `CheckedImage` for each image. Raises `InvalidRequestError`."""
        messages = list(prompt.messages or ())
        images = [image for message in messages for image in message.images]
        if not images:
            return prompt
        if len(images) > (most := self._limits.max_images):
            reason = f"at most {most} images are allowed, not {len(images)}"
            raise InvalidRequestError.of("messages", reason)
        self._check_bytes(num_bytes := sum(len(image.data) for image in images))
        loop, time_left_s = asyncio.get_running_loop(), float(FETCH_TIMEOUT_S)
        for index, message in enumerate(messages):
            if not message.images:
                continue
            parts = list(message.content)
            places = [(i, part) for i, part in enumerate(parts) if isinstance(part, Image)]
            for number, (place, image) in enumerate(places, 1):
                try:
                    if image.url:
                        began, room = loop.time(), self._limits.max_image_bytes - num_bytes
                        async with asyncio.timeout(time_left_s):
                            image = replace(image, data=await fetch(image.url, self._hosts, room))
                        time_left_s -= loop.time() - began
                        self._check_bytes(num_bytes := num_bytes + len(image.data))
                    parts[place] = await self._check(image, tenant, salt)
                except InvalidRequestError:
                    raise
                except (ValueError, TimeoutError) as error:
                    name = f"image {number}" if len(places) > 1 else "the image"
                    reason = str(error) or f"was not fetched within {FETCH_TIMEOUT_S} s"
                    field = f"messages.{index}.content"
                    raise InvalidRequestError.of(field, f"{name} {reason}") from None
            messages[index] = message.model_copy(update={"content": tuple(parts)})
        return prompt.model_copy(update={"messages": messages})

    def close(self, reason: str) -> None:
        self._threads.close(reason)

    def _check_bytes(self, num_bytes: int) -> None:
        if num_bytes > (most := self._limits.max_image_bytes):
            reason = f"the images are over the limit of {most:,} bytes; send fewer, or smaller ones"
            raise InvalidRequestError.of("messages", reason)

    async def _check(self, image: Image, tenant: str, salt: str) -> CheckedImage:
        digest = await self._threads.run(tenant, partial(_digest, image, salt))
        if (layout := self._layouts.pop(digest, None)) is None:
            layout = await self._threads.run(tenant, partial(self._lay_out, image))
        self._layouts[digest] = layout
        if len(self._layouts) > MAX_REMEMBERED:
            self._layouts.popitem(last=False)
        return CheckedImage(
            input=ImageInput(image.data, image.is_low_detail, digest, layout.runs),
            text=layout.text,
            tokens=self._vision.tokens,
            placeholder_id=self._placeholder_id,
        )

    def _lay_out(self, image: Image) -> ImageLayout:
        from exserve.engine.vision.decoding import measure  # A model for text needs no Pillow.

        limits = self._limits
        width, height = measure(
            image.data, limits.max_image_pixels, image.is_low_detail, limits.max_decoded_pixels
        )
        try:
            layout = self._vision.layout(height, width)
            if not (layout.runs and all(layout.runs)):
                raise ValueError("it is too narrow")
        except ValueError as error:
            reason = f"has {width} x {height} pixels, which the model cannot take"
            raise ValueError(f"{reason}: {one_line(error)}") from None
        return layout


def open_images(
    checkpoint: Checkpoint, tokenizer: ModelTokenizer, config: ModelConfig
) -> ImageChecker:
    """Raises `NoVisionError` if the model takes none, or `ModelLoadError`."""
    return ImageChecker(open_vision(checkpoint, config), tokenizer, config)


def _digest(image: Image, salt: str) -> bytes:
    """Under the request's salt, so that nobody learns from a quick answer what others have sent."""
    digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest() + bytes([image.is_low_detail]))
    digest.update(image.data)
    return digest.digest()
