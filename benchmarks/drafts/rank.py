"""The rank of the servers that `speedup` starts. It serves with drafts or without, as it is told.

It builds the model twice, as `moeserve serve` would with each setting, and gives each way of serving its own
scheduler and loop. Only one runs at a time, so the two builds share their caches' memory.
"""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from moeserve.checkpoint.cuts import Cut
from moeserve.checkpoint.dummy import DummyWeights
from moeserve.engine.leader import Leader
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.rank import YOUNG_OBJECTS_BEFORE_COLLECTION
from moeserve.engine.runner import state
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup import step_costs
from moeserve.engine.startup.build import build_runner
from moeserve.engine.startup.memory import GIB, Memory
from moeserve.engine.startup.packing import PackingSelector
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.ipc.child import Child
from moeserve.layers.batch import Batch
from moeserve.loader.model_loader import LoadedModel, load_model
from moeserve.parallel.startup import build_meshes
from moeserve.scheduler.plan import StepResult
from moeserve.scheduler.scheduler import Step
from moeserve_files import write_atomic
from moeserve_kernels.core.operation import Operation
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.gemm import GROUPED_LINEAR, LINEAR, MLP
from moeserve_kernels.ops.moe.experts import EXPERTS

PLAIN, DRAFTS, NONE_ACCEPTED = "plain", "drafts", "none accepted"
# Files in the checkpoint's folder. The rank answers an order with a report, and then deletes the order.
WEIGHT_SETS, ORDER, REPORT = "weight-sets", "order", "report"
ROUTING_EVERY = 8  # steps
# As on an H200, so that slots and packed weights are the same in both builds.
SPARE_BYTES = 100 * GIB


class Report(msgspec.Struct):
    """Of the decodes since the last order."""

    drafts: float  # for each sequence in a step, as is the next
    tokens: float
    experts: float  # that the middle layer touched in the median step with the most decodes
    start_seconds: float  # to load, warm up and time steps, with drafts
    graphs: int


class TokenRouted(DummyWeights):
    """The embedding dominates the residual, so routing follows the token and is close to uniform."""

    def tensor(self, name: str, *args: Any, **options: Any) -> Tensor:
        values = super().tensor(name, *args, **options)
        return values.mul_(16 * values.shape[1] ** 0.5) if "embed_tokens" in name else values


@contextmanager
def sharing_weights(sets: int) -> Iterator[None]:
    """GEMMs of one shape take turns with this many sets of weights, or each has its own if that is 0."""
    made: dict[object, Any] = {}
    turns: defaultdict[object, Iterator[int]] = defaultdict(lambda: cycle(range(sets)))
    owners: list[object] = []
    build, stack = PackingSelector.build, DummyWeights._stack

    def in_turn(kind: object, make: Any, owner: object, *args: Any) -> Any:
        """Each build starts from the first set, since self-checks compare with the first layer's weights."""
        owners.append(owner)  # so that no later one has its id
        key = kind, next(turns[id(owner), kind])
        if key not in made:
            made[key] = make(owner, *args)
        return made[key]

    def kernel(selector: PackingSelector, operation: Operation[Any, Any], spec: Any) -> Any:
        if not sets or operation not in (LINEAR, GROUPED_LINEAR, MLP, EXPERTS):
            return build(selector, operation, spec)
        return in_turn((operation.name, operation.describe(spec)), build, selector, operation, spec)

    def weights(source: DummyWeights, names: list[str], cut: Cut) -> Weight:
        if not sets or len(names) == 1:  # only experts take long to draw
            return stack(source, names, cut)
        return in_turn((len(names), names[0].rpartition(".")[2]), stack, source, names, cut)

    with patch.object(PackingSelector, "build", kernel), patch.object(DummyWeights, "_stack", weights):
        yield


