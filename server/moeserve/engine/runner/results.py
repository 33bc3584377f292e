"""A step's results on their way to the host."""

import math
from dataclasses import dataclass

from torch import Tensor

from moeserve.engine.runner.logits_processors import LogitsProcessors, sampled_rows
from moeserve.engine.runner.transfer import CopyEvent, download
from moeserve.ipc.protocol import Logprobs
from moeserve.scheduler.plan import StepPlan, StepResult
from moeserve_kernels.ops.step.sampling import FAILED, Scores


def download_scores(scores: Scores) -> Scores:
    return Scores(*map(download, scores))


@dataclass
class PendingResult:
    """Its tensors are on the host, and hold nothing until `arrival`."""

    plan: StepPlan
    extras: LogitsProcessors | None
    tokens: Tensor
    accepted: Tensor | None
    scores: Scores | None
    prompt_scores: dict[int, list[Scores]]
    drafts: Tensor | None
    floor_seconds: float
    expert_imbalance: float | None
    arrival: CopyEvent

    def ready(self) -> bool:
        return self.arrival.passed()

    def result(self) -> StepResult:
        self.arrival.wait()
        slots = self.plan.sampling_slots
        token_ids = self._token_ids(len(slots))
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
            logprobs=self._logprobs(slots, token_ids),
            prompt_logprobs=prompt_logprobs,
            next_drafts=[] if self.drafts is None else self.drafts.numpy()[: len(slots)].tolist(),
            non_finite_slots=failed,
            floor_seconds=self.floor_seconds,
            expert_imbalance=self.expert_imbalance,
        )

    def _token_ids(self, count: int) -> list[list[int]]:
        if self.accepted is None:
            return self.tokens.numpy()[:count, None].tolist()
        tokens, accepted = self.tokens.tolist(), self.accepted.tolist()
        firsts = (sampled_rows(self.plan, place).start for place in range(count))
        return [tokens[first : first + 1 + drafts] for first, drafts in zip(firsts, accepted, strict=False)]

    def _logprobs(self, slots: list[int], token_ids: list[list[int]]) -> dict[int, list[Logprobs]]:
        if self.scores is None or self.extras is None:
            return {}
        entries, first, by_slot = _entries(self.scores), 0, {}
        for place, top in self.extras.scored_sequences:
            kept = by_slot[slots[place]] = entries[first : first + len(token_ids[place])]
            for entry in kept:
                del entry.top_ids[top:], entry.top_logprobs[top:]
            first += len(sampled_rows(self.plan, place))
        return by_slot


def _entries(scores: Scores) -> list[Logprobs]:
    return [Logprobs(*row) for row in zip(*(column.tolist() for column in scores), strict=True)]
