"""Checks and times latent attention at DeepSeek-V3's widths on a GPU: `python -m benchmarks.mla`.

Times cover the whole operation: the append, the products around the latent, and the attention itself.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from triton.testing import do_bench, do_bench_cudagraph

from moeserve_kernels.launch import compile_ahead
from moeserve_kernels.mla import MLA, MlaSpec
from moeserve_kernels.mla.formats import LatentCache
from moeserve_kernels.mla.fused import TritonMla
from moeserve_kernels.mla.gluon_prefill import GluonPrefill
from moeserve_kernels.mla.synthetic import mla_spec
from moeserve_kernels.mla.triton_prefill import PrefillTiles
from moeserve_kernels.operation import probe_rows
from moeserve_kernels.paging_probe import ScatteredPages
from moeserve_kernels.rows import Fp8Format
from moeserve_kernels.selection import mismatch
from moeserve_kernels.target import Target

DECODES = ([1150], [32000], [1150] * 8, [1150] * 32, [1150] * 256, [10000] * 16, [32000] + [1000] * 63)
PROMPTS = ([(0, 1024)], [(0, 1024)] * 8, [(0, 8192)], [(23808, 32000)])
OTHER_TILES = (GluonPrefill(take_turns=False), PrefillTiles(128, 64, 8, 3))


def step(mla: TritonMla, runs: list[tuple[int, int]]) -> Callable[[], object]:
    """One call, for sequences that each run the positions (start, end)."""
    spec, target = mla.spec, mla.target
    pages = ScatteredPages([end for _, end in runs], spec.page_size, target.device)
    cache = LatentCache.poisoned(pages.num_pages, mla.cache_format, spec.page_size, target.device)
    rows = torch.arange(pages.num_pages * spec.page_size, device=target.device)
    cache.write(rows, probe_rows(target, len(rows), cache.format.channels))
    if all(end - start == 1 for start, end in runs):
        batch = pages.batch(decodes=[(i + 1, end) for i, (_, end) in enumerate(runs)])
    else:
        batch = pages.batch(chunks=[(i + 1, *run) for i, run in enumerate(runs)])
    queries = probe_rows(target, len(batch.positions), spec.heads * (spec.key_dim + spec.rope.dims))
    latents = probe_rows(target, len(batch.positions), cache.format.channels)
    return partial(mla, queries, latents, cache.pages, batch)


def time_decodes(mla: TritonMla) -> None:
    spec = mla.spec
    for lengths in DECODES:
        seconds = do_bench_cudagraph(step(mla, [(n - 1, n) for n in lengths]), rep=3) / 1e3
        work = 2 * sum(lengths) * spec.heads * (2 * spec.rank + spec.rope.dims)
        print(
            f"  decode {len(lengths):3} x {sum(lengths) // len(lengths):5}: {seconds * 1e6:7.1f} us"
            f" {work / seconds / 1e12:4.0f} TFLOP/s"
            f" {sum(lengths) * mla.cache_format.row_bytes / seconds / 1e9:5.0f} GB/s of cache"
        )


def time_prompts(mla: TritonMla) -> None:
    spec = mla.spec
    for runs in PROMPTS:
        seconds = do_bench(step(mla, runs), warmup=1, rep=10) / 1e3
        pairs = sum((end - start) * (start + end) / 2 for start, end in runs)
        work = 2 * pairs * spec.heads * (spec.key_dim + spec.rope.dims + spec.value_dim)
        print(
            f"  prompt {len(runs)} x {runs[0]}: {seconds * 1e3:7.2f} ms {work / seconds / 1e12:4.0f} TFLOP/s"
        )


def variants(spec: MlaSpec, target: Target, sweep: bool) -> Iterator[tuple[str, TritonMla, list[Callable]]]:
    best, *others = (kernel for kernel in MLA.kernels if not kernel.refusal(spec, target))
    for kernel in (best, *others):
        yield kernel.name, kernel(spec, target), [time_decodes, time_prompts]
    yield "fp8 cache", best(replace(spec, kv_scale=0.03), target), [time_decodes]
    yield "16 heads", best(replace(spec, expansion=spec.expansion[:16]), target), [time_decodes]
    yield "deterministic", best(spec, replace(target, deterministic=True)), [time_decodes, time_prompts]
    for tiles in OTHER_TILES if sweep else ():
        mla = TritonMla(spec, target)
        mla.prefill_tiles = tiles
        yield str(tiles), mla, [time_prompts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also try other tiles for prompts")
    target = Target.detect("cuda")
    spec = mla_spec(target, positions=32000, output_format=Fp8Format())
    chosen = list(variants(spec, target, parser.parse_args().sweep))
    with suppress(Exception):  # a variant that cannot be compiled says so in its turn
        compile_ahead(lambda: [MLA.probe(mla, mla.spec) for _, mla, _ in chosen])
    for name, mla, timings in chosen:
        try:
            print(f"{name}: {mismatch(MLA, mla, mla.spec) or 'matches the reference'}", flush=True)
            for timing in timings:
                timing(mla)
        except Exception as error:
            print(f"{name} failed: {error}", flush=True)


if __name__ == "__main__":
    main()
