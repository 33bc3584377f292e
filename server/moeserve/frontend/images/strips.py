"""Work on an image strip by strip, which threads can share because Pillow releases the GIL."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from PIL import Image

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom
Spread = Callable[[Callable[[Box], None], Iterable[Box]], Iterator[None]]  # `map`, or an executor's

STRIP_PIXELS = 2**18


def for_each_strip(
    image: Image.Image, work: Callable[[Box], None], spread: Spread, upright: bool = False
) -> None:
    """Each strip holds whole rows, or if `upright`, whole columns."""
    width, height = image.size
    side = width if upright else height
    count = min(-(-width * height // STRIP_PIXELS), side)
    edges = pairwise(side * index // count for index in range(count + 1))
    boxes = [(start, 0, end, height) if upright else (0, start, width, end) for start, end in edges]
    list(spread(work, boxes) if count > 1 else map(work, boxes))


def map_rows(
    image: Image.Image, width: int, change: Callable[[Image.Image], Image.Image], spread: Spread
) -> Image.Image:
    """`change` makes each row into an RGB row of this width, without looking at any other."""
    result = Image.new("RGB", (width, image.height), None)
    for_each_strip(image, lambda box: result.paste(change(image.crop(box)), box[:2]), spread)
    return result
