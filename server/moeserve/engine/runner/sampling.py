"""From logits to results: logits processors, the draw, logprobs, and their way back to the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.batch import Layout
from moeserve.engine.runner.state import sampling_row
from moeserve.engine.runner.transfer import CopyEvent, ints, upload
from moeserve.ipc.protocol import Logprobs
from moeserve.parallel.links import Faults
from moeserve.scheduler.plan import Admission, StepPlan, StepResult, TokenMasks
from moeserve_kernels.ops.step.sampling import FAILED, SampledRows, Sampler, Scores

# Graphs read logit biases from a buffer with room for this many, summed over a step's rows.
GRAPH_BIASES = 2**18
# What a token that was cut off reports, as vLLM's API does: JSON has no infinity.
LOWEST_LOGPROB = -9999.0


@dataclass(frozen=True)
class _SlotOptions:
    logprobs: int | None
    penalizes: bool
    biases: np.ndarray  # int32 [tokens, 3]: a token, its bias's bits, and the position that ends its ban


@dataclass
class StepOptions:
    """What a step's requests ask beyond temperature and truncation."""

    adjusts: bool = False  # some row has penalties or biases
    biases: Tensor | None = None  # as `Sampler.add_biases` takes them, if the graphs' buffer is too small
    masks: TokenMasks | None = None
    scored: list[tuple[int, int]] = field(default_factory=list)  # an index among the sampling slots; its top
    scored_rows: list[int] = field(default_factory=list)

    @property
    def fits_graph(self) -> bool:
        return self.biases is None and self.masks is None and not self.scored


class Sampled(NamedTuple):
    tokens: Tensor  # for each sampled row
    scores: Scores | None = None  # for the rows that asked


class StepSampler:
    """Remembers what each slot's sequence asked for, and applies it."""

    def __init__(self, sampler: Sampler, processed_logprobs: bool) -> None:
        self._sampler, self._processed_logprobs = sampler, processed_logprobs
        self._vocab_size, self._device = sampler.vocab_size, sampler.target.device
        self._slots: dict[int, _SlotOptions] = {}  # only those that ask for anything
        self._biases = torch.zeros(1 + GRAPH_BIASES, 4, dtype=torch.int32, device=self._device)
        self._holds_biases = False
        self.prompts: dict[int, tuple[int, int]] = {}  # a prompt's length, and the alternatives wanted in it

    def admit(self, admission: Admission) -> None:
        sampling, penalizes = admission.sampling, sampling_row(admission, self._vocab_size).penalizes
        options = _SlotOptions(sampling.logprobs, penalizes, self._biases_of(admission))
        self._slots.pop(admission.slot, None)
        if options.logprobs is not None or penalizes or len(options.biases):
            self._slots[admission.slot] = options
        self.prompts[admission.slot] = (
            admission.prompt_len,
            min(sampling.prompt_logprobs or 0, self._vocab_size),
        )

    def prepare(self, plan: StepPlan, layout: Layout, masks: TokenMasks | None) -> StepOptions:
        step, slots = StepOptions(), plan.sampling_slots
        if masks and masks.rows:  # they count rows without the padding
            real, padding = len(plan.decode_slots), layout.decodes - len(plan.decode_slots)
            shifted = [
                row + (row >= real * layout.query_len) * padding * layout.query_len for row in masks.rows
            ]
            step.masks = TokenMasks(shifted, masks.bits)
        if self._slots.keys().isdisjoint(slots):
            return step
        biases: list[tuple[int, np.ndarray]] = []
        for index, (slot, sequence) in enumerate(zip(slots, layout.sequences(plan), strict=True)):
            if options := self._slots.get(slot):
                step.adjusts |= options.penalizes or len(options.biases) > 0
                if len(options.biases):
                    biases += [(row, options.biases) for row in layout.rows(sequence)]
                if options.logprobs is not None:
                    step.scored_rows += layout.rows(sequence)
                    step.scored.append((index, min(options.logprobs, self._vocab_size)))
        if biases or self._holds_biases:
            step.biases = self._send(biases)
        return step

    def __call__(self, logits: Tensor, rows: SampledRows, history: Tensor, step: StepOptions) -> Sampled:
        sampler = self._sampler
        if step.scored:
            (scored,) = upload(self._device, ints(step.scored_rows))
            raw = None if self._processed_logprobs else logits.index_select(0, scored)
        if step.adjusts:
            sampler.add_biases(logits, rows.positions, self._biases if step.biases is None else step.biases)
            sampler.penalize(logits, rows, history)
        if masks := step.masks:
            bits = np.frombuffer(masks.bits, np.int32).reshape(len(masks.rows), -1)
            sampler.forbid(logits, *upload(self._device, ints(masks.rows), bits))
        tokens = sampler.choose(logits, rows)
        if not step.scored:
            return Sampled(tokens)
        drawn, top = tokens.index_select(0, scored), max(top for _, top in step.scored)
        if raw is not None:
            return Sampled(tokens, sampler.score(raw, drawn, top))
        settings = rows.knobs.index_select(0, rows.slots.index_select(0, scored))
        scores = sampler.score(
            sampler.as_sampled(logits.index_select(0, scored), settings, drawn), drawn, top
        )
        scores.top_logprobs.clamp_(min=LOWEST_LOGPROB)
        return Sampled(tokens, scores)

    def _send(self, biases: Sequence[tuple[int, np.ndarray]]) -> Tensor | None:
        """Into the graphs' buffer, or else into a new tensor."""
        counts = [len(entries) for _, entries in biases]
        table = np.zeros((1 + sum(counts), 4), np.int32)
        if biases:
            table[0, 0] = len(table) - 1
            table[1:, 0] = np.repeat(ints([row for row, _ in biases]), counts)
            table[1:, 1:] = np.concatenate([entries for _, entries in biases])
        (sent,) = upload(self._device, table)
        if len(table) > len(self._biases):
            return sent
        self._biases[: len(table)], self._holds_biases = sent, bool(biases)
        return None

    def _biases_of(self, admission: Admission) -> np.ndarray:
        sampling = admission.sampling
        banned = set(sampling.stop_token_ids if sampling.min_tokens else ())
        tokens = [token for token in banned.union(sampling.logit_bias) if token < self._vocab_size]
        biases = np.array([sampling.logit_bias.get(token, 0) for token in tokens], np.float32)
        free_from = min(admission.prompt_len + sampling.min_tokens, 2**31) - 1
        until = [free_from if token in banned else 0 for token in tokens]
        return np.stack((ints(tokens), biases.view(np.int32), ints(until)), axis=1)


