"""Files as people save them look as they do in a viewer, and are resized as their publishers resize them."""

import io
import random
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from moeserve.frontend.images import strips
from moeserve.frontend.images.colours import as_srgb
from moeserve.frontend.images.decoding import BadImage, decode, read_size
from moeserve.frontend.images.resizing import resized
from moeserve.ipc.images import DeepseekImageFormat, QwenImageFormat
from tests.support.server import PYTHONPATH
from tests.support.vision import picture, saved

QWEN = QwenImageFormat(0, (), (), 32, 2**16, 2**24)
DEEPSEEK = DeepseekImageFormat(0, 14, 3, 295936, 1024)
COLOURS = np.array(
    [[[200, 30, 30], [30, 200, 30], [0, 0, 0]], [[30, 30, 200], [255] * 3, [90] * 3]], np.uint8
)
D50 = 0.9642, 1.0, 0.8249
SCENE = COLOURS.repeat(16, axis=0).repeat(16, axis=1)


def shown(file):
    width, height = read_size(file, 10**6)
    return np.frombuffer(decode(file, (width, height), False), np.uint8).reshape(height, width, 3)


def assert_shows_scene(file):
    """By the middle of each square, which lossy formats keep best."""
    pixels = shown(file)
    assert pixels.shape == SCENE.shape
    assert np.abs(pixels[8::16, 8::16].astype(int) - COLOURS).max() <= 6


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "P", {}),
        ("PNG", "RGB", {"save_all": True, "append_images": [picture(48, 32)]}),
        ("JPEG", "RGB", {"progressive": True, "quality": 95}),
        ("JPEG", "CMYK", {"quality": 95}),
        ("JPEG", "CMYK", {"quality": 95, "icc_profile": b"broken"}),
        ("JPEG", "RGB", {"quality": 95, "exif": b"Exif\0\0broken"}),
        ("MPO", "RGB", {"quality": 95, "save_all": True, "append_images": [picture(48, 32)]}),
        ("WEBP", "RGB", {"quality": 95}),
        ("WEBP", "RGB", {"lossless": True, "save_all": True, "append_images": [picture(48, 32)]}),
        ("GIF", "P", {"save_all": True, "append_images": [picture(48, 32)]}),
    ],
)
def test_every_format_shows_the_same_scene(format, mode, options):
    image = Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_shows_scene(saved(image, format, **options))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_photo_upright(format):
    across = SCENE.swapaxes(0, 1)  # EXIF's 1 to 8, as the camera stores them
    stored = SCENE, SCENE[:, ::-1], SCENE[::-1, ::-1], SCENE[::-1]
    stored += across, across[::-1], across[::-1, ::-1], across[:, ::-1]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        assert_shows_scene(saved(Image.fromarray(pixels.copy()), format, exif=exif, quality=95))


def test_what_is_transparent_lies_on_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]], np.uint8))
    for file in saved(rgba), saved(rgba.convert("LA")), saved(rgba, "WEBP", lossless=True):
        assert shown(file)[0, :, 0].tolist() == [255, 0, 204]
    indexed = Image.frombytes("P", (2, 1), b"\0\1")
    indexed.putpalette([9, 9, 9, 7, 7, 7])
    keyed = saved(indexed.convert("RGB"), transparency=(9, 9, 9))
    for file in saved(indexed, transparency=0), saved(indexed, "GIF", transparency=0), keyed:
        assert shown(file)[0, :, 0].tolist() == [255, 7]


def test_cmyk_follows_its_profile():
    """The inks of this press are invisible: every mixture has L* = 100."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + b"\xff\x80\x80" * 2**4 + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    file = saved(Image.fromarray(SCENE).convert("CMYK"), "JPEG", icc_profile=profile)
    assert np.abs(shown(file).astype(int) - 255).max() <= 2


def icc_profile(space, **tags):
    """A display's, with tags that are numbers (a colour), or a gamma."""

    def fixed(*values):
        return struct.pack(f">{len(values)}i", *(round(value * 2**16) for value in values))

    start, table, data = 132 + 12 * len(tags), b"", b""
    for name, value in tags.items():
        body = (
            b"XYZ \0\0\0\0" + fixed(*value) if isinstance(value, tuple) else b"para" + bytes(8) + fixed(value)
        )
        table += struct.pack(">4sII", name.encode(), start + len(data), len(body))
        data += body
    header = (
        struct.pack(">I4xI", start + len(data), 0x04000000) + b"mntr" + space + b"XYZ " + bytes(12) + b"acsp"
    )
    return (
        header.ljust(68, b"\0") + fixed(*D50).ljust(60, b"\0") + struct.pack(">I", len(tags)) + table + data
    )


