# mypy: allow-untyped-defs
"""Looks up where each chosen expert lives, and counts the load on the way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.dispatch.reference import Locator, LocatorSpec
from moeserve_kernels.launch import TritonKernel, launch
from moeserve_kernels.triton_common import await_inputs

PICKS = 256


@triton.jit(do_not_specialize=["chosen", "picks", "columns", "first", "last"])
def _locate(
    chosen, picks, table, columns, first, last, counts, output, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    pick = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(chosen + pick, pick < picks, -1)
    place = tl.load(table + expert * columns + pick // TOP_K % columns, expert >= 0, -1)
    tl.atomic_add(counts + place, tl.full((BLOCK,), 1, tl.int64), expert >= 0, sem="relaxed")
    tl.store(output + pick, tl.where((place >= first) & (place < last), place - first, -1), pick < picks)


class TritonLocator(TritonKernel[LocatorSpec], Locator):
    def __call__(self, chosen: Tensor, counts: Tensor) -> Tensor:
        table, window, chosen = self.spec.table, self.spec.window, chosen.contiguous()
        output = torch.empty_like(chosen)
        launch(
            _locate, (triton.cdiv(chosen.numel(), PICKS),), self.target,
            chosen, chosen.numel(), table, table.shape[1], window.start, window.stop, counts, output,
            self.spec.top_k, PICKS,
        )  # fmt: skip
        return output
