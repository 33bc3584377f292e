"""Repacks weights into the blocks of 128 outputs by 128 inputs that the Hopper GEMMs copy whole."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.formats.weights import Fp4Weight, Fp8Weight

BLOCK = 128
# Keeps the temporaries of repacking far smaller than a layer's weights, which would else be allocated in the
# gaps that they leave and strand the rest.
VALUES_AT_ONCE = 2**25

# As `widen_fp4` has it: each BF16 pair of a fragment is the XOR of these left rotations of the stored word.
ROTATIONS = ((0,), (12,), (2, 6), (2, 8))
CODE_BITS = (6, 7, 8, 15, 22, 23, 24, 31)  # where the bits of a pair's two codes are then found


class WeightBlocks(NamedTuple):
    blocks: Tensor  # uint8
    block_scales: Tensor | None
    row_scales: Tensor | None


def lay_out(weight: Fp8Weight | Fp4Weight, w4a8: bool = False) -> WeightBlocks:
    return _lay_out_fp8(weight) if isinstance(weight, Fp8Weight) else _lay_out_fp4(weight, w4a8)


def _whole_panels(rows: Tensor) -> Tensor:
    """[..., outputs, width] as [panels, BLOCK, width], each expert's outputs padded with zeros."""
    if missing := -rows.shape[-2] % BLOCK:
        rows = pad(rows, (0, 0, 0, missing))
    return rows.reshape(-1, BLOCK, rows.shape[-1])


