"""Images on their way to a rank, and each family's rule for their sizes."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, convert
from msgspec.structs import replace

# What a rank keeps of recent images' pixels, over all API processes.
KEPT_PIXEL_BYTES = 2**30
# A rank works on a larger image in slices, so that other streams can go on between them.
SLICE_TOKENS = 2048

Area = Annotated[int, Meta(gt=0, lt=2**53)]


class Image(Struct, frozen=True, array_like=True):
    """One image of a prompt, resized for the model. Each of its tokens has the format's `token_id`."""

    key: bytes  # a hash of its content
    width: int
    height: int
    start: int  # the position of its first token
    tokens: int
    pixels: memoryview | None = None  # RGB, row by row

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def size_bytes(self) -> int:
        return 3 * self.width * self.height

    @property
    def slices(self) -> int:
        """They depend on its size alone, so that scheduling changes no result."""
        return math.ceil(self.tokens / SLICE_TOKENS)

    def bytes_before(self, index: int) -> int:
        """Where a slice's pixels start. Past the last slice, that is their end."""
        return self.size_bytes * min(index, self.slices) // self.slices


class Edges(Struct, frozen=True):
    """Areas, despite their names."""

    shortest_edge: Area | None = None
    longest_edge: Area | None = None


class PixelBounds(Struct, frozen=True):
    """Both of the ways in which Qwen's image processor is told how large an image may be."""

    size: Edges = Edges()
    min_pixels: Area | None = None
    max_pixels: Area | None = None

    def over(self, least: int, most: int) -> tuple[int, int]:
        size = self.size
        return self.min_pixels or size.shortest_edge or least, self.max_pixels or size.longest_edge or most


class ProcessorKwargs(PixelBounds, frozen=True, forbid_unknown_fields=True):
    # These concern video, which is not read.
    fps: float | None = None
    do_sample_frames: bool | None = None
    videos_kwargs: dict[str, object] | None = None


class QwenImageFormat(Struct, frozen=True, tag=True):
    """An image is stretched to whole cells, and each cell is a token."""

    token_id: int
    opening: tuple[int, ...]  # ordinary tokens before and after it
    closing: tuple[int, ...]
    cell: int  # pixels on a side
    min_pixels: int
    max_pixels: int

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "QwenImageFormat":
        """Applies the server's or a request's `mm_processor_kwargs`, or raises ValueError."""
        least, most = convert(kwargs, ProcessorKwargs, strict=False).over(self.min_pixels, self.max_pixels)
        return replace(self, min_pixels=least, max_pixels=most)

    def fit(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > 200 * min(width, height):
            raise ValueError("one side is more than 200 times as long as the other")
        cell, sides = self.cell, (width, height)
        across, down = (round(side / cell) for side in sides)
        if across * down * cell**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            across, down = (max(math.floor(side / shrink / cell), 1) for side in sides)
        elif across * down * cell**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            across, down = (math.ceil(side * grow / cell) for side in sides)
        return across * cell, down * cell

    def pads(self, width: int, height: int) -> bool:
        return False

    def tokens(self, width: int, height: int) -> int:
        return (width // self.cell) * (height // self.cell)

    @property
    def max_tokens(self) -> int:
        """A thin strip keeps one whole row, and rounding up adds a row and a column."""
        grown = self.min_pixels / self.cell**2
        shrunk = self.max_pixels / self.cell**2
        return math.ceil(max(shrunk, math.sqrt(200 * shrunk), grown + 15 * math.sqrt(grown) + 1))


class DeepseekImageFormat(Struct, frozen=True, tag=True):
    """An image is padded to whole patches. Its tokens are a start, rows that each have an end, and an end."""

    token_id: int
    cell: int  # pixels on a patch's side
    merge: int  # patches on a token's side
    min_pixels: int
    max_tokens: int
    max_aspect: float | None = None  # a wider image is squeezed
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "DeepseekImageFormat":
        if kwargs:
            raise ValueError("this model's vision_config alone sets the sizes")
        return self

    def fit(self, width: float, height: float) -> tuple[int, int]:
        patch, token, inner = self.cell, self.cell * self.merge, self.max_tokens - 2
        if self.max_aspect:
            width = min(width, height * self.max_aspect)
        if width * height < self.min_pixels:
            grow = (self.min_pixels / (width * height)) ** 0.5
            width, height = int(width * grow), int(height * grow)
        size = math.ceil(width / patch) * patch, math.ceil(height / patch) * patch
        if self.tokens(*size) <= self.max_tokens:
            return size
        columns = math.sqrt(inner / (height / width) + 0.25) - 0.5  # solves rows * (columns + 1) = inner
        rows = columns * (height / width)
        if columns < 1:
            return token, inner // 2 * token
        if rows < 1:
            return (inner - 1) * token, token
        shrink = min(int(columns) * token / width, int(rows) * token / height)
        return int(width * shrink / patch) * patch, int(height * shrink / patch) * patch

    def pads(self, width: int, height: int) -> bool:
        return not self.max_aspect or width < self.max_aspect * height

    def tokens(self, width: int, height: int) -> int:
        columns, rows = (math.ceil(side // self.cell / self.merge) for side in (width, height))
        return rows * (columns + 1) + 2


ImageFormat = QwenImageFormat | DeepseekImageFormat


class PixelCache:
    """The pixels of the images that were used last."""

    def __init__(self, capacity_bytes: int) -> None:
        self._room = capacity_bytes
        self._pixels: OrderedDict[bytes, memoryview] = OrderedDict()

    def get(self, key: bytes) -> memoryview | None:
        if key in self._pixels:
            self._pixels.move_to_end(key)
        return self._pixels.get(key)

    def put(self, key: bytes, pixels: memoryview) -> None:
        self._room += len(self._pixels.pop(key, b"")) - len(pixels)
        self._pixels[key] = pixels
        while self._room < 0:
            self._room += len(self._pixels.popitem(last=False)[1])


class PixelLink:
    """One end of the line from an API process to a rank, over which a history's images travel only once.

    Both ends see the same images in the same order, so their caches always hold the same keys.
    """

    def __init__(self, api_count: int) -> None:
        self._cache = PixelCache(KEPT_PIXEL_BYTES // api_count)

    def to_send(self, images: Sequence[Image]) -> list[memoryview | bytes]:
        """A ZeroMQ frame for each image, to follow its `Submit`. It is empty if the rank has the pixels."""
        return [b"" if self._note(image) else image.pixels or b"" for image in images]

    def received(self, images: Sequence[Image]) -> list[Image]:
        return [replace(image, pixels=self._note(image) or image.pixels) for image in images]

    def _note(self, image: Image) -> memoryview | None:
        """Its pixels, if they were known already."""
        if (known := self._cache.get(image.key)) is None and image.pixels:
            self._cache.put(image.key, image.pixels)
        return known
