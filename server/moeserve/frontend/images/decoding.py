"""From an image file to the RGB pixels that a viewer would show. Pillow releases the GIL for most of it."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
PADDING = 127, 127, 127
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


def read_size(file: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and height as shown, from the header alone."""
    too_large = f"has more than {max_pixels:,} pixels (--max-image-pixels)"
    with _opened(file, too_large) as image:
        width, height = image.size
        if width * height > max_pixels:
            raise BadImage(too_large)
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode(file: bytes, size: tuple[int, int], pads: bool) -> bytes:
    """Of an animation, the first frame. It is stretched to `size`, or else padded."""
    with _opened(file, "has too many pixels") as opened:
        turn = _TURNS.get(_orientation(opened))
        image = _as_rgb(opened)
        image = image if turn is None else image.transpose(turn)
        if not pads:
            return image.resize(size, Image.Resampling.BICUBIC).tobytes()
        if max(image.size) > min(image.size) * max(size):  # its short side would round to nothing
            image = image.resize((max(size), 1) if image.width > image.height else (1, max(size)))
        return ImageOps.pad(image, size, Image.Resampling.BICUBIC, PADDING).tobytes()


@contextlib.contextmanager
def _opened(file: bytes, too_large: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as image:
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


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "I;16"):
        image = _eight_bit_grey(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image.load()
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    clear = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(clear, mask=clear)
    return white


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)
