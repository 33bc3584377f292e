"""Where a plan's tokens go on the token axis: the decodes, their padding, then the chunks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.transfer import ints, upload
from moeserve.scheduler.plan import NULL_SLOT, StepPlan
from moeserve_kernels.paging import Chunks


@dataclass(frozen=True)
class Prefill:
    """What a step with chunks needs, beyond the state on the device."""

    chunks: Chunks
    tokens: Tensor  # [the chunks' tokens, 2]: a slot and a position
    sampling_slots: Tensor  # the decodes, then the chunks that sample
    sampled_tokens: Tensor  # those on the token axis whose logits are needed


@dataclass(frozen=True)
class Layout:
    decodes: int  # padding included
    width: int  # tokens for each decode
    max_rank_tokens: int
    fixed_shapes: bool  # every rank that shares experts has this same layout
    prefill: Prefill | None = None

    @classmethod
    def of_decodes(cls, decodes: int, width: int) -> "Layout":
        return cls(decodes, width, decodes * width, fixed_shapes=True)


def lay_out(plan: StepPlan, shape: StepShape, graph_sizes: Sequence[int], device: torch.device) -> Layout:
    """`graph_sizes` are the numbers of decodes for which graphs of this width exist, in rising order."""
    width = 1 + shape.num_drafts
    if shape.decode_only and not plan.chunks:
        decodes = max(shape.max_tokens // width, 1)
        fitting = bisect_left(graph_sizes, decodes)
        return Layout.of_decodes(graph_sizes[fitting] if fitting < len(graph_sizes) else decodes, width)
    # No kernel ever sees an empty batch: an idle rank runs one decode of padding.
    decodes = len(plan.decode_slots) if plan.num_tokens else 1
    prefill = _prefill(plan, width, device) if plan.chunks else None
    return Layout(decodes, width, max(shape.max_tokens, width), shape.decode_only, prefill)


def _prefill(plan: StepPlan, width: int, device: torch.device) -> Prefill:
    decode_tokens = len(plan.decode_slots) * width
    slots = tuple(chunk.slot for chunk in plan.chunks)
    lengths = tuple(chunk.start + chunk.length for chunk in plan.chunks)
    starts = tuple(accumulate((chunk.length for chunk in plan.chunks), initial=decode_tokens))

    shifts = [(slot, length - end) for slot, length, end in zip(slots, lengths, starts[1:], strict=True)]
    tokens = np.repeat(np.array(shifts, np.int32), np.diff(starts), axis=0)
    tokens[:, 1] += np.arange(decode_tokens, starts[-1], dtype=np.int32)
    ends = [end - 1 for chunk, end in zip(plan.chunks, starts[1:], strict=True) if chunk.samples]
    sampled = [*range(decode_tokens), *ends] or [0]  # if nothing samples, one row of padding does

    arrays = map(ints, (slots, lengths, starts, plan.sampling_slots or [NULL_SLOT], sampled))
    sent_slots, sent_lengths, sent_starts, sampling_slots, sampled_tokens, sent_tokens = upload(
        device, *arrays, tokens
    )
    chunks = Chunks(sent_slots, sent_lengths, sent_starts, slots, lengths, starts)
    return Prefill(chunks, sent_tokens, sampling_slots, sampled_tokens)
