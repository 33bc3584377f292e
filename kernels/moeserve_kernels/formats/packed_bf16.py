"""BF16 weights in 12 bits each, without loss.

Nearly all of a row's weights lie within 16 octaves of its largest, so four bits hold their exponents. The few
others are escapes: the packed row has a stand-in, and a list has the difference.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

OCTAVES = 16
# One thread adds a row's escapes, so a matrix with many zeros is faster unpacked.
MOST_ESCAPES = 128
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class PackedBf16:
    fragments: Tensor  # uint8 [rows / 16, columns / 64, 3, 32 lanes, 16]: see gemv_bf16.cuh
    scales: Tensor  # float32 [rows]: the power of two at or below each row's largest magnitude
    starts: Tensor  # int32 [rows + 1]: where each row's escapes begin
    columns: Tensor  # int32 [escapes]
    differences: Tensor  # float32 [escapes]


def packed_bytes(weight: Tensor) -> int:
    return weight.nbytes * 3 // 4


def pack(weight: Tensor) -> PackedBf16 | None:
    """None if it has too many escapes. Columns must come in multiples of 64."""
    tiles, steps = -(-len(weight) // 16), weight.shape[1] // 64
    fragments = weight.new_empty(tiles, steps, 3, 32, 16, dtype=torch.uint8)
    parts = []
    for rows, packed in zip(weight.split(ROWS_AT_ONCE), fragments.split(ROWS_AT_ONCE // 16), strict=True):
        bits = rows.view(torch.int16).int()
        exponents = bits >> 7 & 255
        top = exponents.amax(dim=1, keepdim=True)
        scales = (top << 23).view(torch.float32)
        escaped = (exponents <= top - OCTAVES) | (exponents == 0)
        codes = torch.where(escaped, 0, bits - (top - OCTAVES + 1 << 7))
        differences = torch.where(escaped, rows - scales * 2.0 ** (1 - OCTAVES), 0)
        counts = differences.count_nonzero(dim=1)
        if counts.max() > MOST_ESCAPES:
            return None
        packed.copy_(_fragments(pad(codes, (0, 0, 0, -len(rows) % 16))))
        places = differences.nonzero(as_tuple=True)
        parts.append((scales[:, 0], counts, places[1].int(), differences[places]))
    scales, counts, columns, differences = map(torch.cat, zip(*parts, strict=True))
    return PackedBf16(fragments, scales, pad(counts.cumsum(0), (1, 0)).int(), columns, differences)


def _fragments(codes: Tensor) -> Tensor:
    """A lane gets the low bytes of its upper row, those of its lower row, and the high nibbles of both."""
    # To [tile, step, upper or lower, quad, quad lane, run, 8].
    codes = codes.view(-1, 2, 8, codes.shape[1] // 64, 2, 4, 8).permute(0, 3, 1, 2, 5, 4, 6)
    low, high = codes.to(torch.uint8), (codes >> 8 & 0x87).to(torch.uint8)
    # A run's second four high bytes fill the gaps in its first four, rotated left by four bits.
    first, second = high[..., :4], high[..., 4:]
    nibbles = first | second << 4 | second.roll(1, dims=-1) >> 4
    planes = (
        low.flatten(2).unflatten(2, (2, 32, 16)),
        nibbles.movedim(2, 4).flatten(2).unflatten(2, (1, 32, 16)),
    )
    return torch.cat(planes, dim=2)
