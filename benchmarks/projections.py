"""Projects DeepSeek-V3's decode steps on several GPUs from one of them: `python -m benchmarks.projections`

It times whole steps of rank 0 with random FP8 weights, its peers' packets ready. Two models have the full
widths, the three dense layers, and one or three MoE layers. Their difference is scaled to 58 layers.
The wire is a model.
"""

import argparse
import gc
import statistics
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.checkpoints.__main__ import write_config
from benchmarks.checkpoints.presets import PRESETS
from benchmarks.dispatch import CHANNELS, EXPERTS, RULE
from benchmarks.drafts.rank import TokenRouted
from benchmarks.ready_peers import RANKS, ReadyPeers, ReadySums, ReadyTokens
from moeserve.cli.flags import parse_settings
from moeserve.config import SupervisorSettings
from moeserve.engine.interface import StepShape
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup.build import build_runner
from moeserve.engine.startup.warmup import PLAIN
from moeserve.parallel.links import Links
from moeserve.parallel.mesh import Group, Meshes
from moeserve.scheduler.plan import Admission, PageGrant, StepPlan
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format, quantize_rows
from moeserve_kernels.ops.moe.routing import Router, RouterSpec, Routing
from moeserve_kernels.ops.peer.all_reduce import TWO_SHOT_SAVING_BYTES
from moeserve_kernels.ops.peer.all_to_all import TokenLayout
from moeserve_kernels.ops.residual.norm import Norm, NormSpec

DENSE_LAYERS, MOE_LAYERS, TIMED_LAYERS, VOCABULARY = 3, 58, (1, 3), 129280
CONTEXT, PAGE, TRIALS = 1024, 64, 21
PACKET_BYTES, ROW_BYTES = 7456, 2 * CHANNELS
# Assumed: seconds to start a trip, and bytes a second.
NVLINK, NETWORK = (3e-6, 370e9), (20e-6, 40e9)


class Layout(NamedTuple):
    nodes: int
    tensor: bool
    decodes: tuple[int, ...]  # of each data-parallel rank


LAYOUTS = {
    "TP8": Layout(1, True, (1, 32)),
    "EP8": Layout(1, False, (32, 128)),
    "EP32": Layout(4, False, (32, 128)),
}


class ReadyLinks(Links):
    carry_tokens = True

    def __init__(self, peers: ReadyPeers) -> None:
        super().__init__(SupervisorSettings())
        self._peers = peers

    def all_to_all(self, *_: object, **__: object) -> Any:
        return self._peers


def trips(link: tuple[float, float], count: int, size: float) -> float:
    return count * link[0] + size / link[1]


def wire_seconds(layout: Layout, decodes: int, target: Target) -> float:
    """All of a step's, with none of it hidden behind other work."""
    if layout.tensor:
        size, peers = decodes * ROW_BYTES, RANKS - 1
        two_shots = size * peers * (RANKS - 2) // RANKS > TWO_SHOT_SAVING_BYTES
        each = trips(NVLINK, 2, 2 * size * peers / RANKS) if two_shots else trips(NVLINK, 1, size * peers)
        logits = trips(NVLINK, 1, decodes * 4 * VOCABULARY * peers / RANKS)
        return 2 * (DENSE_LAYERS + MOE_LAYERS) * each + logits
    homes = tokens_of(4096, 0, EXPERTS, target)[1].experts // (EXPERTS // layout.nodes // RANKS)
    ranks = float(torch.nn.functional.one_hot(homes.long()).amax(dim=1).sum()) / len(homes)
    size = decodes * (PACKET_BYTES + ROW_BYTES)
    across = trips(NETWORK, 2, size * (layout.nodes - 1)) if layout.nodes > 1 else 0
    return MOE_LAYERS * (trips(NVLINK, 2, size * ranks * (RANKS - 1) / RANKS) + across)


def tokens_of(count: int, seed: int, places: int, target: Target) -> tuple[Any, Routing]:
    """Routed as DeepSeek-V3 routes, among the first `places` experts."""
    route = Router(RouterSpec(probe_rows(target, EXPERTS, CHANNELS, seed=99) / 100, RULE), target)
    x = probe_rows(target, count, CHANNELS, seed=seed)
    experts, weights = route(x, x.new_ones(count, dtype=torch.int32))
    return quantize_rows(x, Fp8Format()), Routing(experts.masked_fill(experts >= places, -1), weights)


