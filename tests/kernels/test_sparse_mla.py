"""Attention over listed rows: the public call against a softmax, and the kernels against the reference."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows, worst_row_error
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA, random_cache
from moeserve_kernels.ops.attention.sparse_mla.fused import GluonSparseAttention, TritonSparseAttention
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseAttention, SparseSpec
from moeserve_kernels.runtime.triton_launch import compile_ahead
from moeserve_kernels.sparse_mla import open_cache, page_bytes, sparse_attention, write_rows
from tests.support.matching import assert_matches

# The interpreter warns of infinities and NaN that are meant.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ATTENDED = [name for name, format in FORMATS.items() if format.channels >= 512]
PAIRS = [("bf16-512", "bf16-512"), ("v4", "v4"), ("v4.1-fp4", "v4.1")]
KERNELS = [TritonSparseAttention, pytest.param(GluonSparseAttention, marks=pytest.mark.gpu)]


def spec_for(target, names, heads, sinks=False, paged=False):
    sinks = 2 * probe_rows(target, heads, seed=3).float() if sinks else None
    caches = tuple((FORMATS[name], rows) for name, rows in zip(names, (32, 131), strict=False))
    return SparseSpec(heads, 512, 0.1, caches, paged, sinks)


def ints(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def test_the_public_call_equals_a_dense_softmax(target):
    def filled(name, seed):
        pages = torch.full((3, 4, 1, page_bytes(name, 4) // 4), 255, dtype=torch.uint8, device=target.device)
        cache, rows = open_cache(pages, name, 4), ints(target, range(4, 12))
        write_rows(cache, rows, probe_rows(target, 8, 512, seed=seed))
        return cache, cache.read(rows)

    (far, far_rows), (near, near_rows) = filled("v4.1-fp4", 1), filled("v4", 2)
    queries, sinks = probe_rows(target, 2, 3, 512), probe_rows(target, 3, seed=3).float()
    out = torch.empty_like(queries)
    result, totals = sparse_attention(
        queries, far, ints(target, [[-1, 5, 11, 0], [0, 0, 0, 0]]), 0.05, counts=ints(target, [3, 0]),
        sinks=sinks, extra_cache=near, extra_rows=ints(target, [[4, -1], [-1, -1]]), out=out,
    )  # fmt: skip

    keys = torch.stack((far_rows[1], far_rows[7], near_rows[0]))
    scores = torch.cat((queries[0].float() @ keys.T * 0.05, sinks[:, None]), dim=1)
    assert result is out
    assert worst_row_error(out[0], scores.softmax(dim=1)[:, :3] @ keys) < 0.01
    assert not out[1].any()
    torch.testing.assert_close(totals, torch.stack((scores.logsumexp(dim=1), sinks)), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": torch.zeros(2, 4, dtype=torch.int64)}, "rows must be torch.int32"),
        ({"rows": torch.zeros(3, 4, dtype=torch.int32)}, r"rows must have the shape \[2, n\]"),
        ({"queries": torch.zeros(2, 3, 512)}, "queries must have the shape"),
        ({"sinks": torch.zeros(4)}, "sinks"),
        ({"extra_rows": torch.zeros(2, 1, dtype=torch.int32)}, "go together"),
        ({"out": torch.zeros(2, 3, 576)[..., :512]}, "contiguous"),
    ],
)
def test_bad_arguments_are_named(change, message):
    cache = open_cache(torch.zeros(2, 4, 576, dtype=torch.bfloat16), "bf16", 4)
    arguments = {"queries": torch.zeros(2, 3, 576), "rows": torch.zeros(2, 4, dtype=torch.int32)} | change
    with pytest.raises(ValueError, match=message):
        sparse_attention(cache=cache, scale=1.0, **arguments)


@pytest.mark.parametrize(("name", "message"), [("528", "choose from"), ("v3.2", "take 2624 bytes")])
def test_a_cache_must_fit_its_named_format(name, message):
    with pytest.raises(ValueError, match=message):
        open_cache(torch.zeros(2, 4 * 528, dtype=torch.uint8), name, 4)


def cuda_case(name):
    quick = name in ("v3.2", "v3.2-nvfp4")  # the window's tests read V4's and V4.1's
    return pytest.param(GluonSparseAttention, name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("kernel", "name"), [*((TritonSparseAttention, name) for name in ATTENDED), *map(cuda_case, ATTENDED)]
)
def test_every_format_is_read(target, request, monkeypatch, kernel, name):
    if kernel is GluonSparseAttention:  # so few tokens go to its CUDA kernel, which needs no Gluon
        request.getfixturevalue("hopper")
        monkeypatch.setattr(kernel, "refusal", lambda *_: None)
    spec, target = spec_for(target, [name], heads=3), replace(target, num_sms=9)
    keys = Keys(random_cache(target, *spec.caches[0], 32), ints(target, [[63, -1, 32, 40, 41]]), None)

    def run(attention):
        queries = probe_rows(attention.target, 1, 3, FORMATS[name].channels)
        attention(queries, keys, output := queries.new_empty(1, 3, 512))
        return output

    assert_matches(kernel, SparseAttention, spec, target, run)


@pytest.mark.parametrize(("heads", "num_sms"), [(67, 2), pytest.param(19, 7, marks=pytest.mark.slow)])
def test_blocks_take_a_tokens_heads_or_split_its_rows(target, hopper, heads, num_sms):
    spec, target = spec_for(target, ["v3.2"], heads, sinks=True), replace(target, num_sms=num_sms)
    lists = ints(target, [[-1, *range(32, 101)], list(range(50, 120))])
    keys = Keys(random_cache(target, *spec.caches[0], 96), lists, ints(target, [70, 9]))

    def probe(attention, _):
        queries = probe_rows(attention.target, 2, heads, 576)
        totals = attention(queries, keys, output := queries.new_empty(2, heads, 512))
        return [output.float(), totals]

    assert mismatch(replace(SPARSE_MLA, probe=probe), GluonSparseAttention(spec, target), spec) is None


@pytest.mark.parametrize("kernel", KERNELS)
def test_empty_tiles_and_empty_lists_beside_nan(target, kernel):
    spec = spec_for(target, ["v3.2"], heads=5)
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    lists = ints(target, [[-1] * 64 + [33, 50, 34], [-1] * 67, [0] * 67])
    keys = Keys(random_cache(target, *spec.caches[0], 32), lists, ints(target, [67, 67, 0]))
    queries = probe_rows(target, 3, 5, 576)
    ours, expected = (torch.full_like(queries[..., :512], torch.nan).contiguous() for _ in range(2))
    totals = kernel(spec, target)(queries, keys, ours)
    torch.testing.assert_close(
        totals, SparseAttention(spec, target)(queries, keys, expected), atol=1e-3, rtol=0
    )
    assert worst_row_error(ours[0], expected[0].float()) < 0.01
    assert not ours[1:].any() and totals[1:].isneginf().all()


@pytest.mark.parametrize("paged", [False, True])
def test_two_caches_and_sinks(target, paged):
    narrow = FORMATS["v4.1-footer"].resized(64, 0)
    spec = SparseSpec(2, 64, 0.3, ((narrow, 4), (narrow, 9)), paged, probe_rows(target, 2).float())
    assert TritonSparseAttention.refusal(spec, target) is None
    assert mismatch(SPARSE_MLA, TritonSparseAttention(spec, target), spec) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "names", "pairs"),
    # Triton's tiles for 64 heads are slow to compile, and it reads every format at fewer heads above.
    [(GluonSparseAttention, ATTENDED, PAIRS), (TritonSparseAttention, ["bf16"], PAIRS[:1])],
    ids=["gluon", "triton"],
)
def test_real_widths(target, kernel, names, pairs):
    specs = [spec_for(target, [name], heads=128) for name in names]
    specs += [
        spec_for(target, pair, 64, sinks=True, paged=paged) for pair in pairs for paged in (False, True)
    ]
    built = [(kernel(spec, target), spec) for spec in specs if not kernel.refusal(spec, target)]
    compile_ahead(lambda: [SPARSE_MLA.probe(*pair) for pair in built])
    assert [
        (SPARSE_MLA.describe(spec), why) for one, spec in built if (why := mismatch(SPARSE_MLA, one, spec))
    ] == []


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [GluonSparseAttention, TritonSparseAttention])
def test_many_long_lists_past_2_to_the_31(target, kernel):
    spec = spec_for(target, ["v3.2"], heads=128)
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    first = 2**31 // 656 // 32 * 32
    cache = LatentCache.poisoned(first // 32 + 256, *spec.caches[0], target.device)
    cache.write(torch.arange(first, first + 8192, device=target.device), probe_rows(target, 8192, 576))
    draws = torch.randint(-500, 8192, (300, 2000), generator=torch.Generator().manual_seed(0)).to(
        target.device
    )
    keys = Keys(cache, torch.where(draws < 0, -1, first + draws).int(), (draws[:, 0].abs() % 2100).int())

    def run(attention):
        queries = probe_rows(attention.target, 300, 128, 576)
        attention(queries, keys, output := queries.new_empty(300, 128, 512))
        return output

    assert_matches(kernel, SparseAttention, spec, target, run)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["v3.2", "v4"])
def test_a_prompt_reads_a_widened_cache(target, hopper, name):
    spec, tokens = spec_for(target, [name], heads=64), 5 * target.num_sms
    draws = torch.randint(-50, 500, (tokens, 130), generator=torch.Generator().manual_seed(0))
    lists = torch.where(draws < 0, -1, 32 + draws).int().to(target.device)
    keys = Keys(random_cache(target, *spec.caches[0], 500), lists, None)
    assert GluonSparseAttention(spec, target)._widens(tokens, keys)

    def run(attention):
        queries = probe_rows(attention.target, tokens, 64, FORMATS[name].channels)
        attention(queries, keys, output := queries.new_empty(tokens, 64, 512))
        return output

    assert_matches(GluonSparseAttention, SparseAttention, spec, target, run)