@contextmanager
def sharing_caches() -> Iterator[list[Tensor]]:
    """Each runner takes its caches from the blocks that the earlier ones have, where it finds one to fit."""
    blocks: list[Tensor] = []
    zeros, make_pools = state.zeros, state.Pools.__init__

    def pools(*args: Any) -> None:
        free = sorted(blocks, key=len)

        def take(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
            size = torch.Size(shape).numel() * dtype.itemsize
            fitting = next((i for i, block in enumerate(free) if size <= len(block) < 8 * size), None)
            if fitting is None:
                blocks.append(zeros((size,), torch.uint8, device))
            return (
                (blocks[-1] if fitting is None else free.pop(fitting))[:size].zero_().view(dtype).view(shape)
            )

        with patch.object(state, "zeros", take):
            make_pools(*args)

    with patch.object(state.Pools, "__init__", pools):
        yield blocks


class Census:
    """Counts what the timed steps did. Graphs keep their routing, so that counting adds nothing to them."""

    def __init__(self) -> None:
        self._routing: defaultdict[object, dict[tuple[int, int], Tensor]] = defaultdict(dict)  # by model
        self._steps: list[tuple[int, int, int]] = []  # decodes, drafts and tokens
        self._samples: list[tuple[int, Tensor]] = []

    def load_model(self, *args: Any, **options: Any) -> LoadedModel:
        """Loads a model whose middle layer keeps the routing of each size of decode step."""
        loaded = load_model(*args, **options)
        layers, routes = loaded.model.decoder.layers, self._routing[loaded.model]
        layer: Any = layers[len(layers) // 2].mlp.sublayer
        routed = layer.routed

        def keeping(x: Any, batch: Batch) -> Any:
            rows, routing = routed(x, batch)
            if batch.decodes and not batch.chunks:
                routes[batch.decodes.width, len(batch.decodes.slots)] = routing.experts
            return rows, routing

        layer.routed = keeping
        layer.persistent = None  # in that kernel the routing never reaches memory
        return loaded

    def watch(self, leader: Leader, runner: ModelRunner) -> None:
        routing, commit = self._routing[runner._parts.model], leader.scheduler.commit

        def counting(step: Step, result: StepResult) -> None:
            commit(step, result)
            if decodes := len(step.plan.decode_slots):
                drafts = step.plan.num_drafts
                self._steps.append((decodes, decodes * drafts, sum(map(len, result.token_ids[:decodes]))))
                if len(self._steps) % ROUTING_EVERY == 2 and not step.plan.chunks:
                    padded = min(size for size in routing if size >= (1 + drafts, decodes))
                    self._samples.append((decodes, routing[padded].clone()))

        leader.scheduler.commit = counting  # type: ignore[method-assign]

    def take(self) -> tuple[float, float, float]:
        decodes, drafts, tokens = map(sum, zip((0, 0, 0), *self._steps, strict=True))
        most = max((count for count, _ in self._samples), default=0)
        touched = [len(ids[ids >= 0].unique()) for count, ids in self._samples if count == most]
        self._steps, self._samples = [], []
        return drafts / max(decodes, 1), tokens / max(decodes, 1), statistics.median(touched or [0])


class Rank:
    def __init__(self, child: Child) -> None:
        self._child, self._census = child, Census()
        drafting = replace(child.settings, model=replace(child.settings.model, model=str(child.folder)))
        plain = replace(drafting, runner=replace(drafting.runner, speculative_config=None))
        drafts = drafting.runner.speculative_config
        rates = drafts and drafts.forced_rates
        assert rates
        self._rates = {DRAFTS: rates, NONE_ACCEPTED: (0.0,) * len(rates)}
        began, meshes = time.monotonic(), build_meshes(drafting, 0)
        with (
            patch("moeserve.loader.model_loader.DummyWeights", TokenRouted),
            patch("moeserve.engine.startup.build.load_model", self._census.load_model),
            patch.object(step_costs, "time_steps", return_value=()),  # `_switch` does, once both are built
            patch.object(Memory, "spare", return_value=SPARE_BYTES),
            sharing_weights(int(self._file(WEIGHT_SETS).read_text())),
            sharing_caches() as self._caches,
        ):
            self._drafting = build_runner(drafting, child.folder, meshes)
            self._start_seconds = time.monotonic() - began
            self._plain = build_runner(plain, child.folder, meshes)
        gc.collect()
        torch.cuda.empty_cache()
        self._mailbox = Mailbox(child.wiring.ranks[0], child.wiring.network)
        self._compiler = GrammarCompiler(child.tokenizer_folder / "tokenizer.json", self._plain.vocab_size)
        self._leaders: dict[str, Leader] = {}
        self._leader = self._switch(PLAIN)

    def turn(self) -> None:
        self._leader.turn()
        if not self._leader.scheduler.running and self._file(ORDER).exists():
            self._leader._loop.commit()
            counts, self._leader = self._census.take(), self._switch(self._file(ORDER).read_text())
            graphs = len(self._drafting.graphs)
            write_atomic(
                self._file(REPORT), msgspec.json.encode(Report(*counts, self._start_seconds, graphs))
            )
            self._file(ORDER).unlink()

    def _switch(self, mode: str) -> Leader:
        runner, child = self._plain if mode == PLAIN else self._drafting, self._child
        for block in self._caches:
            block.zero_()
        if synthetic := runner._parts.synthetic:
            if not runner.capacity.step_costs:
                synthetic.force(self._rates[DRAFTS])
                began = time.monotonic()
                runner.capacity = replace(runner.capacity, step_costs=step_costs.time_steps(runner))
                self._start_seconds += time.monotonic() - began
            synthetic.force(self._rates[mode])
        if mode not in self._leaders:
            self._leaders[mode] = Leader(runner, self._compiler, self._mailbox, child.settings, child.wiring)
            self._census.watch(self._leaders[mode], runner)
        return self._leaders[mode]

    def _file(self, name: str) -> Path:
        return self._child.folder / name


def serve(child: Child) -> None:
    rank = Rank(child)
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS_BEFORE_COLLECTION)
    child.ready()
    while not child.dismissed.is_set():
        child.beat()
        rank.turn()
