# mypy: allow-untyped-defs
"""N-gram lookup with one block for each sequence."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.ops.step import batching
from moeserve_kernels.ops.step.batching import SlotTables
from moeserve_kernels.ops.step.ngram_draft.reference import NgramDraft, NgramDraftSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

_NO_DRAFT = tl.constexpr(batching.NO_DRAFT)
_ENDS = tl.constexpr(2**25)  # a match is ranked by one int32: its size, then where it ends


@triton.jit(do_not_specialize=["history_stride"])
def look_up_drafts(
    history, lengths, slots, history_stride,
    SHORTEST: tl.constexpr, LONGEST: tl.constexpr, DRAFTS: tl.constexpr, PADDED_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    slot = tl.load(slots + tl.program_id(0))
    if slot != 0:
        tokens, length = history + slot.to(tl.int64) * history_stride, tl.load(lengths + slot)
        merits = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, length, BLOCK):
            ends = start + tl.arange(0, BLOCK)
            matching, sizes = ends < length, tl.zeros((BLOCK,), tl.int32)
            for back in tl.static_range(1, LONGEST + 1):
                wanted = tl.load(tokens + tl.maximum(length - back, 0))
                matching &= (
                    tl.load(tokens + ends - back, mask=(ends < length) & (ends >= back), other=-1) == wanted
                )
                sizes += matching.to(tl.int32)
            merits = tl.maximum(merits, sizes * _ENDS + tl.where(sizes > 0, ends, 0))
        best = tl.max(merits)
        end, ahead = best % _ENDS, tl.arange(0, PADDED_DRAFTS)
        drafts = tl.where(
            best // _ENDS >= SHORTEST, tl.load(tokens + end + ahead % (length - end)), _NO_DRAFT
        )
        tl.store(tokens + length + ahead, drafts, mask=ahead < DRAFTS)


class TritonNgramDraft(TritonKernel[NgramDraftSpec], NgramDraft):
    def __call__(self, tables: SlotTables, slots: Tensor) -> None:
        spec = self.spec
        launch(
            look_up_drafts, (len(slots),), self.target,
            tables.history, tables.lengths, slots, tables.history.stride(0),
            SHORTEST=spec.shortest, LONGEST=spec.longest, DRAFTS=spec.drafts,
            PADDED_DRAFTS=triton.next_power_of_2(spec.drafts), BLOCK=2048, num_warps=8,
        )  # fmt: skip
