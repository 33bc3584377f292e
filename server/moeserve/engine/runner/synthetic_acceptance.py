"""Forces how many drafts are accepted, to measure speed with untrained weights. Replies mean nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve.engine.runner.batch import ForwardOutput
from moeserve.engine.runner.state import SlotState
from moeserve_kernels.ops.step.batching import NO_DRAFT
from moeserve_kernels.ops.step.draft_pruning import DraftRecord

# Draws are looked up by slot and step, so that graphs repeat none and tensor-parallel ranks agree.
DRAWS = 65536
STRATA = 16  # each run of this many draws covers all chances evenly, so that short replies get the rates too
SLOT_STRIDE = 4099
WRONG = -3  # a draft that no sampled token equals


class SyntheticAcceptance:
    """The drafter still runs. Its drafts give way to random tokens, so that routing stays varied."""

    def __init__(self, rates: Sequence[float], vocab_size: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocab_size, (DRAWS, len(rates)), generator=generator, dtype=torch.int32)
        order, within = torch.rand(2, DRAWS // STRATA, STRATA, generator=generator)
        self._tokens, self._luck = tokens.to(device), ((order.argsort() + within) / STRATA).view(DRAWS, 1)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._accepts = torch.empty_like(self._tokens, dtype=torch.bool)
        self.force(rates)

    def force(self, rates: Sequence[float]) -> None:
        """`rates` gives, for each position, the share of steps whose drafts are right up to there."""
        self._accepts.copy_(self._luck < torch.tensor(rates))

    def replace_drafts(self, step: ForwardOutput, state: SlotState) -> None:
        slots, count = step.sampling_slots, step.layout.query_len - 1
        tokens = self._tokens[self._draws(slots), :count]
        self._step += 1
        state.tables.history[state.ahead(slots, count)] = tokens * (slots[:, None] != 0)

    def decide(self, step: ForwardOutput, state: SlotState, record: DraftRecord, sampled: Tensor) -> None:
        """Before drafts are compared with the `sampled` tokens, make some equal and the rest differ."""
        decodes, count = step.layout.decodes, step.layout.query_len - 1
        slots, history = step.sampling_slots[:decodes], state.tables.history
        ahead, right = state.ahead(slots, count), sampled[: decodes * (count + 1)].view(-1, count + 1)[:, :-1]
        forced = torch.where(self._accepts[self._draws(slots), :count], right, WRONG)
        history[ahead] = torch.where(history[ahead] == NO_DRAFT, NO_DRAFT, forced) * (slots[:, None] != 0)
        record.drafts[slots, :count] = torch.where(record.drafts[slots, :count] == NO_DRAFT, NO_DRAFT, forced)

    def _draws(self, slots: Tensor) -> Tensor:
        return torch.add(self._step, slots, alpha=SLOT_STRIDE) % DRAWS
