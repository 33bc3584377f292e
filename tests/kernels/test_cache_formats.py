"""Every cache format's bytes, against layouts worked out by hand."""

import struct

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.ops.attention.rotary import CacheWriter, CacheWriterSpec
from moeserve_kernels.ops.attention.rotary.triton_rotary import TritonCacheWriter
from moeserve_kernels.sparse_mla import page_bytes

# Group g holds a pattern of four times 2^(g % 5), so that its scale is that power of two.
E4M3, E4M3_BYTES = [448, -1, 1.5, 0], bytes([0x7E, 0xB8, 0x3C, 0x00])
E2M1, E2M1_BYTES = [6, -0.5, 1.5, 0], bytes([0x97, 0x03])
TAIL, TAIL_BF16, TAIL_E4M3 = [1, -2] * 32, bytes([0x80, 0x3F, 0x00, 0xC0]) * 32, bytes([0x38, 0xC0]) * 32


def scaled(pattern, group, groups):
    return [value * 2 ** (g % 5) for g in range(groups) for value in pattern * (group // 4)]


F32_SCALES = struct.pack("<4f", 1, 2, 4, 8)
UE8M0_SCALES = bytes(127 + g % 5 for g in range(16))
E4M3_SCALES = bytes(0x38 + 8 * (g % 5) for g in range(32))
DEALT_SCALES = bytes(E4M3_SCALES[4 * (place % 8) + place // 8] for place in range(32))

# A format's row, the size of a page of four, and the offsets of what row 1 of a page is stored as.
LAYOUTS = {
    "bf16": (TAIL * 9, 4608, {1152: TAIL_BF16 * 9}),
    "bf16-512": (TAIL * 8, 4096, {1024: TAIL_BF16 * 8}),
    "fp8": (E4M3 * 128 + TAIL, 2304, {576: E4M3_BYTES * 128 + TAIL_E4M3}),
    "v3.2": (scaled(E4M3, 128, 4) + TAIL, 2624, {656: E4M3_BYTES * 128 + F32_SCALES + TAIL_BF16}),
    "v3.2-no-rope": (scaled(E4M3, 128, 4), 2112, {528: E4M3_BYTES * 128 + F32_SCALES}),
    "v3.2-nvfp4": (scaled(E2M1, 16, 32) + TAIL, 1408, {352: E2M1_BYTES * 128 + TAIL_E4M3 + DEALT_SCALES}),
    "v4": (
        scaled(E4M3, 64, 7) + TAIL,
        2880,
        {576: E4M3_BYTES * 112 + TAIL_BF16, 2304 + 8: UE8M0_SCALES[:7] + b"\0"},
    ),
    "v4.1": (scaled(E4M3, 32, 16), 2112, {528: E4M3_BYTES * 128 + UE8M0_SCALES}),
    "v4.1-footer": (scaled(E4M3, 32, 16), 2560, {512: E4M3_BYTES * 128, 2048 + 16: UE8M0_SCALES}),
    "v4.1-fp4": (scaled(E2M1, 16, 32), 1152, {288: E2M1_BYTES * 128 + E4M3_SCALES}),
    "v4.1-fp4-footer": (scaled(E2M1, 16, 32), 1280, {256: E2M1_BYTES * 128, 1024 + 32: E4M3_SCALES}),
    "index-fp8": (E4M3 * 32, 640, {128: E4M3_BYTES * 32, 512 + 4: F32_SCALES[:4]}),
}
writers = pytest.mark.parametrize("writer", [CacheWriter, TritonCacheWriter])


def written(writer, name, x, rows, target):
    cache = LatentCache.poisoned(2, FORMATS[name], 4, target.device)
    rows = torch.tensor(rows, dtype=torch.int32, device=target.device)
    writer(CacheWriterSpec(FORMATS[name], 4), target)(x.to(target.device), cache.pages, rows)
    return cache


def test_every_format_has_a_layout_here():
    assert LAYOUTS.keys() == FORMATS.keys()


@writers
@pytest.mark.parametrize("name", LAYOUTS)
def test_bytes(target, writer, name):
    values, size, fields = LAYOUTS[name]
    expected = bytearray(b"\xff" * 2 * size)
    for offset, data in fields.items():
        expected[size + offset : size + offset + len(data)] = data
    cache = written(writer, name, torch.tensor([values, values], dtype=torch.bfloat16), [5, -1], target)
    assert page_bytes(name, 4) == size
    assert bytes(cache.pages.flatten().tolist()) == expected
    assert cache.read(torch.tensor([5, -1], device=target.device)).tolist() == [values, [0] * len(values)]


@writers
@pytest.mark.parametrize(
    ("name", "peak", "offset", "stored"),
    [
        ("v3.2", 448 * 0.75, 513, struct.pack("<f", 0.75)[1:]),  # the mantissa is kept
        ("v4.1", 450, 512, bytes([128])),  # rounded up
        ("v4.1", 0, 512, bytes([127 - 22])),  # the floor of 1e-4 is on the peak
        ("v4.1-fp4", 0, 256, bytes([1])),
        ("v4.1-fp4", 6.25, 256, bytes([0x38])),  # rounded to the nearest
    ],
)
def test_how_scales_round(target, writer, name, peak, offset, stored):
    x = torch.full((1, FORMATS[name].channels), peak, dtype=torch.bfloat16)
    assert (
        bytes(written(writer, name, x, [0], target).pages[0, offset : offset + len(stored)].tolist())
        == stored
    )


@writers
def test_fp4_ties_go_to_the_even_code(target, writer):
    x = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5] * 64], dtype=torch.bfloat16)
    cache = written(writer, "v4.1-fp4", x, [0], target)
    assert cache.read(torch.tensor([0], device=target.device))[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, -4]


@pytest.mark.parametrize("name", FORMATS)
def test_both_writers_give_the_same_bytes(target, name):
    x = probe_rows(target, 3, FORMATS[name].channels) * torch.tensor(
        [[2**-9], [1], [64]], device=target.device
    )
    ours, reference = (
        written(writer, name, x.bfloat16(), [7, 0, 2], target) for writer in (TritonCacheWriter, CacheWriter)
    )
    assert torch.equal(ours.pages, reference.pages)
