"""Launches all_reduce.cu and all_gather.cu."""

import math
from functools import cache

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.peer.window import Window, window_bytes
from moeserve_kernels.ops.residual.norm import Norm
from moeserve_kernels.runtime.cuda.launch import CudaKernel, float_bits

SPLITS = 8  # CTAs that share a row
COLUMNS = 1024  # of a row, each a chunk
CHUNK_BYTES = 16  # what a thread moves
ROW_BYTES = COLUMNS * CHUNK_BYTES
# A second trip pays once one shot would send this much more than two, which NVLink moves in about 8 µs.
TWO_SHOT_SAVING_BYTES = 3 * 2**20


class PeerAllReduce:
    """The window holds `rows` rows. More take several launches."""

    def __init__(self, window: Window, target: Target, rows: int) -> None:
        self.window, self.rows, self._target = window, rows, target
        self.most_bytes = math.inf  # beyond which another transport is faster
        self._reduce, self._gather = _kernels(window.ranks, rows)

    @staticmethod
    def window_bytes(ranks: int, rows: int) -> int:
        slots = rows * COLUMNS // 32
        return window_bytes(4 * slots, 2 * 8 * slots * ranks, 2 * rows * ranks * ROW_BYTES)

    def serves(self, x: Tensor) -> bool:
        return x.nbytes % CHUNK_BYTES == 0 and x.nbytes <= self.most_bytes

    def fuses(self, x: Tensor, norm: Norm) -> bool:
        channels, format = x.shape[1], norm.output_format
        whole_groups = format is None or (format.group == 128 and channels % 128 == 0)
        fits = channels % 8 == 0 and 2 * channels <= ROW_BYTES
        return x.dtype == torch.bfloat16 and whole_groups and fits and self.serves(x)

    def all_reduce(self, x: Tensor, site: str) -> Tensor:
        """The sum of every rank's BF16 `x`, which it may overwrite."""
        assert x.dtype == torch.bfloat16
        x = x.contiguous()
        for part in _chunks(x).split(self.rows * COLUMNS):
            self._launch(part, COLUMNS, site, *[None] * 8)
        return x

    def add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float, site: str) -> Activations:
        """`norm.after_adding` of that sum."""
        assert self.fuses(x, norm) and residual.is_contiguous()
        (tokens, channels), spec = x.shape, norm.spec
        output = ActivationBuffer((tokens, channels), x.device, norm.output_format)
        wholes = x.contiguous(), residual, output.plain, output.values, output.scales
        for first in range(0, tokens, self.rows):
            part, stream, *outputs = (y if y is None else y[first : first + self.rows] for y in wholes)
            assert part is not None
            self._launch(
                part, channels // 8, site, stream, spec.weight, float_bits(spec.eps), float_bits(scale),
                *outputs, output.constants["POWER_OF_TWO"],
            )  # fmt: skip
        return output.rows

    def all_gather(self, x: Tensor, site: str) -> Tensor:
        """Every rank's `x`, stacked in rank order."""
        window, most = self.window, self.rows * COLUMNS
        gathered = x.new_empty(window.ranks, *x.shape)
        own, first = _chunks(x.contiguous()), _chunks(gathered[0])
        for part, into in zip(own.split(most), first.split(most), strict=True):
            grid = self._grid(-(-len(part) // COLUMNS))
            self._gather(grid, window.table, window.site(site), part, len(part), into, len(own))
        return gathered

    def _launch(self, x: Tensor, width: int, site: str, *epilogue: Tensor | int | None) -> None:
        window, chunks = self.window, x.nbytes // CHUNK_BYTES
        saving = x.nbytes * (window.ranks - 1) * (window.ranks - 2) // window.ranks
        self._reduce(
            self._grid(-(-chunks // width)), window.table, window.site(site), x, chunks, width,
            saving > TWO_SHOT_SAVING_BYTES, *epilogue,
        )  # fmt: skip

    def _grid(self, rows: int) -> tuple[int, int]:
        """Two SMs hold a row's threads, so the whole grid is resident."""
        return SPLITS * min(rows, self._target.num_sms // 2), 1


def _chunks(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8).view(-1, CHUNK_BYTES)


@cache
def _kernels(ranks: int, rows: int) -> list[CudaKernel]:
    size = PeerAllReduce.window_bytes(ranks, rows)
    constants = {"RANKS": ranks, "ROWS": rows, "WINDOW_BYTES": size}
    constants |= {"SPLITS": SPLITS, "THREADS": COLUMNS // SPLITS, "SHARED_BYTES": 256}
    return [CudaKernel(f"ops/peer/{name}.cu", **constants) for name in ("all_reduce", "all_gather")]
