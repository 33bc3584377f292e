"""A step's work on the device: compute, choose, draft. Nothing here waits for it, so graphs can hold each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moeserve.engine.runner.batches import Batches, ForwardOutput
from moeserve.engine.runner.drafts import Drafter
from moeserve.engine.runner.layout import Layout
from moeserve.engine.runner.logits_processors import LogitsProcessors
from moeserve.engine.runner.pools import Pools
from moeserve.engine.runner.state import SlotState
from moeserve.engine.runner.transfer import ints, upload
from moeserve.models.base import Model
from moeserve.scheduler.plan import Chunk
from moeserve_kernels.ops.step.batching import Batcher
from moeserve_kernels.ops.step.sampling import SampledRows, Sampler, Scores

# A prompt is scored this many positions at a time, which bounds the memory for its logits.
SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class Machinery:
    """The parts that do not depend on the cache's size."""

    model: Model
    batcher: Batcher
    sampler: Sampler
    drafter: Drafter | None


class Sampled(NamedTuple):
    tokens: Tensor  # for each sampled row
    scores: Scores | None = None  # for the rows that asked


class Phases:
    def __init__(self, machinery: Machinery, state: SlotState, pools: Pools, max_drafts: int) -> None:
        self._parts, self._state, self._max_drafts = machinery, state, max_drafts
        self._batches = Batches(machinery.batcher, state, pools)

    def compute(self, layout: Layout) -> ForwardOutput:
        decode_slots = self._state.decode_slots[: layout.decodes]
        batch = self._batches.build(layout, decode_slots)
        model = self._parts.model
        return ForwardOutput(
            layout, batch, model.decoder(model.embed(batch.token_ids), batch).hidden, decode_slots
        )

    def choose(self, step: ForwardOutput, extras: LogitsProcessors | None = None) -> Sampled:
        """Sample every row, and extend each sequence by its confirmed drafts and one more token."""
        state, layout = self._state, step.layout
        logits = self._logits(step.sampled(step.hidden))
        rows = SampledRows(
            step.sampled(step.batch.token_slots), step.sampled(step.batch.positions), state.knobs
        )
        chosen = (
            self._sample(logits, rows, extras)
            if extras
            else Sampled(self._parts.sampler.choose(logits, rows))
        )
        self._parts.batcher.accept(
            state.tables,
            step.sampling_slots,
            layout.sampled_decodes,
            layout.width,
            chosen.tokens,
            state.accepted,
        )
        return chosen

    def draft(self, step: ForwardOutput) -> Tensor:
        """The drafts that each sampling slot holds for its next step."""
        assert self._parts.drafter is not None
        self._parts.drafter(step, self._state, self._batches)
        places = self._state.ahead(step.sampling_slots, self._max_drafts)
        return self._state.tables.history[places].clamp(min=0)

    def score_prompt(
        self, step: ForwardOutput, chunk: Chunk, first_token: int, count: int, top: int
    ) -> Iterator[Scores]:
        """Score the `count` tokens after the chunk's first, which is `first_token` on the token axis."""
        hidden = step.hidden[first_token : first_token + count]
        targets = self._state.tables.history[chunk.slot, chunk.start + 1 : chunk.start + 1 + count]
        for start in range(0, count, SCORED_AT_ONCE):
            part = slice(start, start + SCORED_AT_ONCE)
            yield self._parts.sampler.score(self._logits(hidden[part].clone()), targets[part], top)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._parts.model.logits(hidden).contiguous()

    def _sample(self, logits: Tensor, rows: SampledRows, extras: LogitsProcessors) -> Sampled:
        sampler, history = self._parts.sampler, self._state.tables.history
        if not extras.scored_rows:
            extras.adjust(sampler, logits, rows, history)
            return Sampled(sampler.choose(logits, rows))
        (scored,) = upload(logits.device, ints(extras.scored_rows))
        raw = logits.index_select(0, scored)
        extras.adjust(sampler, logits, rows, history)
        tokens = sampler.choose(logits, rows)
        top = max(top for _, top in extras.scored_sequences)
        return Sampled(tokens, sampler.score(raw, tokens.index_select(0, scored), top))
