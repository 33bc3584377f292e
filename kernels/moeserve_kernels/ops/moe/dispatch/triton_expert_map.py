# mypy: allow-untyped-defs
"""Maps [tokens, top_k] ids to physical experts by a table, and counts the load. Bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.ops.moe.dispatch.reference import ExpertMap, ExpertMapSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

BLOCK = 256


@triton.jit(do_not_specialize=["chosen", "total", "columns", "first", "last"])
def _locate(
    chosen, total, table, columns, first, last, counts, output, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(chosen + index, index < total, -1)
    place = tl.load(table + expert * columns + index // TOP_K % columns, expert >= 0, -1)
    tl.atomic_add(counts + place, tl.full((BLOCK,), 1, tl.int64), expert >= 0, sem="relaxed")
    tl.store(output + index, tl.where((place >= first) & (place < last), place - first, -1), index < total)


class TritonExpertMap(TritonKernel[ExpertMapSpec], ExpertMap):
    def __call__(self, chosen: Tensor, counts: Tensor) -> Tensor:
        table, window, chosen = self.spec.table, self.spec.window, chosen.contiguous()
        output = torch.empty_like(chosen)
        launch(
            _locate, (triton.cdiv(chosen.numel(), BLOCK),), self.target,
            chosen, chosen.numel(), table, table.shape[1], window.start, window.stop, counts, output,
            self.spec.top_k, BLOCK,
        )  # fmt: skip
        return output
