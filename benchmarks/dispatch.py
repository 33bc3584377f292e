"""Times the dispatch kernels on one GPU, as rank 0 of DeepSeek-V3 on eight: `python -m benchmarks.dispatch`

Each figure is the median replay of a CUDA graph, with the L2 cache flushed first. Nothing crosses a wire.
"""

import argparse
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from triton.testing import do_bench

from moeserve_kernels.bench.timing import CardLimits
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, quantize_rows
from moeserve_kernels.ops.moe import experts
from moeserve_kernels.ops.moe.dispatch import EXPERT_MAP, PERMUTE, ExpertMapSpec, Packed, PermuteSpec
from moeserve_kernels.ops.moe.routing import Router, RouterSpec, Routing, RoutingRule

RANKS, EXPERTS, CHANNELS, WIDTH = 8, 256, 7168, 2048
RULE = RoutingRule(top_k=8, scoring="sigmoid", groups=8, top_groups=4)
CASES = [("low-latency", 16), ("low-latency", 128), ("high-throughput", 1024), ("high-throughput", 4096)]


def microseconds(work: Callable[[], object]) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return 1000 * do_bench(graph.replay, warmup=5, rep=30, return_mode="median")


class FirstRank:
    def __init__(self, target: Target) -> None:
        held, selector = EXPERTS // RANKS, Selector(target, {"locator": "triton", "packer": "triton"})
        shapes = ((WIDTH, CHANNELS), (WIDTH, CHANNELS), (CHANNELS, WIDTH))
        weights = [random_weight("fp8", held, *shape, device=target.device) for shape in shapes]
        table = torch.arange(EXPERTS, dtype=torch.int32, device=target.device)[:, None]
        self.target = target
        self.route = Router(RouterSpec(probe_rows(target, EXPERTS, CHANNELS, seed=99) / 100, RULE), target)
        self.locate = selector.build(EXPERT_MAP, ExpertMapSpec(table, RULE.top_k, range(EXPERTS)))
        self.permute = selector.build(PERMUTE, PermuteSpec(RANKS, held, RULE.top_k, CHANNELS, Fp8Format()))
        spec = experts.ExpertsSpec(*weights, top_k=RULE.top_k, live_share=1 / RANKS)
        self.experts = selector.build(experts.EXPERTS, spec)

    def batch(self, tokens: int, rank: int) -> tuple[Activations, Routing]:
        x = probe_rows(self.target, tokens, CHANNELS, seed=rank)
        return quantize_rows(x, Fp8Format()), self.route(x, x.new_ones(tokens, dtype=torch.int32))

    def measure(self, mode: str, tokens: int) -> dict[str, tuple[float, int]]:
        """Each part's time, and the bytes that it has to read and write."""
        capacity, permute = tokens if mode == "low-latency" else None, self.permute
        rows, routing = self.batch(tokens, 0)
        packets, slots, _ = permute.pack(rows, routing, capacity)
        arrived = torch.cat(
            [_first_part(permute.pack(*self.batch(tokens, r), capacity)) for r in range(RANKS)]
        )
        local = permute.unpack(arrived)
        returned, shared = (probe_rows(self.target, n, CHANNELS) for n in (len(packets), tokens))
        counts = torch.zeros(EXPERTS, dtype=torch.int64, device=packets.device)
        sent, received = int((slots >= 0).sum()), int((local[1].experts >= 0).any(dim=1).sum())
        packet = packets[0].nbytes
        parts = {
            "locate": (lambda: self.locate(routing.experts, counts), 2 * routing.experts.nbytes),
            "pack": (lambda: permute.pack(rows, routing, capacity), (tokens + sent) * packet),
            "unpack": (lambda: permute.unpack(arrived), 2 * received * packet),
            "combine": (
                lambda: permute.combine(returned, slots, shared),
                (sent + 2 * tokens) * shared[0].nbytes,
            ),
            "experts": (lambda: self.experts(*local), 0),
        }
        return {name: (microseconds(work), size) for name, (work, size) in parts.items()}


def _first_part(packed: Packed) -> Tensor:
    count = len(packed.packets) // RANKS if packed.counts is None else int(packed.counts[0])
    return packed.packets[:count]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rank, limit = FirstRank(Target.detect("cuda")), CardLimits.measure().bytes_a_second / 1e12
    card = f"{torch.cuda.get_device_name()}, which copies {limit:.2f} TB/s"
    title = f"µs (TB/s) on {card}, with the {rank.experts.name} experts"
    table = Table("mode", "tokens", "locate", "pack", "unpack", "combine", "experts", "overhead", title=title)
    for mode, tokens in CASES:
        parts = rank.measure(mode, tokens)
        experts, _ = parts.pop("experts")
        cells = [f"{time:.1f} ({size / time / 1e6:.2f})" for time, size in parts.values()]
        overhead = sum(time for time, _ in parts.values()) / experts
        table.add_row(mode, str(tokens), *cells, f"{experts:.0f}", f"{overhead:.1%}")
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
