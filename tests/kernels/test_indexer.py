from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache, plain_format
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.indexer import INDEXER, Indexer, IndexerSpec, TopK, probe_at
from moeserve_kernels.ops.attention.indexer.fused import CudaIndexer, HopperIndexer, ScoreRows, TritonIndexer
from moeserve_kernels.ops.attention.indexer.reference import best_in_order
from moeserve_kernels.ops.attention.mla.reference import RowLists, cached_rows
from moeserve_kernels.ops.attention.sparse_mla import random_cache

# The interpreter warns of infinities and NaN that are meant.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PLAIN, FP8 = plain_format(torch.bfloat16, 16), FORMATS["index-fp8"]
SMALL = IndexerSpec(heads=3, format=PLAIN, page_rows=4, ratio=1, top_k=20, max_positions=400)
FP8_HEADS = {"format": FP8, "fp8_queries": True}
V32 = IndexerSpec(64, FP8, 64, 1, 2048, 163840, fp8_queries=True)
V41 = replace(V32, block=8, top_blocks=2048, heads=32, top_k=512)
REAL = {
    "V3.2": V32,
    "V3.2 in BF16": replace(V32, format=plain_format(torch.bfloat16, 128), page_rows=16),
    "V4": replace(V32, ratio=4, page_rows=32, top_k=512),
    "V4.1 naming": V41,
    "V4.1 narrowed": replace(V41, narrowed=True),
    "Qwen4": IndexerSpec(4, FP8, 16, 4, 512, 262144),
}


@pytest.fixture
def build(target, request):
    """Builds a kernel. With `tiny`, its buffers are so small that short rows go through every stage."""

    def build(kernel, spec, tiny=True):
        if kernel is not TritonIndexer:
            request.getfixturevalue("hopper" if kernel is HopperIndexer else "cuda_kernels")
        assert kernel.refusal(spec, target) is None
        indexer = kernel(spec, target)
        if tiny:
            indexer.scores_at_once, indexer.ranked_at_once = 1536, 64
            if kernel is not TritonIndexer:
                indexer.few_rows = indexer.many_rows = indexer.radix_select(64, 1, 12)
        return indexer

    return build


def test_the_best_come_in_order_and_the_earlier_of_equals_wins():
    scores = torch.tensor([[1.0, 5, -2, 1, 9, 1], [3, 2, 1, 0, 0, 0]])
    allowed = torch.tensor([[True] * 6, [False, True, True, False, False, False]])
    assert best_in_order(scores, allowed, 4).tolist() == [[0, 1, 3, 4], [1, 2, -1, -1]]


def check(indexer, length):
    operation = replace(INDEXER, probe=lambda kernel, spec: probe_at(kernel, spec, length))
    assert mismatch(operation, indexer, indexer.spec) is None


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (TritonIndexer, {"heads": 1}),  # half of its scores tie at zero
        (TritonIndexer, {"ratio": 4, "format": FP8.resized(16, 0)}),
        (TritonIndexer, {"block": 4, "top_blocks": 7}),
        (TritonIndexer, {"block": 4, "top_blocks": 7, "narrowed": True}),
        (CudaIndexer, {"block": 4, "top_blocks": 7}),
        (HopperIndexer, {"block": 4, "top_blocks": 13, "narrowed": True, "heads": 32} | FP8_HEADS),
    ],
    ids=lambda value: getattr(value, "name", None) or str(value),
)
def test_it_chooses_exactly_as_the_reference(build, kernel, options):
    check(build(kernel, replace(SMALL, **options)), 151)


def hard_scores(length, device):
    """Noise, plateaus, values that share most of their bits, ramps and infinities."""
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    ramp, rare = torch.arange(length).float(), (noise - noise.topk(9).values[-1]).relu()
    rows = [noise, -noise.abs(), torch.zeros(length), rare, noise.round(), 1 + noise.abs() * 2e-7]
    rows += [100 + noise * 0.01, ramp, -ramp, noise.sign() * torch.inf, noise * 1e-42]
    return torch.stack(rows).to(device) + 0.0  # the scoring kernel never gives -0


