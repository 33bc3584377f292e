"""V4's and V4.1's attention, with the RoPE and the FP8 cast that are fused around it."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.ops.attention.mla.hopper_attend import HopperAttender
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import probed_tokens
from moeserve_kernels.ops.attention.mla.reference import cached_rows
from moeserve_kernels.ops.attention.window import WINDOW_ATTENTION, WindowCaches, WindowSpec, spread_entries
from moeserve_kernels.ops.attention.window.fused import HopperWindowAttention, TritonWindowAttention
from moeserve_kernels.ops.attention.window.reference import WindowPlanner
from moeserve_kernels.ops.attention.window.synthetic import window_spec

# The interpreter warns of infinities and NaN that are meant.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MODELS = {
    "V4 top-k": {"entries": "v4", "window": "v4", "ratio": 4, "query_eps": 1e-6},
    "V4 all entries": {"entries": "v4", "window": "v4", "ratio": 128, "paged": True, "query_eps": 1e-6},
    "V4.1": {"entries": "v4.1-fp4", "window": "v4.1"},
    "V4.1 window": {"entries": None, "window": "v4.1"},
    "BF16": {"entries": "bf16-512", "window": "bf16-512", "output_format": None},
}


def run_step(attention, lengths, step, top_k=512, first_page=1):
    """A token's query depends only on its slot and position. Rows that no sequence holds are NaN."""
    spec, target = attention.spec, attention.target
    core, (format, ring) = spec.core, spec.core.caches[-1]
    pages = ScatteredPages(lengths, spec.page_size, target.device, first_page)
    batch = pages.batch(**step, rope_offset=2)
    rings = LatentCache.poisoned(len(lengths) + 1, format, ring, target.device)
    entries = LatentCache.poisoned(pages.num_pages, *core.caches[0], target.device)
    for slot, length in enumerate(lengths, start=1):
        rows = slot * ring + torch.arange(min(length, ring), device=target.device)
        rings.write(rows, probe_rows(target, len(rows), format.channels, seed=slot))
        if len(core.caches) > 1:
            rows = cached_rows(batch, slot, length * entries.page_rows // spec.page_size, entries.page_rows)
            entries.write(rows, probe_rows(target, len(rows), format.channels, seed=-slot))
    plan, caches = (
        WindowPlanner(WindowSpec(ring - 3, ring), target)(batch),
        WindowCaches.of(rings.pages, ring, batch),
    )
    if caches.scratch is not None:
        own = probe_rows(target, len(batch.positions), format.channels)
        LatentCache(caches.scratch, format, ring).write(plan.scratch_rows, own)
    keys = spread_entries(entries, spec, batch, top_k) if len(core.caches) > 1 else None
    queries = 1.5 * probe_rows(target, 97, core.heads * core.value_dim + 128)[batch.positions % 97]
    return as_seen(attention(queries[:, :-128], caches, plan, keys, batch))


def assert_step_matches(attention, *step, **options):
    operation = replace(WINDOW_ATTENTION, probe=lambda kernel, _: [run_step(kernel, *step, **options)])
    assert mismatch(operation, attention, attention.spec) is None


@pytest.mark.parametrize("paged", [False, True])
def test_prompts_read_widened_rows(target, paged):
    narrow = FORMATS["v4.1-footer"].resized(64, 0)
    spec = window_spec(
        target, narrow, narrow, 4, paged, heads=2, ring=9, rope=16, page_size=16, output_format=None
    )
    step = {"decodes": [(2, 7)], "chunks": [(1, 38, 41), (3, 0, 2), (0, 0, 0)]}
    assert_step_matches(TritonWindowAttention(spec, target), (41, 7, 2), step, top_k=6)


def force(attention, kernel, splits):
    chosen = getattr(attention, kernel)
    attention._kernel, chosen.splits = lambda *_: chosen, lambda _: splits


@pytest.mark.parametrize(
    ("model", "kernel", "splits"),
    [
        ("V4.1", "decode", 2),
        ("V4 all entries", "wgmma", 1),
        pytest.param("V4 all entries", "decode", 1, marks=pytest.mark.slow),
        pytest.param("V4.1", "wgmma", 4, marks=pytest.mark.slow),
        pytest.param("BF16", "wgmma", 1, marks=pytest.mark.slow),
    ],
)
def test_one_cuda_launch_does_it_all(target, hopper, model, kernel, splits):
    spec = window_spec(target, **MODELS[model], heads=11, ring=70, positions=9000)
    attention = HopperWindowAttention(spec, replace(target, num_sms=1))
    force(attention, kernel, splits)
    assert_step_matches(attention, (8500, 3), {"decodes": [(1, 8500), (0, 0), (2, 3)]}, top_k=200)


def test_a_peak_may_lag_far_behind_the_scores(target, hopper):
    """Scores that spread this widely both raise a head's peak and stay a little above it."""
    spec = window_spec(target, **MODELS["V4.1"], heads=9, ring=35, output_format=None)
    spec = replace(spec, core=replace(spec.core, scale=4 * spec.core.scale))
    attention = HopperWindowAttention(spec, replace(target, num_sms=1))
    assert_step_matches(attention, (400,), {"decodes": [(1, 400)], "width": 2}, top_k=330)


def test_a_slow_warp_keeps_its_angles_through_jobs_of_one_tile(target, hopper, monkeypatch):
    """The follower's second warp rotates results back, while its first copies the angles of later jobs."""
    monkeypatch.setenv("EMULATED_SLOW_WARP", "5")
    spec = window_spec(target, **MODELS["V4.1 window"], heads=32, ring=35, output_format=None)
    attention = HopperWindowAttention(spec, replace(target, num_sms=1))
    force(attention, "wgmma", 1)
    assert_step_matches(attention, (9, 30, 3), {"decodes": [(1, 9), (2, 30), (3, 3)]})


def test_a_last_wave_is_split(target, hopper):
    spec = window_spec(target, **MODELS["V4.1"], heads=17, ring=35)
    attention = HopperWindowAttention(spec, replace(target, num_sms=2))
    assert attention.wgmma.kernel(3)[0].constants["SPLITS"] == 2
    assert_step_matches(attention, (300,), {"decodes": [(1, 300)], "width": 3}, top_k=70)


@pytest.mark.parametrize("num_sms", [78, 114, 132], ids=["H20", "H100 PCIe", "H200"])
@pytest.mark.parametrize("heads", [8, 32, 64, 128])
@pytest.mark.parametrize("model", ["V4.1", "BF16", "V3.2"])
def test_the_self_check_reaches_every_size_of_cluster(target, model, heads, num_sms):
    card = replace(target, capability=90, num_sms=num_sms)
    if model == "V3.2":
        choose = HopperAttender([FORMATS["v3.2"]], heads, card).choose
    else:
        spec = window_spec(card, **MODELS[model], heads=heads)
        keys = Keys(LatentCache.poisoned(1, *spec.core.caches[0], card.device), torch.empty(0), None)
        choose = partial(HopperWindowAttention(spec, card)._kernel, keys=keys)

    def variants(counts):
        kernels = (choose(tokens).kernel(tokens)[0] for tokens in counts)
        return {(kernel.source, kernel.constants["SPLITS"]) for kernel in kernels}

    assert variants(probed_tokens(heads, card)) == variants(range(1, 3 * num_sms))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "heads"), [*((model, 64) for model in MODELS), ("V4.1", 16), ("V4 top-k", 128)]
)
def test_real_widths(target, hopper, model, heads):
    spec = window_spec(target, **MODELS[model], heads=heads, positions=40000)
    attention = HopperWindowAttention(spec, target)
    assert mismatch(WINDOW_ATTENTION, attention, spec) is None
    lengths, first_page = (
        (33000, 700, 90),
        2**31 // spec.core.formats[0].page_bytes(spec.core.caches[0][1]) + 1,
    )
    chunks = [(1, 32700, 33000), (2, 0, 700), (0, 0, 5), (0, 0, 0)]
    drafts = {"decodes": [(1, 33000), (0, 0), (3, 90), (2, 700)], "width": 3}
    waves = {"decodes": drafts["decodes"] * 8, "width": 6}
    for step in {"decodes": [(3, 90)], "chunks": chunks}, drafts, waves:
        assert_step_matches(attention, lengths, step, first_page=first_page)


@pytest.mark.gpu
def test_the_portable_kernel_at_real_widths(target):
    spec = window_spec(target, **MODELS["V4.1"], heads=16, positions=5000)
    assert mismatch(WINDOW_ATTENTION, TritonWindowAttention(spec, target), spec) is None


@pytest.mark.gpu
def test_deterministic_rows_do_not_depend_on_the_batch(target, hopper):
    target = replace(target, deterministic=True)
    attention = HopperWindowAttention(window_spec(target, **MODELS["V4.1"], positions=3000), target)
    alone = run_step(attention, (2900, 50), {"decodes": [(1, 2900)]})
    crowded = run_step(attention, (2900, 50), {"decodes": [(2, 50)] * 200 + [(1, 2900)]})
    drafted = run_step(attention, (2900, 50), {"decodes": [(1, 2900)], "width": 2})
    assert torch.equal(alone[0], crowded[-1]) and torch.equal(alone[0], drafted[-1])
