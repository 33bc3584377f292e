"""Forces how many drafts are accepted, to measure speed with untrained weights. Replies mean nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve.engine.runner.batch import ForwardOutput
from moeserve.engine.runner.state import SlotState
from moeserve_kernels.ops.step.batching import NO_DRAFT

# Draws are looked up by slot and length, so that graphs repeat none and tensor-parallel ranks agree.
DRAWS = 65537
SLOT_STRIDE = 4099


class SyntheticAcceptance:
    """The drafter still runs. Its drafts give way to random tokens, so that routing stays varied."""

    def __init__(self, rates: Sequence[float], vocab_size: int, device: torch.device) -> None:
        """`rates` gives, for each position, the share of steps that accept a draft there."""
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocab_size, (DRAWS, len(rates)), generator=generator, dtype=torch.int32)
        accepts = torch.rand(DRAWS, 1, generator=generator) < torch.tensor(rates)
        self._tokens, self._accepts = tokens.to(device), accepts.to(device)

    def replace_drafts(self, step: ForwardOutput, state: SlotState) -> None:
        slots, count = step.sampling_slots, step.layout.query_len - 1
        tokens = self._tokens[self._draws(slots, state), :count]
        state.tables.history[state.ahead(slots, count)] = tokens * (slots[:, None] != 0)

    def decide(self, step: ForwardOutput, state: SlotState, sampled: Tensor) -> None:
        """Before drafts are compared with the `sampled` tokens, make some equal and void the rest."""
        decodes, count = step.layout.decodes, step.layout.query_len - 1
        slots, history = step.sampling_slots[:decodes], state.tables.history
        ahead, right = state.ahead(slots, count), sampled[: decodes * (count + 1)].view(-1, count + 1)[:, :-1]
        accepts = self._accepts[self._draws(slots, state), :count] & (history[ahead] != NO_DRAFT)
        history[ahead] = torch.where(accepts, right, NO_DRAFT) * (slots[:, None] != 0)

    def _draws(self, slots: Tensor, state: SlotState) -> Tensor:
        return (slots * SLOT_STRIDE + state.tables.lengths[slots]) % DRAWS