def _shuffle_rows(panels: Tensor, run: int) -> Tensor:
    """A lane's results come from every eighth pair of rows, so those get neighbouring outputs."""
    return panels.unflatten(1, (-1, 4, run // 8, 2)).transpose(2, 3).flatten(1, 4)


def _lay_out_fp8(weight: Fp8Weight) -> WeightBlocks:
    panels = _whole_panels(weight.values.view(torch.uint8))
    steps, device = panels.shape[2] // BLOCK, panels.device
    rows = _shuffle_rows(torch.arange(BLOCK, device=device)[None], 32)[0, :, None]
    chunks = torch.arange(8, device=device) ^ torch.arange(BLOCK, device=device)[:, None] % 8
    step = torch.arange(steps, device=device)[:, None, None]
    order = ((rows * steps + step) * 8 + chunks).flatten()
    # As complex doubles, a swizzled 16-byte chunk moves as one element.
    blocks = panels.contiguous().flatten(1).view(torch.complex128)[:, order].contiguous().view(torch.uint8)
    if weight.block == (BLOCK, BLOCK):
        return WeightBlocks(blocks, weight.scales.contiguous(), None)
    by_row = weight.scales.repeat_interleave(weight.block[0], dim=-2)[..., : weight.shape[-2], :]
    return WeightBlocks(
        blocks, torch.ones(len(panels), steps, device=device), _whole_panels(by_row).contiguous()
    )


def _lay_out_fp4(weight: Fp4Weight, w4a8: bool) -> WeightBlocks:
    """Each 16 outputs of a block are 1,024 bytes of codes, then 128 of scales, or 64 for FP8 inputs."""
    packed, scales = _whole_panels(weight.packed), _whole_panels(weight.scales.view(torch.uint8))
    inputs = weight.shape[-1]
    blocks = packed.new_empty(len(packed), inputs // BLOCK, BLOCK // 16, 1024 + (64 if w4a8 else 128))
    row_scales = _whole_panels(weight.row_scales[..., None]).clone()
    panels_at_once = max(VALUES_AT_ONCE // (BLOCK * inputs), 1)
    for first in range(0, 0 if packed.is_meta else len(packed), panels_at_once):
        part = slice(first, first + panels_at_once)
        if w4a8:
            blocks[part, ..., :1024] = _w4a8_codes(packed[part])
            blocks[part, ..., 1024:], gains = _w4a8_scales(scales[part])
        else:
            scale_bytes, gains = _unsigned_scales(scales[part], weight.group)
            blocks[part, ..., :1024] = _fragment_codes(packed[part])
            blocks[part, ..., 1024:] = _fragment_scales(scale_bytes)
        row_scales[part] *= gains
    return WeightBlocks(blocks, None, row_scales)


def _w4a8_codes(packed: Tensor) -> Tensor:
    """One word for each row, group of 32 inputs and quad lane: its two runs of four inputs, 16 apart."""
    # panel, slice, row half, quad, block, group, run, quad lane
    runs = _shuffle_rows(packed, 16).view(torch.int16).view(len(packed), 8, 2, 8, -1, 4, 2, 4)
    first, second = runs.permute(6, 0, 4, 1, 2, 5, 3, 7)
    values = torch.arange(2**16, device=packed.device)
    words = torch.zeros(first.shape, dtype=torch.int32, device=packed.device)
    for run, shift, first_sign in ((first, 0, 7), (second, 16, 3)):
        signs = torch.stack([(values >> 4 * i + 3 & 1) << 8 * i + first_sign for i in range(4)]).sum(dim=0)
        words |= ((values & 0x7777) << shift | signs).int()[run.int() & 0xFFFF]
    return words.flatten(3).view(torch.uint8)


def _w4a8_scales(exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's code 0.5 as an E5M2 byte, and each row's gain.

    The largest code spans four of E5M2's 30 exponents, so scales stop at 2^-26 of their row's largest.
    """
    top = exponents.amax(dim=2, keepdim=True).int()
    halves = (4 * (exponents - top + 27).clamp(min=1)).to(torch.uint8)
    # panel, slice, row half, quad, block, group
    split = _shuffle_rows(halves, 16).view(len(halves), 8, 2, 8, -1, 4)
    return split.permute(0, 4, 1, 3, 2, 5).flatten(3), torch.exp2(top - 140.0)


def _fragment_codes(packed: Tensor) -> Tensor:
    """One word for each step of 16 inputs and each lane, holding that lane's 16x16 fragment."""
    # panel, slice, row half, quad, block, step, input half, quad lane
    pairs = _shuffle_rows(packed, 16).view(len(packed), 8, 2, 8, -1, 8, 2, 4).permute(6, 2, 0, 4, 1, 5, 3, 7)
    words = torch.zeros(pairs.shape[2:], dtype=torch.int32, device=packed.device)
    for register, table in enumerate(torch.tensor(_stored_words(ROTATIONS), device=packed.device).int()):
        words ^= table[pairs[register // 2, register % 2].int()]
    step, quad = torch.arange(8, device=packed.device)[:, None], torch.arange(8, device=packed.device)
    return words[:, :, :, step, quad ^ step % 4 * 2].flatten(3).view(torch.uint8)


@cache
def _stored_words(rotations: tuple[tuple[int, ...], ...]) -> list[list[int]]:
    """For each pair of a fragment and each byte of two codes, the word that widens to those and to zeros.

    Widening is linear over XOR, so Gauss-Jordan elimination inverts it.
    """

    def widened(stored_bit: int) -> int:
        places = ((i, (stored_bit + by) % 32) for i, shifts in enumerate(rotations) for by in shifts)
        return sum(1 << 8 * i + CODE_BITS.index(place) for i, place in places if place in CODE_BITS)

    rows = [1 << 32 + bit | widened(bit) for bit in range(32)]  # a stored word above the codes that it gives
    for bit in range(32):
        pivot = rows.pop(next(i for i in range(bit, 32) if rows[i] >> bit & 1))
        rows = [row ^ pivot if row >> bit & 1 else row for row in rows]
        rows.insert(bit, pivot)
    tables = [[0] for _ in rotations]
    for bit, row in enumerate(rows):
        tables[bit // 8] += [word ^ row >> 32 for word in tables[bit // 8]]
    return tables


def _fragment_scales(scales: Tensor) -> Tensor:
    # panel, slice, row half, quad, block, later step, step
    split = _shuffle_rows(scales, 16).view(len(scales), 8, 2, 8, -1, 2, 4)
    return split.permute(0, 4, 1, 3, 6, 2, 5).flatten(3)


def _unsigned_scales(stored: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """A byte for each 16 inputs, with five bits of exponent and no subnormals, and each row's gain.

    The kernel reads byte b as the BF16 0x7000 | b << 4, so scales stop at 2^-29 of their row's largest.
    """
    if group == 32:
        bits = stored.int().repeat_interleave(2, dim=2) << 3
    else:
        bits = stored.view(torch.float8_e4m3fn).float().view(torch.int32) >> 20
    top_exponent = bits.amax(dim=2, keepdim=True) >> 3
    # The largest scale is read with exponent 2^126, which the codes' own 2^-126 cancels.
    gains = (top_exponent << 23).view(torch.float32)
    return (bits - (top_exponent - 29 << 3)).clamp(min=0).to(torch.uint8), gains
