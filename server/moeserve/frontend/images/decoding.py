"""From an image file to the RGB pixels that a viewer would show. Pillow releases the GIL for most of it."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice

from PIL import ExifTags, Image, UnidentifiedImageError

from moeserve.frontend.images import png
from moeserve.frontend.images.colours import as_srgb
from moeserve.frontend.images.resizing import resized
from moeserve.frontend.images.strips import Size, Spread

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
MAX_SIDE = 1_000_000  # libpng's limit. Resizing takes dozens of bytes for each pixel of a side
MAX_SCANS = 100  # photos have about ten. A few bytes make one, and each is a pass over the whole image
_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # --max-image-pixels decides


class BadImage(Exception):
    """Its message completes "Image 2 …"."""


def read_size(file: bytes, max_pixels: int) -> Size:
    """The width and height as shown, from the header alone."""
    too_large = f"has more than {max_pixels:,} pixels (--max-image-pixels)"
    with _opened(file, too_large) as image:
        width, height = image.size
        if width * height > max_pixels:
            raise BadImage(too_large)
        if max(width, height) > MAX_SIDE:
            raise BadImage(f"has a side of more than {MAX_SIDE:,} pixels")
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode(file: bytes, size: Size, pads: bool, spread: Spread = map) -> memoryview:
    """Of an animation, the first frame. It is stretched to `size`, or else padded."""
    with _opened(file, "has too many pixels") as image:
        if image.format in ("JPEG", "MPO") and any(islice(_SCAN_HEADER.finditer(file), MAX_SCANS, None)):
            raise BadImage(f"is a JPEG of more than {MAX_SCANS} scans")
        turn = _TURNS.get(_orientation(image))
        image.load()
        png.scale_transparent_colour(image, file)
        image = as_srgb(image, spread)
        return resized(image if turn is None else image.transpose(turn), size, pads, spread)


@contextlib.contextmanager
def _opened(file: bytes, too_large: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(png.without_extras(file)), formats=FORMATS) as image:
            yield image
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except UnidentifiedImageError:
        raise BadImage("is damaged, or is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise BadImage(f"is damaged: {str(error)[:200] or type(error).__name__}") from None


def _orientation(image: Image.Image) -> int:
    """Viewers ignore EXIF data that is broken, or that follows a PNG's pixels."""
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own would decode it all
    except Exception:
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1