def check_top_k(indexer, length, copies=1):
    spec, device = indexer.spec, indexer.target.device
    scores = hard_scores(length, device).repeat(copies, 1)
    batch = ScatteredPages([length], spec.page_rows, device).batch(decodes=[(1, length)] * len(scores))
    slots = batch.decodes.slots
    padded = torch.nn.functional.pad(scores, (0, -length % 256), value=torch.nan)
    lists = RowLists(slots.new_zeros(len(scores), spec.top_k), torch.zeros_like(slots))
    indexer._top_k(ScoreRows(padded, 0, batch, slots), None, TopK(lists, None))
    best = best_in_order(scores, torch.ones_like(scores, dtype=torch.bool), spec.top_k)
    assert torch.equal(lists.rows, cached_rows(batch, 1, length, spec.page_rows)[best].int())


@pytest.mark.parametrize(
    ("kernel", "length"),
    [pytest.param(TritonIndexer, 67, marks=pytest.mark.slow), (CudaIndexer, 29), (CudaIndexer, 1203)],
)
def test_top_k_is_exact_on_ties_and_plateaus(build, kernel, length):
    check_top_k(build(kernel, SMALL), length)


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


def check_drafts(indexer, lengths, width, first_page=1):
    """Only rows that a sequence holds are written, and the rest of the cache is NaN."""
    spec, target = indexer.spec, indexer.target
    pages = ScatteredPages(lengths, spec.page_rows * spec.ratio, target.device, first_page)
    batch = pages.batch(decodes=[*enumerate(lengths, start=1), (0, 0)], width=width)
    cache = LatentCache.poisoned(pages.num_pages, spec.format, spec.page_rows, target.device)

    def whole_numbers(*shape, seed):
        return probe_rows(target, *shape, seed=seed).mul(2).round().clamp(-7, 7).index_fill(-1, zero, 7)

    zero, tokens = torch.zeros(1, dtype=torch.long, device=target.device), len(batch.positions)
    for slot, length in enumerate(lengths, start=1):
        rows = cached_rows(batch, slot, length // spec.ratio, spec.page_rows)
        cache.write(rows, whole_numbers(len(rows), spec.format.channels, seed=slot))
    queries = whole_numbers(tokens, spec.heads, spec.format.channels, seed=8).flatten(1)
    inputs = (
        queries,
        whole_numbers(tokens, spec.heads, seed=9).float(),
        cache.pages,
        batch,
        Runs.of(batch).slots,
    )
    actual, expected = indexer(*inputs).lists, Indexer(spec, target)(*inputs).lists
    assert torch.equal(actual.rows, expected.rows) and torch.equal(actual.counts, expected.counts)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [(TritonIndexer, {"heads": 20} | FP8_HEADS), (HopperIndexer, {"heads": 64} | FP8_HEADS)],
)
def test_draft_tokens_choose_for_themselves(build, kernel, options):
    check_drafts(build(kernel, replace(SMALL, **options)), (22, 70), width=5)


def test_drafts_of_few_heads_share_the_narrowest_tile(build):
    check_drafts(build(TritonIndexer, SMALL), (22, 70), width=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (model, kernel)
        for model, spec in REAL.items()
        for kernel in INDEXER.kernels
        if (spec.fp8_queries and spec.format == FP8) or kernel is not HopperIndexer
    ],
)
def test_real_widths(build, kernel, model):
    indexer = build(kernel, REAL[model], tiny=False)
    for length in (1500, 30001, 70001):
        check(indexer, length)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "copies"), [(2049, 1), (4000, 30), (33001, 1), (33001, 30), (160000, 1)])
def test_top_k_at_real_lengths(build, length, copies):
    check_top_k(build(CudaIndexer, V32, tiny=False), length, copies)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 2, 6])
def test_keys_past_two_gibibytes(build, width):
    first_page = 2**31 // FP8.page_bytes(64) + 1
    check_drafts(build(HopperIndexer, V32, tiny=False), (2050, 9000, 33000), width, first_page)
