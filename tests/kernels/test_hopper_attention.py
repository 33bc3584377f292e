"""FP8 caches, wide heads and shared prefixes in CUDA attention. Without a GPU it is emulated."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.attention.gqa import Attention, cascade, filled_cache
from moeserve_kernels.ops.attention.gqa.hopper_attention import HopperAttention
from tests.kernels.test_attention import (
    QWEN3_30B,
    QWEN35,
    assert_steps_match,
    attention_spec,
    poisoned_cache,
    run_steps,
)
from tests.support.matching import assert_matches

gpu, slow = pytest.mark.gpu, pytest.mark.slow
FP8_CACHE = {"kv_scales": (0.05, 0.3)}
NARROW = {"heads": 3, "kv_heads": 1, "dim": 128, "page_size": 16}
WIDE = {"heads": 4, "kv_heads": 2, "dim": 256, "page_size": 64, "rotary": 64, "gated": True}


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(NARROW | FP8_CACHE, marks=slow, id="fp8 cache"),
        pytest.param(WIDE | {"output_format": Fp8Format()}, marks=slow, id="wide"),
        pytest.param(WIDE | FP8_CACHE | {"heads": 2, "kv_heads": 1}, marks=slow, id="wide fp8 cache"),
        pytest.param(NARROW | FP8_CACHE | {"dim": 64, "page_size": 256}, marks=slow, id="fp8 cache of 64"),
    ],
)
def test_it_matches_with_nan_in_unused_cache(target, hopper, shape):
    steps = [
        ([], [(1, 0, 70), (2, 0, 3), (0, 0, 0)]),
        ([(2, 4)], [(1, 70, 390 * 128 // max(shape["dim"], 128))]),
        ([(1, 193), (0, 0), (2, 7)], [], 3),
        ([(1, 194)], []),
        ([(1, 205), (2, 18)], [], 11),
    ]
    spec, target = attention_spec(target, **shape), replace(target, num_sms=4)
    assert_steps_match(HopperAttention, spec, target, run_steps((390, 18), steps))


def rising_scores(attention, chunks):
    """Scores leap in the third tile of keys, and by more than FP32's range in the fourth."""
    spec, pages = attention.spec, ScatteredPages([420], 16, attention.target.device)
    qkv, cache = probe_rows(attention.target, 420, spec.channels), poisoned_cache(attention, pages)
    keys = qkv[:, spec.heads * spec.head_dim :][:, : spec.head_dim]
    keys[270] *= 16
    keys[390] *= 256
    return torch.cat([attention(qkv[a:b], cache, pages.batch(chunks=[(1, a, b)])) for a, b in chunks])


def test_scores_may_outgrow_a_rows_peak_whatever_its_neighbours_do(target, hopper):
    spec = attention_spec(target, **NARROW | {"heads": 1, "rotary": 0, "qk_norms": None})
    assert_matches(HopperAttention, Attention, spec, target, lambda each: rising_scores(each, [(0, 420)]))
    attention = HopperAttention(spec, target)
    assert rising_scores(attention, [(0, 420)]).equal(rising_scores(attention, [(0, 281), (281, 420)]))


