"""From any of Pillow's modes to sRGB on white, following the image's colour profile as a viewer does."""

import io
from functools import lru_cache, partial
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from moeserve.frontend.images.strips import Spread, map_rows

_GREY_MODES = "1", "L", "LA"
# Profiles are known by what they do to these colours, since sRGB has many files and names.
_SAMPLES = Image.fromarray(np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8))


def as_srgb(image: Image.Image, spread: Spread) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "I;16"):
        image = _eight_bit_grey(image)
    mode = "L" if image.mode in _GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
    transform = _transform(profile, mode) if profile else None
    if image.mode == "RGB" and not (transform or image.has_transparency_data):
        return image
    return map_rows(image, image.width, partial(_shown, mode=mode, transform=transform), spread)


@lru_cache(8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if it changes nothing. Viewers also ignore a profile that is broken, or is for another mode."""
    try:
        # Threads share it, so it may not remember its last pixel.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    samples = _SAMPLES.convert(mode)
    change = np.asarray(transform.apply(samples), int) - np.asarray(samples.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def _shown(image: Image.Image, mode: str, transform: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    clear = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(transform.apply(clear.convert(mode)) if transform else clear, mask=clear)
    return white


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)
