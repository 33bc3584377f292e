"""Times the peer-memory kernels on one GPU, as rank 0 of DeepSeek-V3 on eight: `python -m benchmarks.peers`

The peers' packets have already arrived, and nothing crosses a link. The experts' baseline is their work on
the same tokens with no empty rows between them, on the same tiles.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from benchmarks.dispatch import CHANNELS, EXPERTS, RULE, FirstRank
from benchmarks.ready_peers import RANKS, ReadyPeers, ReadySums, ReadyTokens
from moeserve.engine.runner.graphs import Graph, capturing
from moeserve.parallel.links import dispatch_rows
from moeserve_kernels.core.buckets import bucket
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Activations, Fp8Format
from moeserve_kernels.ops.moe.experts.fused import FusedExperts
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_to_all import TokenLayout
from moeserve_kernels.ops.residual.norm import NormSpec
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm

SUM_TOKENS = (1, 8, 32, 128)
DISPATCH_TOKENS = (1, 32, 128, 512, 2048, 4096)
TRIALS = 15


class Case(NamedTuple):
    name: str
    tokens: int
    peers: ReadyPeers
    baseline: Callable[[], object]  # each replays a graph with a layer for every window
    exchanging: Callable[[], object]

    def row(self) -> str:
        """The two take turns, so that a card that slows as it warms favours neither."""
        scale, works = 1e6 / len(self.peers.own), (self.baseline, self.exchanging)
        trials = [[self.peers.seconds(work) * scale for work in works] for _ in range(TRIALS)]
        alone = statistics.median(first for first, _ in trials)
        added = statistics.median(second - first for first, second in trials)
        return f"| {self.name} | {self.tokens:,} | {alone:,.1f} | {added:,.1f} | {added / alone:.1%} |"


def graph_of(peers: ReadyPeers, layer: Callable[[], object]) -> Callable[[], object]:
    def repeat() -> None:
        for _ in peers.own:
            layer()

    layer()
    with capturing() as pool:
        graph = Graph(repeat, pool)
    return lambda: (graph(), layer)  # holding `layer` keeps its inputs alive


def all_reduce_case(target: Target, tokens: int) -> Case:
    norm = TritonNorm(NormSpec(torch.ones(CHANNELS, device="cuda"), 1e-6, Fp8Format()), target)
    x, residual = probe_rows(target, 2, tokens, CHANNELS)
    peers = ReadySums(target, 8, max(SUM_TOKENS))
    peers.deliver_parts(x, norm)
    alone = graph_of(peers, lambda: norm.after_adding(x, residual))
    fused = graph_of(peers, lambda: peers.add_and_norm(x, residual, norm, 1.0, ""))
    return Case("All-reduce, over the norm", tokens, peers, alone, fused)


def dispatch_case(model: FirstRank, tokens: int) -> Case:
    layout = TokenLayout(RANKS, dispatch_rows(RANKS, max(tokens, 128)), RULE.top_k, CHANNELS, Fp8Format())
    peers, held = ReadyTokens(model.target, 4 if tokens <= 512 else 1, layout), EXPERTS // RANKS
    batches = [model.batch(tokens, rank) for rank in range(RANKS)]
    peers.deliver_tokens(batches, held)
    shared, output = probe_rows(model.target, 2, tokens, CHANNELS)

    def layer() -> None:
        sent = peers.send(*batches[0], held, tokens, "")
        rows, local = peers.receive(sent)
        peers.reply(sent, model.experts.unweighted(rows, local.experts), local)
        peers.combine(sent, output, shared)

    rows, local = peers.receive(peers.send(*batches[0], held, tokens, ""))
    live = (local.experts >= 0).any(dim=1)
    arrived = cast(Fp8Activations, rows)
    values = arrived.values.view(torch.uint8)[live].view(arrived.values.dtype)
    packed = Fp8Activations(values, arrived.scales[live], arrived.format), Routing(*(y[live] for y in local))
    experts = copy.copy(cast(FusedExperts, model.experts))  # it chooses tiles by the ids that it expects
    experts._live_share *= bucket(RANKS * tokens) / bucket(len(values))
    graphs = graph_of(peers, lambda: experts(*packed)), graph_of(peers, layer)
    return Case("Dispatch and combine, over the experts", tokens, peers, *graphs)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    target = Target.detect("cuda")
    print(
        f"{torch.cuda.get_device_name()}\n\n| | Tokens | Baseline, µs | Added, µs | |\n|---|--:|--:|--:|--:|"
    )
    for tokens in SUM_TOKENS:
        print(all_reduce_case(target, tokens).row(), flush=True)
    model = FirstRank(target)
    for tokens in DISPATCH_TOKENS:
        print(dispatch_case(model, tokens).row(), flush=True)


if __name__ == "__main__":
    main()
