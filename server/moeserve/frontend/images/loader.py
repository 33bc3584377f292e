"""Takes a chat's images from their sources to pixels, off the event loop.

Headers come first. Pixels are decoded only once the whole prompt is known to fit.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import TypeVar

from msgspec.structs import replace

from moeserve.config import Settings
from moeserve.frontend.chat.conversation import Chat, ImageSource
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.images.decoding import BadImage, decode, read_size
from moeserve.frontend.images.fetching import Fetcher, read_data_url
from moeserve.frontend.images.placing import ChatImages, ImageFile
from moeserve.frontend.input.workers import run_in
from moeserve.ipc.images import Image, ImageFormat, PixelCache

Result = TypeVar("Result")

THREADS = 8
THREADS_FOR_ONE_REQUEST = 4
# Larger images take hundreds of megabytes each, so they have fewer threads, of their own.
ORDINARY_PIXELS = 2**24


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

    async def read(
        self, chat: Chat, format: ImageFormat | None, salt: str | None, charge: Callable[[int], None]
    ) -> tuple[Chat, ChatImages | None]:
        """The chat with marks in its images' places. A model that cannot see keeps the notes there."""
        sources = [source for message in chat.messages for source in message.images]
        if not sources:
            return chat, None
        field = sources[0].field
        if format is None:
            if newest := next((source for source in sources if source.required), None):
                message = f"{field} has a part of type `{newest.type}`, but this model reads only text."
                raise InvalidRequest(message, field)
            return replace(chat, messages=[replace(each, images=()) for each in chat.messages]), None
        if len(sources) > self._most_images:
            message = (
                f"{field} has {len(sources)} images, but --limit-mm-per-prompt allows {self._most_images}."
            )
            raise InvalidRequest(message, field)
        images, fetcher = ChatImages(format, field), Fetcher(self._settings, charge)
        marked, threads = images.mark(chat, self._variables), asyncio.Semaphore(THREADS_FOR_ONE_REQUEST)

        async def read_one(number: int, wanted: ImageSource) -> ImageFile:
            with _naming(number, field):
                if (source := wanted.data) is None:
                    raise BadImage("has no URL or data; uploaded files are not supported")
                if isinstance(source, str) and source[:5].lower() != "data:":
                    source = await fetcher.fetch(source)
                async with threads:
                    file = await run_in(self._ordinary, partial(self._header, number, source, format, salt))
                (width, height), fitted = file.size, file.image
                if (
                    not wanted.may_shrink
                    and 2 * max(width - fitted.width, height - fitted.height) > format.cell
                ):
                    raise BadImage(
                        f"is {width}x{height}, and would be shrunk to {fitted.width}x{fitted.height}"
                    )
                return file

        images.files = await _all(read_one(number, each) for number, each in enumerate(sources, 1))
        return marked, images

    async def with_pixels(self, placed: list[Image], images: ChatImages) -> list[Image]:
        pixels = {image.key: self._cache.get(image.key) for image in placed}
        missing = {each.image.key: each for each in images.files if pixels.get(each.image.key, b"") is None}
        if sum(each.size[0] * each.size[1] for each in missing.values()) > self._settings.max_request_pixels:
            most = self._settings.max_request_pixels
            message = f"The images have more than {most:,} pixels together (--max-request-pixels)."
            raise InvalidRequest(message, images.field_name)
        threads = asyncio.Semaphore(THREADS_FOR_ONE_REQUEST)

        async def decode_one(each: ImageFile) -> None:
            image, large = each.image, each.size[0] * each.size[1] > ORDINARY_PIXELS
            work = partial(decode, each.file, (image.width, image.height), images.format.pads(*each.size))
            with _naming(each.number, images.field_name):
                async with threads:
                    pixels[image.key] = decoded = await (
                        run_in(self._large, work)
                        if large
                        else run_in(self._ordinary, partial(work, self._strips.map))
                    )
            self._cache.put(image.key, decoded)

        await _all(map(decode_one, missing.values()))
        return [replace(image, pixels=pixels[image.key]) for image in placed]

    def close(self) -> None:
        for pool in (self._ordinary, self._strips, self._large):
            pool.shutdown(wait=False, cancel_futures=True)

    def _header(self, number: int, source: str | bytes, format: ImageFormat, salt: str | None) -> ImageFile:
        file = read_data_url(source) if isinstance(source, str) else source
        size = read_size(file, self._settings.max_image_pixels)
        try:
            width, height = format.fit(*size)
        except ValueError as error:
            raise BadImage(f"cannot be read by this model, as {error}") from None
        # With the salt in it, callers cannot time each other's images.
        key = sha256(repr((salt, width, height)).encode() + sha256(file).digest()).digest()
        return ImageFile(Image(key, width, height, 0, format.tokens(width, height)), number, file, size)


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
        for task in tasks:
            task.cancel()
