"""Guesses at each sequence's next tokens. They are written after its history, where the next step finds them.

A draft is accepted if the model samples that very token, so a drafter can change speed but never output.
A head drafts as many tokens as its step verified. If that is none, it only keeps its cache current.
The runner then prunes those that are unlikely to be accepted.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve.engine.runner.batch import BatchBuilder, ForwardOutput, Layout
from moeserve.engine.runner.images import StepImages
from moeserve.engine.runner.state import SlotState
from moeserve.engine.runner.transfer import ALIGNMENT
from moeserve.layers.batch import Batch
from moeserve.layers.decoder import DecoderOutput
from moeserve.models.base import BlockDraftHead, DraftHead, Model
from moeserve.scheduler.plan import Capacity
from moeserve_kernels.ops.step.ngram_draft import NgramDraft
from moeserve_kernels.ops.step.sampling import SampledRows, Sampler


class Drafter(ABC):
    taps: Sequence[int] = ()  # for the model's decoder

    def allocate(self, capacity: Capacity, images: StepImages | None) -> None:  # noqa: B027
        """Make any buffers, before the first step."""

    def read(self, output: DecoderOutput, batch: Batch) -> None:  # noqa: B027
        """Ends each forward pass. Only the hidden state outlives it, since every graph keeps its outputs."""

    @abstractmethod
    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> Tensor | None:
        """Draft for the step's sampling slots, whose new tokens have been accepted.

        Returns its confidences, if it has any, as `DraftedStep` takes them.
        """


class NgramDrafter(Drafter):
    def __init__(self, lookup: NgramDraft) -> None:
        self._lookup = lookup

    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> None:
        self._lookup(state.tables, step.sampling_slots)


class HeadDrafter(Drafter):
    def __init__(self, sampler: Sampler, max_drafts: int) -> None:
        self._sampler, self._max_drafts = sampler, max_drafts

    def _choose(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SlotState) -> Tensor:
        """Sample a draft with the model's own random noise for that position, so that they tend to agree."""
        rows = SampledRows(slots, positions, state.knobs)
        return self._sampler.choose(logits.contiguous(), rows).clamp(min=0)


class MtpDrafter(HeadDrafter):
    """Runs the head over the step's tokens, and then once more for each further draft."""

    def __init__(self, model: Model, head: DraftHead, sampler: Sampler, max_drafts: int) -> None:
        super().__init__(sampler, max_drafts)
        self._model, self._head = model, head
        self._streams: Tensor | None = None

    def allocate(self, capacity: Capacity, images: StepImages | None) -> None:
        self._images = images
        if self._head.reads_streams:
            table, tokens = self._model.embed.table, max(capacity.max_padded_tokens, 1 + self._max_drafts)
            self._streams = table.new_zeros(tokens, self._model.decoder.streams or 1, table.shape[1])

    def read(self, output: DecoderOutput, batch: Batch) -> None:
        if self._streams is not None:
            self._streams[: len(output.streams)] = output.streams

    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> None:
        layout, slots = step.layout, step.sampling_slots
        hidden = step.hidden if self._streams is None else self._streams[: len(step.hidden)]
        next_tokens = step.batch.history[step.batch.token_slots, step.batch.positions + 1].clamp(min=0)
        embedded = self._model.embed(next_tokens)
        if self._images:
            self._images.insert(embedded, layout, skip=1)
        if layout.query_len == 1:
            self._head.fill(hidden, embedded, step.batch)
            return
        sequences = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
        first_rows = sequences + sequences.clamp(max=layout.decodes) * (layout.query_len - 1)
        hidden = step.sampled(self._head(hidden, embedded, step.batch))
        hidden = hidden.index_select(0, first_rows + state.accepted[: len(slots)])
        positions, one_each = state.tables.lengths[slots] - 1, _of_sampling_slots(step, 1)
        for depth in range(layout.query_len - 1):
            draft = self._choose(self._head.logits(hidden), slots, positions, state)
            positions = positions + 1
            state.tables.history[slots, positions] = draft
            if depth < layout.query_len - 2:
                hidden = self._head(hidden, self._model.embed(draft), batches.build(one_each, slots, depth))


class BlockDrafter(HeadDrafter):
    """Runs the head once, always on a block of `max_drafts`, and then draws from left to right."""

    def __init__(self, head: BlockDraftHead, sampler: Sampler, max_drafts: int) -> None:
        super().__init__(sampler, max_drafts)
        self._head, self.taps = head, head.taps

    def read(self, output: DecoderOutput, batch: Batch) -> None:
        self._head.fill(output.taps, batch.tail.batch if batch.tail else batch)

    def __call__(self, step: ForwardOutput, state: SlotState, batches: BatchBuilder) -> Tensor | None:
        slots, count, width = step.sampling_slots, step.layout.query_len - 1, self._max_drafts
        if not count:
            return None
        block = batches.build(_of_sampling_slots(step, width), slots, placeholder=self._head.placeholder)
        positions = _aligned_rows(block.positions.view(-1, width).T[:count])
        hidden = (
            self._head(block).unflatten(0, (-1, width)).transpose(0, 1)[:count].contiguous().flatten(0, 1)
        )
        drafts = [block.token_ids[::width]]
        for logits, position in zip(self._head.logits(hidden).chunk(count), positions, strict=True):
            drafts.append(self._choose(self._head.bias(logits, drafts[-1]), slots, position, state))
        tokens = torch.stack(drafts)
        state.tables.history[:, 1:][slots, positions] = tokens[1:]
        confidences = self._head.confidence(hidden, tokens[:-1].flatten())
        return None if confidences is None else confidences.view(count, -1)


def _aligned_rows(values: Tensor) -> Tensor:
    """A copy of a matrix, any row of which a kernel can take without being compiled anew."""
    rows, columns = values.shape
    padding = -columns % (ALIGNMENT // values.itemsize)
    return values.new_empty(rows, columns + padding)[:, :columns].copy_(values)


def _of_sampling_slots(step: ForwardOutput, query_len: int) -> Layout:
    """A layout for the draft head, with one decode for each sequence that this step samples."""
    layout, count = step.layout, len(step.sampling_slots)
    most_sequences = count if layout.fixed_shapes else layout.max_rank_tokens
    return Layout(count, query_len, most_sequences * query_len, layout.fixed_shapes)
