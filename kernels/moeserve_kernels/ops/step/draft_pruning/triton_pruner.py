# mypy: allow-untyped-defs
"""Draft pruning with a warp for each sequence and a lane for each draft. Its launch is all that it costs."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.ops.step import batching
from moeserve_kernels.ops.step.batching import SlotTables
from moeserve_kernels.ops.step.draft_pruning import reference
from moeserve_kernels.ops.step.draft_pruning.reference import DraftedStep, DraftRecord, Pruner, PrunerSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

_NO_DRAFT = tl.constexpr(batching.NO_DRAFT)
_DEFAULT_LOGIT = tl.constexpr(reference.DEFAULT_LOGIT)
_DECAY = tl.constexpr(reference.DECAY)
_PRIOR = tl.constexpr(reference.PRIOR)
_POOLED_TRIES = tl.constexpr(reference.POOLED_TRIES)


@triton.jit
def _shift(tried, right, expected):
    return tl.log(
        (_PRIOR + right) * (_PRIOR + tried - expected) / ((_PRIOR + expected) * (_PRIOR + tried - right))
    )


@triton.jit
def _tally(entries, outcome, judged, decoding, held):
    tally = tl.load(entries, mask=held & decoding, other=0.0)
    tally = tl.where(judged & decoding, _DECAY * tally + outcome, tally)
    tl.store(entries, tally, mask=held)
    return tally


@triton.jit(do_not_specialize=["history_stride", "num_decodes", "count", "confident"])
def prune_drafts(
    history, lengths, slots, accepted, confidences, unpruned,
    last_drafts, last_promised, all_tried, all_right, all_expected,
    history_stride, num_decodes, count, confident, least_chance,
    DRAFTS: tl.constexpr, PADDED_DRAFTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    sequence, depths = tl.program_id(0), tl.arange(0, PADDED_DRAFTS)
    slot, confirmed = tl.load(slots + sequence), tl.load(accepted + sequence)
    held, decoding = (depths < DRAFTS) & (slot != 0), sequence < num_decodes
    ahead = history + slot.to(tl.int64) * history_stride + tl.load(lengths + slot) + depths
    entries = slot * DRAFTS + depths

    earlier = tl.load(last_drafts + entries, mask=held, other=_NO_DRAFT)
    judged = (depths <= confirmed) & (earlier != _NO_DRAFT)
    matches = earlier == tl.load(ahead - 1 - confirmed, mask=judged, other=0)
    promised = tl.load(last_promised + entries, mask=held, other=0.0)
    tried = _tally(all_tried + entries, 1.0, judged, decoding, held)
    right = _tally(all_right + entries, matches.to(tl.float32), judged, decoding, held)
    expected = _tally(all_expected + entries, promised, judged, decoding, held)
    pooled = _shift(tl.sum(tried), tl.sum(right), tl.sum(expected))
    shifts = pooled + (_shift(tried, right, expected) - pooled) * tried / (tried + _POOLED_TRIES)

    logits = tl.load(confidences + depths * tl.num_programs(0) + sequence, depths < confident, _DEFAULT_LOGIT)
    logits = tl.where(logits == logits, logits, _DEFAULT_LOGIT)
    likely = tl.cumprod(tl.sigmoid(logits + shifts), 0) >= least_chance
    drafts = tl.load(ahead, mask=held & (depths < count), other=_NO_DRAFT)
    tl.store(ahead, tl.where(likely, drafts, _NO_DRAFT), mask=held)
    tl.store(last_drafts + entries, drafts, mask=held)
    tl.store(last_promised + entries, tl.sigmoid(logits), mask=held)
    tl.store(unpruned + sequence * DRAFTS + depths, tl.maximum(drafts, 0), mask=depths < DRAFTS)


class TritonPruner(TritonKernel[PrunerSpec], Pruner):
    def __call__(self, tables: SlotTables, record: DraftRecord, step: DraftedStep) -> Tensor:
        most, given = self.spec.max_drafts, step.confidences
        unpruned = step.slots.new_empty(len(step.slots), most)
        confidences, confident = (record.promised, 0) if given is None else (given, step.drafts)
        launch(
            prune_drafts, (len(step.slots),), self.target,
            tables.history, tables.lengths, step.slots, step.accepted, confidences, unpruned, *record,
            tables.history.stride(0), step.decodes, step.drafts, confident, float(self.spec.least_chance),
            DRAFTS=most, PADDED_DRAFTS=max(triton.next_power_of_2(most), 2), num_warps=1,
        )  # fmt: skip
        return unpruned