def forked_batch(pages, lengths, forks, page_size, width):
    """`forks` gives a sequence the first tokens of another. One row is padding."""
    decodes = list(enumerate(lengths, start=1))
    batch = pages.batch([*decodes[:2], (0, 0), *decodes[2:]], width=width, rope_offset=5)
    for slot, (parent, tokens) in forks.items():
        batch.page_table[slot, : tokens // page_size] = batch.page_table[parent, : tokens // page_size]
    return batch


# In multiples of the shortest prefix. Six share one, and two another; one stands alone, and one is too short.
LENGTHS = (3.5, 2.2, 3.1, 2.6, 3.3, 4.2, 2.1, 0.5, 1.7, 2.4)
FORKS = {3: (1, 3), 4: (1, 2.5), 5: (1, 3), 6: (1, 3), 7: (1, 2), 9: (2, 1), 8: (1, 0.25)}


def forked_step(target, page_size, width):
    unit = cascade.SHORTEST_PREFIX
    lengths = [int(unit * n) for n in LENGTHS]
    pages = ScatteredPages(lengths, page_size, target.device)
    forks = {slot: (parent, int(unit * n)) for slot, (parent, n) in FORKS.items()}
    return pages, lengths, forked_batch(pages, lengths, forks, page_size, width)


def test_sequences_that_begin_alike_are_grouped(target):
    _, _, batch = forked_step(target, 64, 1)
    own, prefixes, *members = cascade.plan_cascade(batch, 64, 4, False, target).tolist()
    groups = {n: [row[i] for row in members] for i, n in enumerate(prefixes) if n}
    assert groups == {2560: [0, 3, 4, 5], 2048: [6, 7, -1, -1], 1024: [1, 9, -1, -1]}
    skipped = [length - n for length, n in zip(batch.decodes.lengths.tolist(), own, strict=True)]
    assert skipped == [2560, 1024, 0, 2560, 2560, 2560, 2048, 2048, 0, 1024, 0]


@pytest.mark.parametrize(
    ("shape", "width"),
    [
        pytest.param(NARROW, 2, marks=slow, id="drafts in one set of rows"),
        pytest.param(NARROW | {"heads": 7}, 6, marks=slow, id="drafts"),
        pytest.param(NARROW | {"heads": 12, "page_size": 128}, 6, marks=slow, id="drafts in two groups"),
        pytest.param(WIDE | FP8_CACHE, 1, id="wide fp8 cache"),
        pytest.param(QWEN3_30B, 1, marks=gpu, id="qwen3-30b"),
        pytest.param(QWEN3_30B | FP8_CACHE, 3, marks=gpu, id="qwen3-30b fp8 cache"),
        pytest.param(QWEN3_30B, 6, marks=gpu, id="qwen3-30b drafts"),
        pytest.param(QWEN35, 4, marks=gpu, id="qwen3.5"),
        pytest.param(QWEN35 | FP8_CACHE, 1, marks=gpu, id="qwen3.5 fp8 cache"),
    ],
)
def test_shared_prefixes_match(target, hopper, monkeypatch, shape, width):
    if target.device.type == "cpu":
        monkeypatch.setattr(cascade, "SHORTEST_PREFIX", 64)
    spec = attention_spec(target, **shape)

    def run(attention):
        pages, lengths, batch = forked_step(target, spec.page_size, width)
        cache = filled_cache(attention, pages, [length - width for length in lengths])
        return attention(probe_rows(attention.target, len(batch.positions), spec.channels), cache, batch)

    assert_matches(HopperAttention, Attention, spec, target, run)


@gpu
@pytest.mark.parametrize("page_size", [16, 64, 256])
def test_many_groups_share_one_prefix(target, hopper, page_size):
    spec = attention_spec(target, **QWEN3_30B | {"page_size": page_size})
    lengths = [4100 + 53 * n for n in range(27)]

    def run(attention):
        pages = ScatteredPages(lengths, page_size, target.device)
        batch = forked_batch(pages, lengths, dict.fromkeys(range(2, 28), (1, 4096)), page_size, 1)
        cache = filled_cache(attention, pages, [length - 1 for length in lengths])
        return attention(probe_rows(attention.target, len(batch.positions), spec.channels), cache, batch)

    assert_matches(HopperAttention, Attention, spec, target, run)


@gpu
@pytest.mark.parametrize("shape", [QWEN3_30B, QWEN35], ids=["qwen3-30b", "qwen3.5"])
def test_small_weights_of_a_long_fp8_context_are_not_lost(target, hopper, shape):
    """Each of 131,000 keys weighs 2^-25 of the first, which is zero in FP16. Only they have values."""
    plain = {"rotary": 0, "qk_norms": None, "output_format": None, "gated": False, "kv_scales": (1.0, 1.0)}
    spec, length = attention_spec(target, **shape | plain), 131_000
    pages = ScatteredPages([length], 64, target.device)

    def run(attention):
        cache = torch.zeros(pages.num_pages, *spec.page_shape, device=target.device)
        cache[:, 1] = 1
        steps = pages.batch([], [(1, length - 9, length - 1)]), pages.batch([(1, length)])
        first = cache[steps[0].page_table[1, 0], :, :, 0]
        first[0, :, 0], first[1] = 18, 0
        qkv = torch.zeros(8, spec.channels, dtype=attention.target.dtype, device=target.device)
        qkv[:, : spec.heads * spec.head_dim : spec.head_dim] = round(1 / spec.scale)
        cache = cache.to(attention.cache_dtype)
        return torch.cat([attention(qkv[: len(step.positions)], cache, step) for step in steps])

    truth = run(Attention(spec, target.exact()))
    torch.testing.assert_close(run(HopperAttention(spec, target)).float(), truth, rtol=2**-7, atol=0)
