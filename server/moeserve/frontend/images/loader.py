"""Takes a request's images from their sources to pixels, off the event loop.

Headers come first. Pixels are decoded only once the whole prompt is known to fit.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

from msgspec.structs import replace

from moeserve.config import Settings
from moeserve.frontend.chat.conversation import Chat, ImageSource
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.images.decoding import BadImage, decode, read_size
from moeserve.frontend.images.fetching import Fetcher, read_data_url
from moeserve.frontend.images.placing import ImageFile, PromptImages
from moeserve.frontend.images.strips import Size
from moeserve.frontend.input.workers import run_in
from moeserve.ipc.images import Image, ImageFormat, PixelCache

Result = TypeVar("Result")

THREADS = 8
THREADS_FOR_ONE_REQUEST = 4
# Larger images take hundreds of megabytes each, so they have fewer threads, of their own.
ORDINARY_PIXELS = 2**24
LOW_DETAIL_SIDE = 512  # what OpenAI's `detail: low` means
KWARGS_FIELD = "mm_processor_kwargs"


class ImageLoader:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._most_images = settings.media, settings.model.max_images
        self._variables = settings.chat.default_chat_template_kwargs
        self._cache = PixelCache(
            int(settings.media.mm_processor_cache_gb * 2**30) // settings.api.api_server_count
        )
        self._ordinary = ThreadPoolExecutor(THREADS, "images")
        self._strips = ThreadPoolExecutor(THREADS, "strips of images")
        self._large = ThreadPoolExecutor(2, "large images")

    async def read_chat(
        self, chat: Chat, format: ImageFormat | None, salt: str | None, charge: Callable[[int], None]
    ) -> tuple[Chat, PromptImages | None]:
        """The chat with marks in its images' places. A model that cannot see keeps the notes there."""
        sources = [source for message in chat.messages for source in message.images]
        if not sources:
            return chat, None
        if format is None and not any(source.required for source in sources):
            return replace(chat, messages=[replace(each, images=()) for each in chat.messages]), None
        for each in chat.messages:
            if format and each.images and each.role not in ("user", "tool", "assistant"):
                raise InvalidRequest(f"A {each.role} message cannot hold an image.", each.images[0].field)
        images = await self.read(sources, format, salt, charge, chat.processor_kwargs)
        return images.mark(chat, self._variables), images

    async def read(
        self,
        sources: Sequence[ImageSource],
        format: ImageFormat | None,
        salt: str | None,
        charge: Callable[[int], None],
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> PromptImages:
        """Fetch each image and read its header."""
        field = sources[0].field
        if format is None:
            kind = next(source.type for source in sources if source.required)
            raise InvalidRequest(
                f"{field} has a part of type `{kind}`, but this model reads only text.", field
            )
        if len(sources) > (most := self._most_images):
            message = f"{field} has {len(sources)} images, but --limit-mm-per-prompt allows {most}."
            raise InvalidRequest(message, field)
        try:
            asked = format.with_kwargs(processor_kwargs or {})
        except ValueError as error:
            raise InvalidRequest(f"{KWARGS_FIELD} is not valid: {error}.", KWARGS_FIELD) from None
        fetcher, threads = Fetcher(self._settings, charge), asyncio.Semaphore(THREADS_FOR_ONE_REQUEST)

        async def read_one(number: int, source: ImageSource) -> ImageFile:
            with _naming(number, field):
                if isinstance(source.data, str) and source.data[:5].lower() != "data:":
                    source = replace(source, data=await fetcher.fetch(source.data))
                async with threads:
                    file = await run_in(self._ordinary, partial(self._header, number, source, asked, salt))
                # The ranks set memory aside for the server's own bounds.
                if (tokens := file.image.tokens) > format.max_tokens:
                    raise BadImage(
                        f"would be {tokens:,} tokens with these {KWARGS_FIELD}, "
                        f"but the server's --mm-processor-kwargs allow {format.max_tokens:,}"
                    )
                return file

        files = await _all(read_one(number, each) for number, each in enumerate(sources, 1))
        return PromptImages(format, field, files)

    async def with_pixels(self, placed: list[Image], images: PromptImages) -> list[Image]:
        pixels = {image.key: self._cache.get(image.key) for image in placed}
        missing = {each.image.key: each for each in images.files if pixels.get(each.image.key, b"") is None}
        if sum(each.size[0] * each.size[1] for each in missing.values()) > self._settings.max_request_pixels:
            most = self._settings.max_request_pixels
            message = f"The images have more than {most:,} pixels together (--max-request-pixels)."
            raise InvalidRequest(message, images.field_name)
        threads = asyncio.Semaphore(THREADS_FOR_ONE_REQUEST)

        async def decode_one(each: ImageFile) -> None:
            image, large = each.image, each.size[0] * each.size[1] > ORDINARY_PIXELS
            pool, spread = (self._large, map) if large else (self._ordinary, self._strips.map)
            work = partial(
                decode, each.file, (image.width, image.height), images.format.pads(*each.size), spread
            )
            with _naming(each.number, images.field_name):
                async with threads:
                    pixels[image.key] = decoded = await run_in(pool, work)
            self._cache.put(image.key, decoded)

        await _all(map(decode_one, missing.values()))
        return [replace(image, pixels=pixels[image.key]) for image in placed]

    def close(self) -> None:
        for pool in (self._ordinary, self._strips, self._large):
            pool.shutdown(wait=False, cancel_futures=True)

    def _header(self, number: int, source: ImageSource, format: ImageFormat, salt: str | None) -> ImageFile:
        if source.data is None:
            raise BadImage("has no URL or data; uploaded files are not supported")
        file = read_data_url(source.data) if isinstance(source.data, str) else source.data
        size = read_size(file, self._settings.max_image_pixels)
        width, height = _fitted(size, source, format)
        # With the salt in it, callers cannot time each other's images.
        key = sha256(repr((salt, width, height)).encode() + sha256(file).digest()).digest()
        return ImageFile(Image(key, width, height, 0, format.tokens(width, height)), number, file, size)


def _fitted(size: Size, source: ImageSource, format: ImageFormat) -> Size:
    longest = min(max(size), LOW_DETAIL_SIDE) if source.low_detail else max(size)
    try:
        width, height = format.fit(*(math.ceil(side * longest / max(size)) for side in size))
    except ValueError as error:
        raise BadImage(f"cannot be read by this model, as {error}") from None
    if not source.may_shrink and 2 * max(size[0] - width, size[1] - height) > format.cell:
        raise BadImage(f"is {size[0]}x{size[1]}, and would be shrunk to {width}x{height}")
    return width, height


@contextlib.contextmanager
def _naming(number: int, field: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise InvalidRequest(f"Image {number} of {field} {error}.", field) from None


async def _all(jobs: Iterable[Awaitable[Result]]) -> list[Result]:
    """The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:  # a failed one that stayed would form a cycle with its traceback, and keep the files
            tasks.pop().cancel()
