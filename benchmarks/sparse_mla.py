"""Times sparse attention and its indexer at DeepSeek's widths on a GPU: `python -m benchmarks.sparse_mla`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from moeserve_kernels.indexer import IndexerSpec
from moeserve_kernels.indexer.triton_indexer import TritonIndexer
from moeserve_kernels.launch import compile_ahead
from moeserve_kernels.mla.formats import FORMATS, plain_format
from moeserve_kernels.operation import probe_rows
from moeserve_kernels.paging_probe import ScatteredPages
from moeserve_kernels.runs import Runs
from moeserve_kernels.sparse_mla import sparse_attention
from moeserve_kernels.sparse_mla.operation import random_cache
from moeserve_kernels.target import Target

PAGE_ROWS = 64
CONTEXT = 8192


@dataclass(frozen=True)
class Timed:
    name: str
    run: Callable[[], object]
    operations: float


def attention(target: Target, format: str, heads: int, top_k: int, sequences: int, queries: int) -> Timed:
    """Each query lists `top_k` random rows of its own sequence's context."""
    tokens, layout = sequences * queries, FORMATS[format]
    cache = random_cache(target, layout, PAGE_ROWS, sequences * CONTEXT)
    picks = torch.rand(tokens, CONTEXT, device=target.device).topk(top_k).indices.sort().values
    firsts = PAGE_ROWS + torch.arange(tokens, device=target.device)[:, None] // queries * CONTEXT
    run = partial(
        sparse_attention,
        probe_rows(target, tokens, heads, layout.channels),
        cache,
        (firsts + picks).int(),
        0.1,
    )
    name = f"{format}, {heads} heads, top {top_k}, {sequences} x {queries} queries"
    return Timed(name, run, 2 * tokens * heads * top_k * (layout.channels + 512))


def indexer(target: Target, fp8: bool, sequences: int, queries: int, length: int) -> Timed:
    format = FORMATS["index-fp8"] if fp8 else plain_format(torch.bfloat16, 128)
    pages = ScatteredPages([length] * sequences, PAGE_ROWS, target.device)
    cache = random_cache(target, format, PAGE_ROWS, pages.num_pages * PAGE_ROWS)
    slots = range(1, sequences + 1)
    if queries == 1:
        batch = pages.batch(decodes=[(slot, length) for slot in slots])
    else:
        batch = pages.batch(chunks=[(slot, length - queries, length) for slot in slots])
    tokens = sequences * queries
    choose = TritonIndexer(IndexerSpec(64, format, PAGE_ROWS, 1, 2048, 163840), target)
    inputs = probe_rows(target, tokens, 64 * 128), probe_rows(target, tokens, 64, seed=1).float()
    run = partial(choose, *inputs, cache.pages, batch, Runs.of(batch).slots)
    name = f"indexer, {format.name}, {sequences} x {queries} queries in {length}"
    return Timed(name, run, 2 * tokens * (length - queries / 2) * 64 * 128)


def main() -> None:
    target = Target.detect("cuda")
    cases = [attention(target, format, 128, 2048, 128, 2) for format in ("v3.2", "bf16", "v3.2-nvfp4")]
    cases += [attention(target, format, 128, 2048, 1, 4096) for format in ("bf16", "v3.2")]
    cases += [attention(target, "v3.2", 128, 2048, 1, 1)]
    cases += [attention(target, format, 64, 640, 128, 2) for format in ("bf16-512", "v4", "v4.1")]
    shapes = (1, 1, 32000), (64, 1, 32000), (1, 4096, 32000)
    cases += [indexer(target, fp8, *shape) for fp8 in (False, True) for shape in shapes]
    compile_ahead(lambda: [case.run() for case in cases])
    for case in cases:
        seconds = do_bench_cudagraph(case.run, rep=5) / 1e3
        print(
            f"{case.name:58} {seconds * 1e6:8.1f} us {case.operations / seconds / 1e12:4.0f} TFLOP/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
