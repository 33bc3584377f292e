"""Forces how many drafts are accepted, to measure speed with untrained weights. Replies mean nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve.engine.runner.batch import ForwardOutput
from moeserve.engine.runner.state import SlotState

# Draws are looked up by slot and step, so that graphs repeat none and tensor-parallel ranks agree.
DRAWS = 65536
SLOT_STRIDE = 4099
STRATA = 16  # each run of this many draws covers all chances evenly, so that short replies get the rates too


class SyntheticAcceptance:
    """The drafter and the sampler still run. Random tokens replace theirs, so routing stays varied."""

    def __init__(self, rates: Sequence[float], vocab_size: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        drafts = torch.randint(vocab_size, (DRAWS, len(rates)), generator=generator, dtype=torch.int32)
        order, within = torch.rand(2, DRAWS // STRATA, STRATA, generator=generator)
        self._luck = ((order.argsort() + within) / STRATA).view(DRAWS, 1).to(device)
        self._drafts, self._vocab_size = drafts.to(device), vocab_size
        self._samples = torch.empty_like(self._drafts)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self.force(rates)

    def force(self, rates: Sequence[float]) -> None:
        """`rates` gives, for each position, the share of steps whose drafts are right up to there."""
        wrong = self._luck >= self._luck.new_tensor(rates)
        self._samples.copy_((self._drafts + wrong) % self._vocab_size)

    def replace_drafts(self, step: ForwardOutput, state: SlotState) -> None:
        slots, count = step.sampling_slots, step.layout.query_len - 1
        self._step += 1
        drafts = self._drafts[self._draws(slots), :count]
        state.tables.history[state.ahead(slots, count)] = drafts * (slots[:, None] != 0)

    def replace_samples(self, step: ForwardOutput, sampled: Tensor) -> None:
        """Make the `sampled` tokens equal the last step's drafts where those are to be accepted."""
        decodes, width = step.layout.decodes, step.layout.query_len
        draws = self._draws(step.sampling_slots[:decodes])
        sampled[: decodes * width].view(decodes, width)[:, :-1] = self._samples[draws, : width - 1]

    def _draws(self, slots: Tensor) -> Tensor:
        return torch.add(self._step, slots, alpha=SLOT_STRIDE) % DRAWS
