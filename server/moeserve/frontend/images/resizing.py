"""The publishers' resizing, which is Pillow's bicubic one, to the last bit but on several threads.

Pillow resizes one axis and then the other. Each pass treats every row, or every column, on its own.
"""

import numpy as np
from PIL import Image

from moeserve.frontend.images.strips import Box, Size, Spread, for_each_strip, map_rows

BICUBIC = Image.Resampling.BICUBIC
PADDING = 127


def resized(image: Image.Image, size: Size, pads: bool, spread: Spread) -> memoryview:
    """An RGB image's pixels, stretched to `size` or else centred in it."""
    width, height = _contained(image.size, size) if pads else size
    shape = size[1], size[0], 3
    pixels = np.full(shape, PADDING, np.uint8) if pads else np.empty(shape, np.uint8)
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    _resize_into(pixels[top : top + height, left : left + width], image, spread)
    return pixels.reshape(-1).data


def _contained(own: Size, size: Size) -> Size:
    """The largest size within `size` that keeps the image's shape."""
    if own[0] / own[1] > size[0] / size[1]:
        return size[0], max(round(own[1] / own[0] * size[0]), 1)
    return max(round(own[0] / own[1] * size[1]), 1), size[1]


def _resize_into(pixels: np.ndarray, image: Image.Image, spread: Spread) -> None:
    height, width, _ = pixels.shape
    if image.width != width and image.height != height:
        if _order_varies(image.size, (width, height)):
            image = image.resize((width, height), BICUBIC)
        else:
            image = map_rows(image, width, lambda rows: rows.resize((width, rows.height), BICUBIC), spread)
    upright = image.height != height

    def last_pass(box: Box) -> None:
        target = pixels[:, box[0] : box[2]] if upright else pixels[box[1] : box[3]]
        target[:] = np.asarray(image.crop(box).resize((target.shape[1], len(target)), BICUBIC))

    for_each_strip(image, last_pass, spread, upright)


def _order_varies(old: Size, new: Size) -> bool:
    """Whether some releases of Pillow resize the height first, which rounds differently."""
    shorter, narrower = old[1] - new[1], old[0] - new[0]
    return shorter > 0 and (shorter > 2 * narrower or old[1] > 100 * old[0])
