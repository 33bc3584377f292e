from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.latent_cache import FORMATS, plain_format
from moeserve_kernels.ops.attention.indexer import INDEXER, Indexer, IndexerSpec, probe_at
from moeserve_kernels.ops.attention.indexer.reference import best_in_order
from moeserve_kernels.ops.attention.indexer.triton_indexer import TritonIndexer
from moeserve_kernels.ops.attention.mla.reference import cached_rows
from moeserve_kernels.ops.attention.sparse_mla import random_cache

# The interpreter warns of infinities and NaN that are meant.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PLAIN = plain_format(torch.bfloat16, 16)
SMALL = IndexerSpec(heads=3, format=PLAIN, page_rows=4, ratio=1, top_k=20, max_positions=400)
REAL = IndexerSpec(64, plain_format(torch.bfloat16, 128), 16, 1, 2048, 163840)
BLOCKS = {"block": 8, "top_blocks": 2048, "heads": 32, "top_k": 512}


def test_the_best_come_in_order_and_the_earlier_of_equals_wins():
    scores = torch.tensor([[1.0, 5, -2, 1, 9, 1], [3, 2, 1, 0, 0, 0]])
    allowed = torch.tensor([[True] * 6, [False, True, True, False, False, False]])
    assert best_in_order(scores, allowed, 4).tolist() == [[0, 1, 3, 4], [1, 2, -1, -1]]


def check(spec, target, length, **limits):
    indexer = TritonIndexer(spec, target)
    vars(indexer).update(limits)
    operation = replace(INDEXER, probe=lambda kernel, _: probe_at(kernel, spec, length))
    assert mismatch(operation, indexer, spec) is None


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 1},  # half of its scores tie at zero
        {"ratio": 4, "format": FORMATS["index-fp8"].resized(16, 0)},
        {"block": 4, "top_blocks": 7},
        {"block": 4, "top_blocks": 7, "narrowed": True},
    ],
    ids=str,
)
def test_it_chooses_exactly_as_the_reference(target, options):
    check(replace(SMALL, **options), target, 101, scores_at_once=512, ranked_at_once=64)


@pytest.mark.parametrize("scale", [1e-42, 1.0, -1.0, 1e38, float("nan")])
def test_any_scores_give_a_full_list_of_the_sequences_own_rows(target, scale):
    pages = ScatteredPages([70], SMALL.page_rows, target.device)
    batch, cache = pages.batch(decodes=[(1, 70)]), random_cache(target, PLAIN, SMALL.page_rows, 72)
    weights = torch.full((1, 3), scale, device=target.device)
    inputs = probe_rows(target, 1, 48, seed=1), weights, cache.pages, batch, batch.decodes.slots
    (rows, counts), _ = TritonIndexer(SMALL, target)(*inputs)
    assert counts.tolist() == [20] and len(rows.unique()) == 20
    assert torch.isin(rows, cached_rows(batch, 1, 70, SMALL.page_rows)).all()
    if abs(scale) == 1:
        assert torch.equal(rows, Indexer(SMALL, target)(*inputs).lists.rows)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"format": FORMATS["index-fp8"], "ratio": 4, "top_k": 512}, BLOCKS, BLOCKS | {"narrowed": True}],
    ids=["V3.2", "V4 in FP8", "V4.1 naming", "V4.1 narrowed"],
)
def test_real_widths(target, options):
    check(replace(REAL, **options), target, 70001)
