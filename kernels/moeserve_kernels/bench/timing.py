"""Times GPU work without the host's share, and measures what the card can do at best."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from moeserve_kernels.formats.activations import FP8


def stopwatch(work: Callable[[], object]) -> Callable[[], float]:
    """Captures `work` in a graph. The result replays it, and gives the seconds that it took."""
    work()  # loads its kernels, which a capture may not do
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def measure(work: object = work) -> float:  # holding `work` keeps its inputs alive
        graph.replay()  # so that the card is busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return measure


def median_seconds(work: Callable[[], object]) -> float:
    measure = stopwatch(work)
    return statistics.median(measure() for _ in range(3))


@dataclass(frozen=True)
class CardLimits:
    bytes_a_second: float
    bf16_flops: float
    fp8_flops: float

    @classmethod
    def measure(cls) -> "CardLimits":
        """A large copy, counting reads and writes, and cuBLAS's large GEMMs on random values."""
        source, target = torch.randn(2, 2**28, device="cuda")
        a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
        a8, b8, one = a.to(FP8), b.to(FP8), torch.ones((), device="cuda")
        flops = 2 * len(a) ** 3
        return cls(
            # In a graph, a plain copy would go to the slower copy engines.
            2 * source.nbytes / median_seconds(lambda: torch.neg(source, out=target)),
            flops / median_seconds(lambda: a @ b.T),
            flops / median_seconds(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype)),
        )