def first_rank(layout: Layout, moe_layers: int, target: Target) -> tuple[ModelRunner, Any]:
    """With no transport, a group's all-to-all between nodes gives the rank its own packets."""
    most, layers = max(layout.decodes), DENSE_LAYERS + moe_layers
    peers: Any
    if layout.tensor:
        peers = ReadySums(target, 2 * layers, most)
        meshes = Meshes(tensor=Group(0, RANKS, peers=peers), device=target.device)
    else:
        window = TokenLayout(RANKS, layout.nodes * most, RULE.top_k, CHANNELS, Fp8Format())
        peers = ReadyTokens(target, moe_layers, window)
        meshes = Meshes(
            expert=Group(0, layout.nodes * RANKS),
            across_and_within_nodes=(Group(0, layout.nodes), Group(0, RANKS)) if layout.nodes > 1 else None,
            device=target.device,
            links=ReadyLinks(peers),
        )
    preset = PRESETS["dsv3-slice-fp8"].changed(
        num_hidden_layers=layers, first_k_dense_replace=DENSE_LAYERS, n_routed_experts=EXPERTS
    )
    flags = (
        f"--load-format dummy --max-model-len {CONTEXT + PAGE} --max-num-seqs {most} --block-size {PAGE} "
        f"--max-num-batched-tokens {most} --num-gpu-blocks-override {most * (CONTEXT // PAGE + 1)}"
    )
    with TemporaryDirectory() as folder, patch("moeserve.loader.model_loader.DummyWeights", TokenRouted):
        write_config(Path(folder), preset, [])
        settings = parse_settings([folder, *flags.split()], environ={})
        return build_runner(settings, Path(folder), meshes), peers


def step_seconds(runner: ModelRunner, peers: ReadyPeers, decodes: int) -> float:
    slots, pages = list(range(1, decodes + 1)), CONTEXT // PAGE + 1
    plan = StepPlan(
        [Admission(slot, [0] * CONTEXT, CONTEXT, 0, PLAIN) for slot in slots],
        [PageGrant(slot, 0, list(range(slot * pages - pages + 1, slot * pages + 1))) for slot in slots],
        decode_slots=slots,
        decode_lengths=[CONTEXT + TRIALS + 1] * decodes,
    )

    def step() -> None:
        runner.forward(plan, StepShape(decodes, True, 0))
        runner.sample(None)

    times, generator = [], torch.Generator(runner.device).manual_seed(0)
    for _ in range(TRIALS + 1):
        runner.state.tables.history.random_(VOCABULARY, generator=generator)  # so that routing is random too
        times.append(peers.seconds(step))
        plan.admissions, plan.grants = [], []
    return statistics.median(times[1:])


def measure(layout: Layout, moe_layers: int, target: Target) -> Iterator[float]:
    gc.collect()
    torch.cuda.empty_cache()
    runner, peers = first_rank(layout, moe_layers, target)
    for decodes in layout.decodes:
        if layout.tensor:
            norm = Norm(NormSpec(torch.ones(CHANNELS, device=target.device), 1e-6, Fp8Format()), target)
            peers.deliver_parts(probe_rows(target, decodes, CHANNELS) / 100, norm)
        else:
            places = EXPERTS // layout.nodes
            batches = [tokens_of(layout.nodes * decodes, rank, places, target) for rank in range(RANKS)]
            peers.deliver_tokens(batches, places // RANKS)
        yield step_seconds(runner, peers, decodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    names, target = parser.parse_args().layouts, Target.detect("cuda")
    print(f"{torch.cuda.get_device_name()}, at a context of {CONTEXT:,} tokens\n")
    print("| Layout | Decodes | An MoE layer, µs | The rank, ms | The wire, ms | Step, ms | Tokens/s a GPU |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        layout, (few, more) = LAYOUTS[name], TIMED_LAYERS
        times = [list(measure(layout, layers, target)) for layers in TIMED_LAYERS]
        for decodes, short, long in zip(layout.decodes, *times, strict=True):
            layer = (long - short) / (more - few)
            rank, wire = long + (MOE_LAYERS - more) * layer, wire_seconds(layout, decodes, target)
            rate = decodes / (rank + wire) / (RANKS if layout.tensor else 1)
            cells = f"{layer * 1e6:.0f} | {rank * 1e3:.1f} | {wire * 1e3:.1f} | {(rank + wire) * 1e3:.1f}"
            print(f"| {name} | {decodes} | {cells} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