def srgb_levels(light):
    light = light.clip(0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB")])
def test_display_p3_is_converted(format, mode):
    primaries = (0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)
    tags = {f"{c}XYZ": xyz for c, xyz in zip("rgb", primaries, strict=True)} | {f"{c}TRC": 2.2 for c in "rgb"}
    to_srgb = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    colours = np.array([[[200, 110, 90], [120, 180, 100], [60, 70, 200], [255, 0, 0], [40] * 3]], np.uint8)
    expected = srgb_levels((colours / 255) ** 2.2 @ to_srgb.T)
    image = Image.fromarray(colours).convert(mode, palette=Image.Palette.ADAPTIVE)
    if mode == "RGBA":
        image.putalpha(51)
        expected = 204 + expected / 5
    file = saved(image, format, icc_profile=icc_profile(b"RGB ", wtpt=D50, **tags), lossless=True)
    assert np.abs(shown(file) - expected).max() < 1.5


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_grey_follows_its_profile(mode):
    levels = np.array([[0, 40, 128, 255]], np.uint8)
    image = (
        Image.fromarray(levels * np.uint16(257)) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    )
    file = saved(image, icc_profile=icc_profile(b"GRAY", wtpt=D50, kTRC=1.0))
    assert np.abs(shown(file) - srgb_levels(levels / 255)[..., None]).max() < 1.5


def test_a_profile_that_is_srgb_or_unusable_costs_no_conversion():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in srgb, srgb[:200], icc_profile(b"GRAY", wtpt=D50, kTRC=1.0):
        image = Image.open(io.BytesIO(saved(picture(8, 8), icc_profile=profile)))
        assert as_srgb(image, map) is image


def test_resizing_in_strips_is_pillows_to_the_last_bit(monkeypatch):
    monkeypatch.setattr(strips, "STRIP_PIXELS", 300)
    draws = random.Random(2)
    cases = [[draws.choice((32, draws.randint(12, 90))) for _ in range(4)] for _ in range(150)]
    with ThreadPoolExecutor(3) as pool:
        for width, height, *size in [*cases, (8, 900, 4, 896)]:
            image, size = picture(width, height), tuple(size)
            assert resized(image, size, False, pool.map) == image.resize(size).tobytes()
            if height < 100:
                padded = ImageOps.pad(image, size, color=(127, 127, 127))
                assert resized(image, size, True, pool.map) == padded.tobytes()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth=8, colour_type=2, rows=b"", extras=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + extras + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_sixteen_bits_are_scaled_and_not_clipped():
    levels = [0, 100 * 257, 65535]
    grey = png(3, 1, 16, 0, b"\0" + struct.pack(">3H", *levels))
    colour = png(1, 1, 16, 2, b"\0" + struct.pack(">3H", *levels))
    assert shown(grey)[0, :, 1].tolist() == shown(colour)[0, 0].tolist() == [0, 100, 255]


def test_a_png_may_carry_megabytes_of_metadata():
    metadata, image = PngImagePlugin.PngInfo(), picture(8, 6)
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    file = saved(image, pnginfo=metadata, icc_profile=bytes(2**21))
    assert decode(file, image.size, pads=False) == image.tobytes()


@pytest.mark.parametrize(
    ("depth", "colour_type", "key", "row"),
    [
        (2, 0, [2], bytes([0b10_00_0000])),
        (4, 0, [10], bytes([0xA0])),
        (16, 2, [0x8000] * 3, b"\x80\0" * 3 + bytes(6)),
    ],
    ids=["2-bit grey", "4-bit grey", "16-bit colour"],
)
def test_a_pngs_transparent_colour_is_known_at_every_depth(depth, colour_type, key, row):
    """ImageMagick saves a drawing of few greys with so few bits."""
    clear = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
    assert shown(png(2, 1, depth, colour_type, b"\0" + row, clear))[0, :, 0].tolist() == [255, 0]


def test_of_a_pngs_metadata_only_one_profile_is_inflated():
    packed = b"name\0\0" + zlib.compress(bytes(1000))
    extras = (chunk(b"iCCP", packed) + chunk(b"zTXt", packed)) * 5
    file = png(1, 1, 8, 0, b"\0\7", extras)
    with patch.object(zlib, "decompressobj", wraps=zlib.decompressobj) as inflate:
        assert decode(file[:-12] + extras + file[-12:], (1, 1), pads=False) == bytes([7] * 3)
    assert inflate.call_count == 1


def test_a_jpeg_with_endless_scans_is_refused():
    file = saved(picture(8, 8), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadImage, match="more than 100 scans"):
        shown(file[:-2] + last_scan * 100 + file[-2:])
    video = random.Random(0).randbytes(2**23)  # as a phone appends to a motion photo
    assert (shown(file + video) == shown(file)).all()


@pytest.mark.parametrize("size", [(2**24, 1), (1, 2**24)])
def test_a_line_of_millions_of_pixels_is_refused_from_its_header(size):
    with pytest.raises(BadImage, match="side of more than"):
        read_size(png(*size), 2**27)


def test_damage_anywhere_gives_an_image_or_a_refusal():
    draws, refused = random.Random(0), 0
    for format in "PNG", "JPEG", "WEBP", "GIF":
        file = saved(picture(40, 30), format)
        with pytest.raises(BadImage, match="damaged"):
            shown(file[: len(file) // 2])
        for _ in range(60):
            damaged = bytearray(file)
            damaged[draws.randrange(min(len(file), draws.choice((40, 10**6))))] ^= 1 << draws.randrange(8)
            try:
                shown(bytes(damaged))
            except BadImage:
                refused += 1
    assert refused > 40
    with pytest.raises(BadImage, match="not a PNG"):
        shown(saved(picture(4, 4), "TIFF"))


def test_a_gigapixel_is_refused_from_its_header_under_a_memory_cap(tmp_path):
    side, jpeg, gif = 40_000, saved(picture(8, 8), "JPEG"), saved(picture(8, 8), "GIF", disposal=2)
    frame = jpeg.index(b"\xff\xc0") + 5
    frames = chunk(b"acTL", struct.pack(">II", 2, 0))
    frames += chunk(b"fcTL", struct.pack(">5I2H2B", 0, side, side, 0, 0, 1, 1, 1, 0))
    files = {
        "png": png(side, side),
        "animated png": png(side, side, extras=frames),
        "below Pillow's limit": png(13_000, 13_000),
        "jpeg": jpeg[:frame] + struct.pack(">HH", side, side) + jpeg[frame + 4 :],
        "gif": gif.replace(struct.pack("<HH", 8, 8), struct.pack("<HH", side, side)),
    }
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    script = """
import pathlib, resource, sys, psutil
from moeserve.frontend.images.decoding import BadImage, read_size
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26,) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        read_size(path.read_bytes(), 2**27)
    except BadImage as error:
        print(error)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], env={"PYTHONPATH": PYTHONPATH}
    )
    assert printed.decode().splitlines() == ["has more than 134,217,728 pixels (--max-image-pixels)"] * 5


def random_sizes(count=3000):
    draws = random.Random(1)
    return [(int(2 ** draws.uniform(0, 14)), int(2 ** draws.uniform(0, 14))) for _ in range(count)]


@pytest.mark.parametrize("bounds", [(2**16, 2**24), (1024, 4096), (2**20, 2**20)])
def test_qwens_sizes_are_those_of_transformers(bounds):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    format = QwenImageFormat(0, (), (), 32, *bounds)
    for width, height in [*random_sizes(), (200, 1), (1920, 1080)]:
        if max(width, height) > 200 * min(width, height):
            with pytest.raises(ValueError, match="200"):
                format.fit(width, height)
            continue
        size = format.fit(width, height)
        assert size == smart_resize(height, width, 32, *bounds)[::-1]
        assert format.tokens(*size) <= format.max_tokens


def test_deepseeks_sizes_fill_but_never_pass_its_budget():
    for size in random_sizes():
        fitted = DEEPSEEK.fit(*size)
        assert min(fitted) > 0 and fitted[0] % 14 == fitted[1] % 14 == 0
        assert 100 < DEEPSEEK.tokens(*fitted) <= 1024
    as_in_vllm = {(1920, 1080): (1708, 966), (640, 480): (644, 490), (100, 100): (546, 546)}
    as_in_vllm |= {(1080, 2400): (840, 1862), (9000, 8): (18256, 28), (4, 9000): (42, 21462)}
    assert {size: DEEPSEEK.fit(*size) for size in as_in_vllm} == as_in_vllm
    for size in (1, 9000), (30_000, 1):
        width, height = DEEPSEEK.fit(*size)
        assert len(decode(saved(picture(*size)), (width, height), True)) == 3 * width * height
