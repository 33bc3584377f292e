"""Times the peer-memory kernels on one GPU, as rank 0 of DeepSeek-V3 on eight: `python -m benchmarks.peers`

The peers' packets have already arrived, and nothing crosses a link. Each repeat rewinds the rank's epochs so
that it finds them again. The baseline does so too, and the table gives the difference.
"""

import argparse
from collections.abc import Callable, Iterator

import torch

from benchmarks.dispatch import CHANNELS, EXPERTS, RANKS, RULE, FirstRank
from moeserve_kernels.bench.timing import stopwatch
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Activations, Fp8Format
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_reduce import THREADS, PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.peer.window import ALIGNMENT, Window
from moeserve_kernels.ops.residual.norm import NormSpec
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm

SUM_TOKENS = (1, 8, 32)  # all in one shot, since a second needs peers that answer
DISPATCH_TOKENS = (1, 32, 128, 512, 2048)


def windows(size: int) -> list[Window]:
    memory = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(RANKS)]
    return [Window(rank, block, [m.data_ptr() for m in memory], 0) for rank, block in enumerate(memory)]


def microseconds(window: Window, epochs: int, work: Callable[[], object], repeats: int = 20) -> float:
    def repeat() -> None:
        for _ in range(repeats):
            window.memory[ALIGNMENT : ALIGNMENT + 4 * epochs].mul_(0)
            work()

    torch.cuda.empty_cache()  # earlier graphs' pools
    measure = stopwatch(repeat)
    least = min(measure() for _ in range(10)) / repeats * 1e6
    assert not int(window.fault), window.explain(int(window.fault))
    return least


def all_reduce_row(target: Target, tokens: int) -> tuple[str, int, float, float]:
    norm = TritonNorm(NormSpec(torch.ones(CHANNELS, device="cuda"), 1e-6, Fp8Format()), target)
    x, residual = probe_rows(target, 2, tokens, CHANNELS)
    ranks = [PeerAllReduce(w, target, 32) for w in windows(PeerAllReduce.window_bytes(RANKS, 32))]
    for rank in ranks:  # each sends, and gives up on those that come after it
        rank.add_and_norm(x, residual, norm, 1.0, "")
    first, epochs = ranks[0], tokens * THREADS // 32
    first.window.fault.zero_()
    fused = microseconds(first.window, epochs, lambda: first.add_and_norm(x, residual, norm, 1.0, ""))
    alone = microseconds(first.window, epochs, lambda: norm.after_adding(x, residual))
    return "All-reduce, over the norm", tokens, alone, fused - alone


def dispatch_rows(model: FirstRank, tokens: int) -> Iterator[tuple[str, int, float, float]]:
    layout = TokenLayout(RANKS, max(DISPATCH_TOKENS), RULE.top_k, CHANNELS, Fp8Format())
    ranks = [PeerAllToAll(window, model.target, layout) for window in windows(layout.window_bytes)]
    batches = [(*model.batch(tokens, rank), EXPERTS // RANKS, tokens, "") for rank in range(RANKS)]
    trips = [rank.send(*batch) for rank, batch in zip(ranks, batches, strict=True)]
    results = probe_rows(model.target, RANKS * tokens, CHANNELS)
    for rank, trip in zip(ranks, trips, strict=True):
        rank.reply(trip, results, rank.receive(trip)[1])
    first = ranks[0]
    rows, local = first.receive(trips[0])
    assert isinstance(rows, Fp8Activations)
    live = (local.experts >= 0).any(dim=1)
    values = rows.values.view(torch.uint8)[live].view(rows.values.dtype)
    packed = Fp8Activations(values, rows.scales[live], rows.format), Routing(*(x[live] for x in local))

    def layer(with_experts: bool) -> None:
        sent = first.send(*batches[0])
        rows, local = first.receive(sent)
        first.reply(sent, model.experts(rows, local) if with_experts else results, local)
        first.combine(sent, results[:tokens])

    def time(work: Callable[[], object], repeats: int) -> float:
        return microseconds(first.window, RANKS * layout.rows, work, repeats)

    experts = time(lambda: model.experts(*packed), 2)
    yield "Dispatch and combine, over the experts", tokens, experts, time(lambda: layer(True), 2) - experts
    yield "Their four kernels alone", tokens, 0, time(lambda: layer(False), 10) - time(lambda: None, 10)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    target = Target.detect("cuda")
    line = "| {} | {} | {:,.1f} | {:,.1f} |"
    print(f"{torch.cuda.get_device_name()}\n\n| | Tokens | Baseline, µs | Added, µs |\n|---|--:|--:|--:|")
    for tokens in SUM_TOKENS:
        print(line.format(*all_reduce_row(target, tokens)), flush=True)
    model = FirstRank(target)
    for tokens in DISPATCH_TOKENS:
        for row in dispatch_rows(model, tokens):
            print(line.format(*row), flush=True)


if __name__ == "__main__":
    main()
