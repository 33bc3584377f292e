"""BF16 GEMMs through oneDNN, on weights that are packed once. Plain `linear` repacks them at each call."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE_ROWS = 16
SIZES_PER_DOUBLING = 8


def takes_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedWeight:
    """Multiplies BF16 rows by its transpose. Sums stay in float32 until the BF16 result is stored."""

    def __init__(self, values: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(values.contiguous(), TILE_ROWS)

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self._packed, None, activation, [], "")

    def times(self, x: Tensor, factor: Tensor) -> Tensor:
        """The result, multiplied elementwise by `factor`."""
        return torch.ops.mkldnn._linear_pointwise.binary(x, factor, self._packed, None, "mul")


def on_padded_rows(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """oneDNN compiles for some milliseconds at each new row count, so it is shown only a few counts."""

    def padded(x: Tensor) -> Tensor:
        if (count := x.shape[0]) <= TILE_ROWS:
            return function(x)
        step = max(TILE_ROWS, (1 << count.bit_length() - 1) // SIZES_PER_DOUBLING)
        return function(pad(x, (0, 0, 0, -count % step)))[:count]

    return padded
