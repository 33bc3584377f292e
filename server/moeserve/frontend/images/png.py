"""What a viewer does with a PNG, and Pillow does not."""

import struct

from PIL import Image, PngImagePlugin

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_DEPTH_OFFSET = 24
_NEEDED_ONCE = b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf", b"IEND"

PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # it also bounds a colour profile, which may be over Pillow's 1 MiB


def without_extras(file: bytes) -> bytes:
    """A PNG with only the chunks that decide how its first frame looks. Any other file stays as it is.

    Just to open one, Pillow inflates all its metadata, and before version 13 fills an animation's canvas.
    """
    if not file.startswith(_SIGNATURE):
        return file
    needed, kept, copied, start = set(_NEEDED_ONCE), bytearray(), 0, len(_SIGNATURE)
    while start + 8 <= len(file):
        length, kind = struct.unpack_from(">I4s", file, start)
        end = start + 12 + length
        if kind != b"IDAT" and kind not in needed:
            kept += memoryview(file)[copied:start]
            copied = end
        needed.discard(kind)
        start = end
    return b"".join((kept, memoryview(file)[copied:])) if copied else file


def scale_transparent_colour(image: Image.Image, file: bytes) -> None:
    """Pillow brings the pixels to eight bits, but not the colour that stands for a transparent one."""
    if image.format != "PNG" or (colour := image.info.get("transparency")) is None:
        return
    top = 2 ** file[_DEPTH_OFFSET] - 1
    if image.mode == "L":
        image.info["transparency"] = (colour & top) * 255 // top
    elif image.mode == "RGB" and top > 255:
        image.info["transparency"] = tuple(level >> 8 for level in colour)
