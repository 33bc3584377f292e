"""A step is a forward pass, sampling and drafting. None waits for the device, so each can be a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from moeserve.engine.interface import StepShape
from moeserve.engine.runner import graphs
from moeserve.engine.runner.batch import BatchBuilder, ForwardOutput, GraphKey, Layout
from moeserve.engine.runner.drafts import Drafter
from moeserve.engine.runner.encoder import ImageEncoder
from moeserve.engine.runner.graphs import StepGraphs
from moeserve.engine.runner.images import GRAPH_SPANS, StepImages, needs_own_graph
from moeserve.engine.runner.roofline import Roofline
from moeserve.engine.runner.sampling import PendingResult, Sampled, StepOptions, StepSampler
from moeserve.engine.runner.state import SlotState
from moeserve.engine.runner.synthetic_acceptance import SyntheticAcceptance
from moeserve.engine.runner.transfer import CopyEvent, download
from moeserve.layers.caches import Pool
from moeserve.models.base import Model
from moeserve.parallel.links import Links
from moeserve.parallel.load import ExpertLoad
from moeserve.scheduler.plan import Capacity, StepPlan, TokenMasks
from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.ops.step.batching import Batcher
from moeserve_kernels.ops.step.draft_pruning import DraftedStep, DraftRecord, Pruner
from moeserve_kernels.ops.step.sampling import SampledRows, Sampler, Scores

# A prompt is scored this many positions at a time, which bounds the memory for its logits.
SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class RunnerParts:
    """All that does not depend on the cache's size."""

    model: Model
    pools: Sequence[Pool]
    batcher: Batcher
    sampler: Sampler
    drafter: Drafter | None
    pruner: Pruner | None
    graph_limits: Sequence[GraphLimit]
    reach: int | None  # how much of a chunk the last layers need, if not all
    processed_logprobs: bool
    roofline: Roofline
    load: ExpertLoad
    encoder: ImageEncoder | None = None
    synthetic: SyntheticAcceptance | None = None
    links: Links | None = None


