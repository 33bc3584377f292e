"""Walks the Gluon kernels through every hand-over, at sizes that `compute-sanitizer` can finish.

It pretends that the card has one multiprocessor, so that a program serves several heads or tokens and reuses
each stage. Only the kernels run: the tests check their results.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.ops.attention.mla.fused import GluonMla
from moeserve_kernels.ops.attention.mla.gluon_common import sync_group
from moeserve_kernels.ops.attention.mla.gluon_prefill import GluonPrefill
from moeserve_kernels.ops.attention.mla.synthetic import mla_spec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA
from moeserve_kernels.ops.attention.sparse_mla.fused import GluonSparseAttention
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec

HEADS, LENGTHS = 4, (420, 70, 130)
CONTROL_PROGRAMS = 512
PROMPT = {"chunks": [(1, 0, 420)]}
DECODES = {"decodes": [(1, 420), (2, 70), (0, 0), (3, 130)]}


def product_on_the_cpu(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """cuBLAS's product faults under the race checker, even with none of our code in the process."""
    out.copy_(a.cpu().float() @ b.cpu().float())


@patch("torch.mm", product_on_the_cpu)
def latent_attention(target: Target, step: dict[str, Any], **options: Any) -> None:
    spec = mla_spec(target, HEADS, **options)
    mla = GluonMla(spec, target)
    mla.prefill_tiles = GluonPrefill(stretch=384)  # the prompt's last queries then span two stretches
    pages = ScatteredPages(LENGTHS, spec.page_size, target.device)
    cache = LatentCache.poisoned(pages.num_pages, mla.cache_format, spec.page_size, target.device)
    batch = pages.batch(**step)
    queries = probe_rows(target, len(batch.positions), HEADS * (spec.key_dim + spec.rope.dims))
    mla(queries, probe_rows(target, len(queries), spec.rank + spec.rope.dims), cache.pages, batch)


def two_listed_caches(target: Target) -> None:
    caches = (FORMATS["v4.1-fp4"], 32), (FORMATS["v4.1"], 128)
    spec = SparseSpec(HEADS, 512, 0.1, caches, sinks=probe_rows(target, HEADS).float())
    SPARSE_MLA.probe(GluonSparseAttention(spec, target), spec)


@gluon.jit
def _store(place, value):
    sync_group()
    gl.store(place, value)
    sync_group()


@gluon.jit
def _control_hopper(numbers):
    value = gl.load(numbers)
    sync_group()
    own = numbers + 1 + 3 * gl.program_id(0)
    gl.warp_specialize(
        [(_store, (own, value)), (_store, (own + 1, value)), (_store, (own + 2, value))], [4, 4], [160, 136]
    )


def control(target: Target) -> None:
    """Three warp groups with no shared memory of their own. Whatever is reported here is in Triton's code."""
    numbers = torch.ones(1 + 3 * CONTROL_PROGRAMS, dtype=torch.int32, device=target.device)
    _control_hopper[(CONTROL_PROGRAMS,)](numbers, num_warps=4, maxnreg=168)


PATHS = {
    "prompt": partial(latent_attention, step=PROMPT),
    "prompt-to-fp8": partial(latent_attention, step=PROMPT, output_format=Fp8Format()),
    "decode": partial(latent_attention, step=DECODES),
    "decode-from-fp8": partial(latent_attention, step=DECODES, kv_scale=1.0),
    "sparse": two_listed_caches,
    "control": control,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PATHS, default=PATHS)
    paths = parser.parse_args().only
    target = replace(Target.detect("cuda"), num_sms=1)
    for name in paths:
        PATHS[name](target)
        torch.cuda.synchronize()
        print(name, "ran", flush=True)


if __name__ == "__main__":
    main()
