"""Attention over chosen blocks, against its reference."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.formats.latent_cache import FORMATS, plain_format
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_index import BLOCK_INDEX, BlockIndexSpec
from moeserve_kernels.ops.attention.block_sparse import (
    BLOCK_ATTENTION,
    BlockAttention,
    probe_at,
    random_lists,
)
from moeserve_kernels.ops.attention.block_sparse.hopper_blocks import HopperBlockAttention
from moeserve_kernels.ops.attention.block_sparse.triton_blocks import TritonBlockAttention
from moeserve_kernels.ops.attention.gqa import filled_cache
from moeserve_kernels.ops.attention.rotary import CacheWriterSpec
from tests.support.matching import assert_matches
from tests.support.qwen import block_attention_spec

gpu, slow = pytest.mark.gpu, pytest.mark.slow
FLASH_NEXT = 24, 2, 256, 512
FP8 = {"kv_scales": (0.5, 2.0), "output_format": Fp8Format()}


@pytest.mark.parametrize(
    ("kernel", "shape", "length", "options"),
    [
        pytest.param(TritonBlockAttention, (6, 2, 32, 20), 150, {}, id="small"),
        pytest.param(TritonBlockAttention, (2, 1, 128, 20), 150, FP8, marks=slow, id="small, fp8"),
        pytest.param(TritonBlockAttention, FLASH_NEXT, 9002, {}, marks=gpu, id="real"),
        pytest.param(TritonBlockAttention, FLASH_NEXT, 9002, FP8, marks=gpu, id="real, fp8"),
        pytest.param(HopperBlockAttention, FLASH_NEXT, 9002, {}, marks=gpu, id="hopper"),
        pytest.param(HopperBlockAttention, FLASH_NEXT, 9002, FP8, marks=gpu, id="hopper, fp8"),
    ],
)
def test_it_passes_the_self_check(target, request, kernel, shape, length, options):
    if kernel.name == "hopper":
        request.getfixturevalue("hopper")
    spec = block_attention_spec(target, *shape, length, gated=True, **options)
    spec = replace(spec, drafts=int(kernel is HopperBlockAttention))
    operation = replace(BLOCK_ATTENTION, probe=lambda kernel, spec: probe_at(kernel, spec, length))
    assert mismatch(operation, kernel(spec, target), spec) is None


@pytest.mark.parametrize(
    ("shape", "length", "tokens", "options"),
    [
        pytest.param((12, 1, 256, 8), 300, 12, {}, id="small"),
        pytest.param((10, 2, 128, 12), 700, 30, FP8, marks=slow, id="small, fp8"),
        pytest.param(FLASH_NEXT, 2300, 700, {}, marks=gpu, id="as selection begins"),
        pytest.param(FLASH_NEXT, 70_000, 300, {}, marks=gpu, id="long"),
        pytest.param((6, 1, 256, 512), 9000, 300, FP8, marks=gpu, id="a quarter of the heads"),
    ],
)
def test_tokens_that_share_a_gather_see_only_their_own_blocks(target, hopper, shape, length, tokens, options):
    spec = block_attention_spec(target, *shape, length, gated=True, **options)
    page = torch.Size(spec.attention.page_shape).numel()
    pages = ScatteredPages((length, 14), 64, target.device, 2**31 // page if length == 2300 else 1)
    batch = pages.batch([], [(2, 3, 14), (1, length - tokens, length), (0, 0, 2), (0, 0, 0)], rope_offset=7)
    slots = Runs.of(batch).slots
    lists = random_lists(spec, batch, slots)

    def run(attention):
        qkv = probe_rows(attention.target, len(slots), spec.attention.channels)
        cache = filled_cache(attention, pages, (length - tokens, 3))
        return attention.over(lists, slots, qkv, cache, replace(batch))  # the copy has no plans

    assert_matches(HopperBlockAttention, BlockAttention, spec, target, run)
    assert not as_seen(run(HopperBlockAttention(spec, target)))[-2:].any()


@pytest.mark.parametrize(
    ("shape", "lengths", "width", "options"),
    [
        pytest.param((12, 1, 64, 8), (301, 6), 4, {}, id="small"),
        pytest.param(FLASH_NEXT, (2300, 4, *range(2046, 2060), 70_000), 4, {}, marks=gpu, id="split"),
        pytest.param(FLASH_NEXT, range(2, 5000, 71), 2, FP8, marks=gpu, id="whole, fp8"),
        pytest.param(FLASH_NEXT, range(5, 9000, 401), 5, {}, marks=gpu, id="four drafts"),
    ],
)
def test_drafts_that_share_a_gather_see_only_their_own_blocks(target, hopper, shape, lengths, width, options):
    spec = block_attention_spec(target, *shape, max(lengths), gated=True, **options)
    page = torch.Size(spec.attention.page_shape).numel()
    pages = ScatteredPages(lengths, 64, target.device, 2**31 // page if lengths[0] == 2300 else 1)
    batch = pages.batch([*enumerate(lengths, start=1), (0, 0)], width=width)
    slots = Runs.of(batch).slots
    slots[width - 1] = 0  # a draft that was not made
    lists = random_lists(spec, batch, slots, alike=0.5)

    def run(attention):
        qkv = probe_rows(attention.target, len(slots), spec.attention.channels)
        cache = filled_cache(attention, pages, [length - width for length in lengths])
        return attention.over(lists, slots, qkv, cache, replace(batch))  # the copy has no plans

    assert_matches(HopperBlockAttention, BlockAttention, spec, target, run)
    assert not as_seen(run(HopperBlockAttention(spec, target)))[slots == 0].any()


@gpu
def test_a_warm_up_step_with_no_pages_of_its_own_runs(target, hopper):
    spec = block_attention_spec(target, *FLASH_NEXT, 8192, gated=True)
    batch = ScatteredPages([8192], 64, target.device).batch([], [(1, 0, 8192)])
    batch.page_table.zero_(), batch.cache_rows.remainder_(64)
    slots, cache = Runs.of(batch).slots, probe_rows(target, 1, *spec.attention.page_shape)
    qkv, lists = probe_rows(target, 8192, spec.attention.channels), random_lists(spec, batch, slots)
    assert HopperBlockAttention(spec, target).over(lists, slots, qkv, cache, batch).isfinite().all()


@pytest.mark.parametrize("kernel", [BlockAttention, TritonBlockAttention], ids=lambda kernel: kernel.name)
def test_padding_attends_to_nothing(target, kernel):
    spec = block_attention_spec(target, 2, 1, 32, 2, 16)
    _, decodes, _ = probe_at(kernel(spec, target), spec, 16)
    assert decodes[:2].any(dim=1).all() and not decodes[2:].any()


@pytest.mark.parametrize(("fp8", "drafts"), [(False, 0), (True, 3)])
def test_index_queries_and_pooled_keys_match(target, fp8, drafts):
    rope, norms = (
        block_attention_spec(target, *FLASH_NEXT, 32).attention.rope,
        probe_rows(target, 2, 128).float(),
    )
    format = FORMATS["index-fp8"] if fp8 else plain_format(target.dtype, 128)
    spec = BlockIndexSpec(4, 4, norms[0], CacheWriterSpec(format, 16, rope, 0, norms[1]), drafts)
    assert mismatch(BLOCK_INDEX, BLOCK_INDEX.kernels[0](spec, target), spec) is None