@dataclass
class PendingResult:
    """Its tensors are on the host, and hold nothing until `copied` has passed."""

    plan: StepPlan
    layout: Layout
    options: StepOptions
    tokens: Tensor
    accepted: Tensor | None
    scores: Scores | None
    prompt_scores: dict[int, list[Scores]]
    drafts: Tensor | None
    floor_seconds: float
    expert_imbalance: float | None
    expert_moves: int
    faults: Faults | None
    copied: CopyEvent

    def ready(self) -> bool:
        return self.copied.passed()

    def result(self) -> StepResult:
        self.copied.wait()
        if self.faults:
            self.faults.check()
        slots, sequences = self.plan.sampling_slots, self.layout.sequences(self.plan)
        token_ids = self._token_ids(sequences)
        prompt_logprobs = {
            slot: [entry for part in parts for entry in _entries(part)]
            for slot, parts in self.prompt_scores.items()
        }
        failed = [
            slot
            for slot, entries in prompt_logprobs.items()
            if any(math.isnan(entry.logprob) for entry in entries)
        ]
        if self.tokens.numpy().min() == FAILED:
            failed += [slot for slot, tokens in zip(slots, token_ids, strict=True) if tokens[-1] == FAILED]
        return StepResult(
            token_ids=token_ids,
            logprobs={slots[index]: entries for index, entries in self._logprobs(sequences, token_ids)},
            prompt_logprobs=prompt_logprobs,
            next_drafts=[] if self.drafts is None else self.drafts.numpy()[list(sequences)].tolist(),
            non_finite_slots=failed,
            floor_seconds=self.floor_seconds,
            expert_imbalance=self.expert_imbalance,
            expert_moves=self.expert_moves,
        )

    def _token_ids(self, sequences: Sequence[int]) -> list[list[int]]:
        tokens = self.tokens.tolist()
        if self.accepted is None:
            return [[tokens[sequence]] for sequence in sequences]
        accepted = self.accepted.tolist()
        firsts = ((self.layout.rows(sequence).start, accepted[sequence]) for sequence in sequences)
        return [tokens[first : first + 1 + drafts] for first, drafts in firsts]

    def _logprobs(
        self, sequences: Sequence[int], token_ids: list[list[int]]
    ) -> Iterator[tuple[int, list[Logprobs]]]:
        entries, first = _entries(self.scores) if self.scores else [], 0
        for index, top in self.options.scored:
            kept = entries[first : first + len(token_ids[index])]
            for entry in kept:
                del entry.top_ids[top:], entry.top_logprobs[top:]
            first += len(self.layout.rows(sequences[index]))
            yield index, kept


def _entries(scores: Scores) -> list[Logprobs]:
    return [Logprobs(*row) for row in zip(*(column.tolist() for column in scores), strict=True)]
