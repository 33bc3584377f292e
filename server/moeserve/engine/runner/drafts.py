"""Guesses at each sequence's next tokens. They are written after its history, where the next step finds them.

A draft is accepted if the model samples that very token, so a drafter can change speed but never output.
"""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from moeserve.engine.runner.batch import BatchBuilder, ForwardOutput, Layout
from moeserve.engine.runner.state import SlotState
from moeserve.layers.batch import Batch
from moeserve.models.base import DraftHead
from moeserve_kernels.ops.step.batching import NO_DRAFT
from moeserve_kernels.ops.step.ngram_draft import NgramDraft
from moeserve_kernels.ops.step.sampling import SampledRows, Sampler


class Drafter(Protocol):
    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> None:
        """Draft for the step's sampling slots, whose new tokens have been accepted."""


class NgramDrafter:
    def __init__(self, lookup: NgramDraft) -> None:
        self._lookup = lookup

    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> None:
        self._lookup(state.tables, step.sampling_slots)


class MtpDrafter:
    """Drafts as many tokens as this step verified. Under load that is none, and it only fills its cache."""

    def __init__(self, head: DraftHead, sampler: Sampler, max_drafts: int) -> None:
        self._head, self._sampler, self._max_drafts = head, sampler, max_drafts

    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> None:
        layout, slots = step.layout, step.sampling_slots
        if layout.query_len <= self._max_drafts:  # the next step may verify more than are drafted now
            no_draft = (slots[:, None] != 0).int() * NO_DRAFT
            state.tables.history[state.ahead(slots, self._max_drafts)] = no_draft
        if layout.query_len == 1:
            self._head.fill(step.hidden, _with_next_tokens(step.batch))
            return
        hidden = self._head(step.hidden, _with_next_tokens(step.batch))
        sequences = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
        last_rows = (
            sequences
            + sequences.clamp(max=layout.decodes) * (layout.query_len - 1)
            + state.accepted[: len(slots)]
        )
        hidden = step.sampled(hidden).index_select(0, last_rows)
        lengths = state.tables.lengths[slots]
        most_sequences = len(slots) if layout.fixed_shapes else layout.max_rank_tokens
        one_each = Layout(len(slots), 1, most_sequences, layout.fixed_shapes)
        for depth in range(layout.query_len - 1):
            if depth:
                hidden = self._head(hidden, _with_next_tokens(batches.build(one_each, slots, skip=depth - 1)))
            # The draft takes the noise that the model will take at that position, so the two tend to agree.
            rows = SampledRows(slots, lengths + (depth - 1), state.knobs)
            draft = self._sampler.choose(self._head.logits(hidden).contiguous(), rows)
            state.tables.history[slots, lengths + depth] = draft.clamp(min=0)


def _with_next_tokens(batch: Batch) -> Batch:
    next_tokens: Tensor = batch.history[batch.token_slots, batch.positions + 1]
    return replace(batch, token_ids=next_tokens.clamp(min=0))
