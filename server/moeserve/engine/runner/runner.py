"""The runner: from a plan to launched work, and from there to a pending result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.batches import ForwardOutput
from moeserve.engine.runner.graphs import StepGraphs, capture
from moeserve.engine.runner.layout import Layouts
from moeserve.engine.runner.logits_processors import Requests
from moeserve.engine.runner.phases import Machinery, Phases
from moeserve.engine.runner.pools import Pools
from moeserve.engine.runner.results import PendingResult, download_scores
from moeserve.engine.runner.roofline import Roofline
from moeserve.engine.runner.sizes import GraphKey
from moeserve.engine.runner.state import SlotState
from moeserve.engine.runner.transfer import CopyEvent, download
from moeserve.layers.caches import Pool
from moeserve.parallel.load import ExpertLoad
from moeserve.scheduler.plan import Capacity, StepPlan, TokenMasks
from moeserve_kernels.ops.step.sampling import Scores

_EAGER = StepGraphs()


@dataclass(frozen=True)
class _Launched:
    plan: StepPlan
    step: ForwardOutput
    graphs: StepGraphs


class ModelRunner:
    def __init__(
        self,
        machinery: Machinery,
        pools: Sequence[Pool],
        capacity: Capacity,
        floor: Roofline,
        load: ExpertLoad,
    ) -> None:
        self.capacity = capacity
        self.vocab_size = machinery.sampler.vocab_size
        self.device = device = machinery.sampler.target.device
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        self.state = SlotState(capacity, self.vocab_size, device)
        self.pools = Pools(pools, capacity, device)
        self.graphs: dict[GraphKey, StepGraphs] = {}
        self._layouts = Layouts(device)
        self._phases = Phases(machinery, self.state, self.pools, capacity.max_drafts)
        self._requests = Requests(self.vocab_size)
        self._floor, self._load = floor, load
        self._launched: _Launched | None = None

    def capture_graphs(self, sizes: list[GraphKey]) -> None:
        self.state.apply(StepPlan())
        self.graphs = capture(self._phases, self._layouts, sizes, drafts=self.capacity.max_drafts > 0)
        self._layouts.offer(self.graphs)

    @torch.inference_mode()
    def forward(self, plan: StepPlan, shape: StepShape) -> None:
        self.state.apply(plan)
        self.pools.admit(plan.admissions)
        for admission in plan.admissions:
            self._requests.admit(admission)
        layout = self._layouts.for_step(plan, shape)
        graphs = self.graphs.get(layout.size, _EAGER) if layout.size else _EAGER
        step = replace(graphs.compute(), layout=layout) if graphs.compute else self._phases.compute(layout)
        self._launched = _Launched(plan, step, graphs)

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> PendingResult:
        assert self._launched is not None
        plan, step, graphs = self._launched.plan, self._launched.step, self._launched.graphs
        self._launched = None
        extras = self._requests.extras(plan, masks)
        chosen = graphs.choose() if graphs.choose and not extras else self._phases.choose(step, extras)
        prompt_scores = self._score_prompts(plan, step)
        drafts = None
        if self.capacity.max_drafts:
            drafts = graphs.draft() if graphs.draft else self._phases.draft(step)
        self.pools.save_snapshots(plan.chunks)
        self._load.end_step()
        return PendingResult(
            plan,
            extras,
            tokens=download(chosen.tokens),
            accepted=download(self.state.accepted[: len(step.sampling_slots)]) if plan.num_drafts else None,
            scores=download_scores(chosen.scores) if chosen.scores else None,
            prompt_scores=prompt_scores,
            drafts=None if drafts is None else download(drafts),
            floor_seconds=self._floor.seconds(plan),
            expert_imbalance=self._load.imbalance,
            arrival=CopyEvent(self.device),
        )

    def idle(self) -> None:
        self._load.idle()

    def _score_prompts(self, plan: StepPlan, step: ForwardOutput) -> dict[int, list[Scores]]:
        scores: dict[int, list[Scores]] = {}
        first = step.layout.prefill.chunks.tokens.start if step.layout.prefill else 0
        starts = accumulate((chunk.length for chunk in plan.chunks), initial=first)
        for chunk, first_token in zip(plan.chunks, starts, strict=False):
            if chunk.scores_prompt:
                prompt_len, top = self._requests.prompts[chunk.slot]
                count = min(chunk.length, prompt_len - 1 - chunk.start)
                parts = self._phases.score_prompt(step, chunk, first_token, count, top)
                scores[chunk.slot] = [download_scores(part) for part in parts]
        return scores
