"""Latent attention's kernels against the torch reference, and the reference against the MHA form."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.ops.attention.mla import MLA, Mla
from moeserve_kernels.ops.attention.mla.fused import GluonMla, TritonMla
from moeserve_kernels.ops.attention.mla.synthetic import mla_spec
from moeserve_kernels.ops.attention.mla.triton_attend import triton_attender
from moeserve_kernels.ops.attention.mla.triton_prefill import PrefillTiles
from moeserve_kernels.ops.residual.norm.reference import rms_norm

TINY = {"heads": 2, "head_dim": 32, "rank": 64, "rope": 16}
GLM = {"heads": 64, "key_dim": 192, "head_dim": 256, "selected": 280, "output_format": Fp8Format()}
# The interpreter warns of the logarithm of an empty row's sum, which is meant to be minus infinity.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

on_gpu = pytest.mark.parametrize("kernel", [GluonMla, TritonMla])


def build(kernel, spec, target):
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    return kernel(spec, target)


def run_steps(mla, spec, lengths, steps, first_page=1):
    """Each token's input depends only on its slot and position. Gives each step's rows."""
    target = mla.target
    pages = ScatteredPages(lengths, spec.page_size, target.device, first_page)
    cache = LatentCache.poisoned(pages.num_pages, mla.cache_format, spec.page_size, target.device)
    widths = [spec.heads * (spec.key_dim + spec.rope.dims), spec.rank + spec.rope.dims]
    inputs = probe_rows(target, 997, sum(widths))
    results = []
    for step in steps:
        batch = pages.batch(**step, rope_offset=3)
        runs = [(slot, step.get("width", 1)) for slot, _ in step.get("decodes", ())]
        runs += [(slot, end - start) for slot, start, end in step.get("chunks", ())]
        slots = torch.cat([torch.full((count,), slot) for slot, count in runs]).to(target.device)
        queries, latents = inputs[(batch.positions + 331 * slots) % len(inputs)].split(widths, dim=1)
        results.append(as_seen(mla(queries, latents, cache.pages, batch)))
    return results


def assert_steps_match(mla, spec, lengths, steps, first_page=1):
    operation = replace(MLA, probe=lambda kernel, _: run_steps(kernel, spec, lengths, steps, first_page))
    assert mismatch(operation, mla, spec) is None


def test_reference_equals_attention_over_expanded_keys(target):
    target = target.exact()
    spec = mla_spec(target, **TINY)
    pages = ScatteredPages([40], spec.page_size, target.device)
    mla, batch = Mla(spec, target), pages.batch(chunks=[(1, 0, 40)])
    cache = LatentCache.poisoned(pages.num_pages, mla.cache_format, spec.page_size, target.device)
    queries, latents = probe_rows(target, 40, 2, 48), probe_rows(target, 40, 80, seed=1)

    expanded = torch.einsum(
        "tr,hcr->thc", rms_norm(latents[:, :64], spec.latent_norm, spec.eps), spec.expansion
    )
    shared = spec.rope.rotate(latents[:, None, 64:], batch.positions).expand(-1, 2, -1)
    q = torch.cat((queries[..., :32], spec.rope.rotate(queries[..., 32:], batch.positions)), dim=2)
    k, v = torch.cat((expanded[..., :32], shared), dim=2), expanded[..., 32:]
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, scale=spec.scale
    )

    actual = mla(queries.flatten(1), latents, cache.pages, batch)
    torch.testing.assert_close(actual, expected.transpose(0, 1).flatten(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"interleaved": False},
        {"rank": 256, "key_dim": 48},  # absorb_q then has several programs for each head
        {"kv_scale": 0.03, "output_format": Fp8Format(32), "page_size": 24},
        {"selected": 36, "heads": 8},  # only the first step is short enough to be expanded
    ],
    ids=str,
)
def test_self_check(target, options):
    spec = mla_spec(target, **TINY | options, positions=40)
    assert TritonMla.refusal(spec, target) is None
    assert mismatch(MLA, TritonMla(spec, target), spec) is None


def test_prompts_span_stretches_and_drafts_follow(target):
    spec = mla_spec(target, **TINY, positions=160)
    mla = TritonMla(spec, target)
    mla.prefill_tiles, mla.absorbed_at_once = PrefillTiles(32, 16, 4, 2, stretch=64), 8
    steps = [
        {"chunks": [(1, 0, 70), (2, 0, 3), (3, 0, 37)]},
        {"decodes": [(2, 4)], "chunks": [(3, 37, 38), (1, 70, 150)]},
        {"chunks": [(0, 0, 0), (3, 38, 40), (0, 0, 0)]},  # as a graph pads them
        {"decodes": [(2, 7), (0, 0), (1, 153), (3, 43)], "width": 3},
    ]
    assert_steps_match(mla, spec, (153, 7, 43), steps)


def assert_same_bits_in_any_batch(mla, spec, length):
    cut, last = length // 3, length - 1
    whole = run_steps(mla, spec, (length,), [{"chunks": [(1, 0, length)]}])[0]
    steps = [
        {"chunks": [(2, 0, 5), (1, 0, cut)]},
        {"decodes": [(2, 6)], "chunks": [(1, cut, last - 2)]},
        {"decodes": [(0, 0), (1, last), (2, 8)], "width": 2},
        {"decodes": [(1, length)]},
    ]
    first, second, drafted, alone = run_steps(mla, spec, (length, 8), steps)
    assert torch.equal(torch.cat((first[5:], second[1:], drafted[2:4], alone)), whole)


def test_deterministic_rows_do_not_depend_on_the_batch(target):
    target = replace(target, deterministic=True)
    spec = mla_spec(target, **TINY)
    assert_same_bits_in_any_batch(TritonMla(spec, target), spec, 12)


def test_deterministic_mode_cuts_long_contexts(target):
    target = replace(target, deterministic=True)
    spec = mla_spec(target, **TINY, positions=1100)
    pages = ScatteredPages((1100, 600), spec.page_size, target.device)

    def probe(mla, _):
        batch = pages.batch(decodes=[(1, 1100), (2, 600)])  # a pass that only compiles spoils its plans
        cache = LatentCache.poisoned(pages.num_pages, mla.cache_format, spec.page_size, target.device)
        rows = torch.arange(pages.num_pages * spec.page_size, device=target.device)
        cache.write(rows, probe_rows(target, len(rows), 80))
        return [mla(probe_rows(mla.target, 2, 96), probe_rows(mla.target, 2, 80), cache.pages, batch).float()]

    assert mismatch(replace(MLA, probe=probe), TritonMla(spec, target), spec) is None


@pytest.mark.gpu
@on_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"output_format": Fp8Format()},
        {"heads": 16, "kv_scale": 0.03},
        {"kv_scale": 1.0, "selected": 280},
        GLM,
    ],
    ids=str,
)
def test_real_widths(target, kernel, options):
    spec = mla_spec(target, **options)
    assert mismatch(MLA, build(kernel, spec, target), spec) is None


@pytest.mark.gpu
@on_gpu
def test_long_and_uneven_contexts_past_2_to_the_31(target, kernel):
    spec = mla_spec(target, positions=10000, output_format=Fp8Format())
    short = range(2, 302)
    steps = [
        {"chunks": [(1, 0, 4000), *((slot, 0, slot // 8 + 1) for slot in short)]},
        {"decodes": [(slot, slot // 8 + 2) for slot in short], "chunks": [(1, 4000, 9900)]},
        {"decodes": [(0, 0), (1, 9902), *((slot, slot // 8 + 4) for slot in short)], "width": 2},
        {"decodes": [(1, 9903)]},
        {"chunks": [(1, 9903, 9950)]},
    ]
    first_page = 2**31 // (spec.page_size * 576)
    assert_steps_match(build(kernel, spec, target), spec, (9950, *[48] * len(short)), steps, first_page)


@pytest.mark.gpu
@on_gpu
def test_real_widths_are_deterministic(target, kernel):
    target = replace(target, deterministic=True)
    spec = mla_spec(target, positions=2503, output_format=Fp8Format())
    assert_same_bits_in_any_batch(build(kernel, spec, target), spec, 2500)


def test_tiles_follow_a_cards_shared_memory_and_not_its_number(target):
    def tiles(capability):
        card = replace(target, capability=capability)
        return triton_attender(128, card), PrefillTiles.best(card)

    assert tiles(103) == tiles(100) != tiles(120) == tiles(121) == tiles(89)