class ModelRunner:
    def __init__(self, parts: RunnerParts, capacity: Capacity) -> None:
        self.capacity, self.vocab_size = capacity, parts.sampler.vocab_size
        self.device = device = parts.sampler.target.device
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        self.state = SlotState(capacity, parts.pools, self.vocab_size, device)
        self.pools = self.state.pools
        self.graphs: dict[GraphKey, StepGraphs] = {}
        self.image_graphs: dict[GraphKey, StepGraphs] = {}  # for steps with `Batch.image_spans`
        self._parts = parts
        self._batches = BatchBuilder(parts.batcher, self.state, capacity, parts.graph_limits, parts.reach)
        self._sampler = StepSampler(parts.sampler, parts.processed_logprobs)
        self._images: StepImages | None = None
        if parts.encoder:
            shifts = self.state.tables.rope_shifts
            self._images = StepImages(parts.encoder, capacity, shifts, parts.model.embed.table)
        self._launched: tuple[StepPlan, ForwardOutput, StepGraphs | None] | None = None
        self._draft_record = DraftRecord.empty(1 + capacity.num_slots, capacity.max_drafts, device)
        if parts.drafter:
            parts.drafter.allocate(capacity, self._images)

    @torch.inference_mode()
    def forward(self, plan: StepPlan, shape: StepShape) -> None:
        self.state.apply(plan)
        for admission in plan.admissions:
            self._sampler.admit(admission)
        layout = self._batches.lay_out(plan, shape)
        spans = self._images.prepare(plan, layout) if self._images else None
        usable = self.graphs if spans is None else self.image_graphs if len(spans) == GRAPH_SPANS else {}
        captured = usable.get(layout.key) if layout.key else None
        self._launched = plan, captured.forward() if captured else self._forward(layout, spans), captured

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> PendingResult:
        assert self._launched is not None
        (plan, step, captured), self._launched = self._launched, None
        options = self._sampler.prepare(plan, step.layout, masks)
        if captured and options.fits_graph:
            sampled = captured.sample_adjusted() if options.adjusts else captured.sample()
        else:
            sampled = self._sample(step, options)
        prompt_scores = self._score_prompts(plan, step)
        drafts = None
        if self._parts.drafter:
            drafts = download(captured.draft() if captured and captured.draft else self._draft(step))
        self._parts.load.end_step()
        verified = step.layout.decodes and step.layout.query_len > 1
        return PendingResult(
            plan,
            step.layout,
            options,
            tokens=download(sampled.tokens),
            accepted=download(self.state.accepted[: len(step.sampling_slots)]) if verified else None,
            scores=Scores(*map(download, sampled.scores)) if sampled.scores else None,
            prompt_scores=prompt_scores,
            drafts=drafts,
            floor_seconds=self._parts.roofline.seconds(plan),
            expert_imbalance=self._parts.load.imbalance,
            expert_moves=self._parts.load.moves,
            faults=self._parts.links.faults() if self._parts.links else None,
            copied=CopyEvent(self.device),
        )

    def idle(self) -> None:
        self._parts.load.idle()

    @torch.inference_mode()
    def capture_graphs(self, keys: Sequence[GraphKey]) -> None:
        """No slot may be decoding, so that every row is padding.

        All graphs share one pool of memory, which the largest sizes first. That is safe because a step's
        graphs run together, and its results are copied out before another step's run.
        """
        self.state.apply(StepPlan())
        kinds = set()
        with graphs.capturing() as pool:
            for key in sorted(keys, key=lambda key: key.tokens, reverse=True):
                layout = self._batches.padded(StepPlan(), key)
                if (kind := (key.chunk_tokens > 0, key.tokens.bit_length() > 5)) not in kinds:
                    kinds.add(kind)  # libraries set up each stream when first used, which a capture forbids
                    self._run_eagerly(layout)
                self.graphs[key] = self._capture(layout, pool)
                if self._images and needs_own_graph(self._images.tower, key):
                    self.image_graphs[key] = self._capture(layout, pool, self._images.graph_spans)
        self._batches.pad_to(keys)

    def _forward(self, layout: Layout, spans: Tensor | None = None) -> ForwardOutput:
        model, decode_slots = self._parts.model, self.state.decode_slots[: layout.decodes]
        batch = self._batches.build(layout, decode_slots)
        embedded = model.embed(batch.token_ids)
        if self._images:
            self._images.insert(embedded, layout)
        if spans is not None:
            batch = batch.with_spans(spans)
        drafter = self._parts.drafter
        output = model.decoder(embedded, batch, drafter.taps if drafter else ())
        if drafter:
            drafter.read(output, batch)
        slots = layout.prefill.sampling_slots if layout.prefill else decode_slots
        return ForwardOutput(layout, replace(batch), output.hidden, slots)  # the copy drops the layers' plans

    def _sample(self, step: ForwardOutput, options: StepOptions) -> Sampled:
        """Sample every row, and extend each sequence by its confirmed drafts and one more token."""
        state, layout = self.state, step.layout
        rows = SampledRows(step.row_slots(), step.sampled(step.batch.positions), state.knobs)
        sampled = self._sampler(self._logits(step.sampled(step.hidden)), rows, state.tables.history, options)
        if self._parts.synthetic and layout.decodes and layout.query_len > 1:
            self._parts.synthetic.replace_samples(step, sampled.tokens)
        self._parts.batcher.accept(
            state.tables,
            step.sampling_slots,
            layout.decodes,
            layout.query_len,
            sampled.tokens,
            state.accepted,
        )
        return sampled

    def _draft(self, step: ForwardOutput) -> Tensor:
        """The drafts that each sampling slot holds for its next step."""
        parts, state, layout = self._parts, self.state, step.layout
        assert parts.drafter is not None and parts.pruner is not None
        confidences = parts.drafter(step, state, self._batches)
        count = self.capacity.max_drafts if self.capacity.always_drafts else layout.query_len - 1
        if parts.synthetic and count:
            parts.synthetic.replace_drafts(step, state)
            confidences = None  # they were for other drafts
        drafted = DraftedStep(step.sampling_slots, layout.decodes, state.accepted, count, confidences)
        return parts.pruner(state.tables, self._draft_record, drafted)

    def _score_prompts(self, plan: StepPlan, step: ForwardOutput) -> dict[int, list[Scores]]:
        scores: dict[int, list[Scores]] = {}
        first = step.layout.decodes * step.layout.query_len
        starts = accumulate((chunk.length for chunk in plan.chunks), initial=first)
        for chunk, start in zip(plan.chunks, starts, strict=False):
            if chunk.scores_prompt:
                prompt_len, top = self._sampler.prompts[chunk.slot]
                count = min(chunk.length, prompt_len - 1 - chunk.start)
                targets = self.state.tables.history[chunk.slot, chunk.start + 1 :]
                scores[chunk.slot] = self._score(step.hidden[start : start + count], targets[:count], top)
        return scores

    def _score(self, hidden: Tensor, targets: Tensor, top: int) -> list[Scores]:
        parts = (slice(start, start + SCORED_AT_ONCE) for start in range(0, len(hidden), SCORED_AT_ONCE))
        scores = (self._parts.sampler.score(self._logits(hidden[p].clone()), targets[p], top) for p in parts)
        return [Scores(*map(download, part)) for part in scores]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._parts.model.logits(hidden).contiguous()

    def _run_eagerly(self, layout: Layout) -> None:
        step = self._forward(layout)
        self._sample(step, StepOptions(adjusts=True))
        if self._parts.drafter:
            self._draft(step)

    def _capture(self, layout: Layout, pool: Any, spans: Tensor | None = None) -> StepGraphs:
        forward = graphs.Graph(partial(self._forward, layout, spans), pool)
        captured = StepGraphs(
            forward,
            graphs.Graph(partial(self._sample, forward.output, StepOptions()), pool),
            graphs.Graph(partial(self._sample, forward.output, StepOptions(adjusts=True)), pool),
            graphs.Graph(partial(self._draft, forward.output), pool) if self._parts.drafter else None,
        )
        for graph in vars(captured).values():
            if graph:
                graph()  # the first launch also uploads it
        return captured
