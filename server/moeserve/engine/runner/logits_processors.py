"""What a request may ask beyond temperature and truncation, which graphs leave out."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.state import knobs_of
from moeserve.engine.runner.transfer import ints, upload
from moeserve.scheduler.plan import Admission, StepPlan, TokenMasks
from moeserve_kernels.ops.step.sampling import SampledRows, Sampler

# Finite, so that a grammar which allows nothing but a stop token overrules min_tokens.
BANNED = -1e30


@dataclass(frozen=True)
class _SlotProcessors:
    logprobs: int | None
    penalizes: bool
    edits: (
        np.ndarray
    )  # int32 [tokens, 3]: a token, the bits of its bias, the position before which it is banned


@dataclass(frozen=True)
class LogitsProcessors:
    """One step's, by sampled row."""

    penalizes: bool
    edits: list[tuple[int, np.ndarray]]
    masks: TokenMasks | None
    scored_rows: list[int]
    scored_sequences: list[tuple[int, int]]  # a sequence's place in the step, and the alternatives it wants

    def adjust(self, sampler: Sampler, logits: Tensor, rows: SampledRows, history: Tensor) -> None:
        if self.edits:
            self._edit(logits, rows.positions)
        if self.penalizes:
            sampler.penalize(logits, rows, history)
        if masks := self.masks:
            bits = np.frombuffer(masks.bits, np.int32).reshape(len(masks.rows), -1)
            sampler.forbid(logits, *upload(logits.device, ints(masks.rows), bits))

    def _edit(self, logits: Tensor, positions: Tensor) -> None:
        owners = np.repeat(ints([row for row, _ in self.edits]), [len(edits) for _, edits in self.edits])
        columns = np.concatenate([edits for _, edits in self.edits]).T
        rows, tokens, biases, banned_before = upload(logits.device, owners, *columns)
        logits[rows, tokens] += biases.view(torch.float32).masked_fill(
            positions[rows] < banned_before, BANNED
        )


class Requests:
    """Remembers, for each slot, what its sequence asked for."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._wishes: dict[int, _SlotProcessors] = {}  # only for those that ask for anything
        self.prompts: dict[int, tuple[int, int]] = {}  # a prompt's length, and the alternatives wanted in it

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        penalizes = knobs_of(admission, self._vocab_size).penalizes
        wishes = _SlotProcessors(sampling.logprobs, penalizes, self._edits(admission))
        self._wishes.pop(admission.slot, None)
        if wishes.logprobs is not None or penalizes or len(wishes.edits):
            self._wishes[admission.slot] = wishes
        self.prompts[admission.slot] = (
            admission.prompt_len,
            min(sampling.prompt_logprobs or 0, self._vocab_size),
        )

    def extras(self, plan: StepPlan, masks: TokenMasks | None) -> LogitsProcessors | None:
        slots, masks = plan.sampling_slots, masks if masks and masks.rows else None
        if masks is None and self._wishes.keys().isdisjoint(slots):
            return None
        penalizes, edits, scored_sequences = False, [], []
        scored_rows: list[int] = []
        for place, slot in enumerate(slots):
            if wishes := self._wishes.get(slot):
                rows = sampled_rows(plan, place)
                penalizes |= wishes.penalizes
                if len(wishes.edits):
                    edits += [(row, wishes.edits) for row in rows]
                if wishes.logprobs is not None:
                    scored_rows += rows
                    scored_sequences.append((place, min(wishes.logprobs, self._vocab_size)))
        return LogitsProcessors(penalizes, edits, masks, scored_rows, scored_sequences)

    def _edits(self, admission: Admission) -> np.ndarray:
        sampling = admission.sampling
        banned = set(sampling.stop_token_ids if sampling.min_tokens else ())
        tokens = [token for token in banned.union(sampling.logit_bias) if token < self._vocab_size]
        biases = np.array([sampling.logit_bias.get(token, 0) for token in tokens], np.float32)
        free_from = min(admission.prompt_len + sampling.min_tokens, 2**31) - 1
        until = [free_from if token in banned else 0 for token in tokens]
        return np.stack((ints(tokens), biases.view(np.int32), ints(until)), axis=1)


def sampled_rows(plan: StepPlan, place: int) -> range:
    """The rows of logits that belong to one of the plan's sampling slots."""
    decodes = len(plan.decode_slots)
    first = place + min(place, decodes) * plan.num_drafts
    return range(first, first + 1 + (plan.num_drafts if place < decodes else 0))
