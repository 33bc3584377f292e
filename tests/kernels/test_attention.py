from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen, plain
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.gqa import ATTENTION, Attention, AttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_attention import TritonAttention
from tests.support.matching import assert_matches


def attention_spec(target, heads, kv_heads, dim, page_size=16, rotary=None, interleaved=False, **options):
    rotary = dim if rotary is None else rotary
    angles = torch.outer(torch.arange(9000.0), 1e4 ** -torch.linspace(0, 1, rotary // 2)).to(target.device)
    rope = Rope(torch.cat((angles.cos(), angles.sin()), dim=1), interleaved) if rotary else None
    norms = tuple(1 + probe_rows(target, 2, dim, seed=7).float() / 2)
    return AttentionSpec(heads, kv_heads, dim, dim**-0.5, page_size, rope, **{"qk_norms": norms} | options)


def poisoned_cache(kernel, pages):
    shape = (pages.num_pages, *kernel.spec.page_shape)
    return torch.empty(shape, dtype=kernel.cache_dtype, device=kernel.target.device).fill_(torch.nan)


def run_steps(lengths, steps, first_page=1):
    """Each step is the arguments of `ScatteredPages.batch`."""

    def run(kernel):
        spec = kernel.spec
        pages = ScatteredPages(lengths, spec.page_size, kernel.target.device, first_page)
        cache, outputs = poisoned_cache(kernel, pages), []
        for seed, step in enumerate(steps):
            batch = pages.batch(*step, rope_offset=17)
            qkv = probe_rows(kernel.target, len(batch.positions), spec.channels, seed=seed)
            outputs.append(as_seen(kernel(qkv, cache, batch)))
        return outputs

    return run


def assert_steps_match(kernel, spec, target, run):
    """Each step is judged alone, so that a long prefill cannot hide a wrong decode."""
    results = {}

    def step(index):
        def one(built):
            key = type(built), built.target
            if index == 0:
                results[key] = run(built)
            return results[key][index]

        return one

    assert_matches(kernel, Attention, spec, target, step(0))
    for index in range(1, len(results[kernel, target])):
        assert_matches(kernel, Attention, spec, target, step(index))


VARIANTS = {
    "granite": {"heads": 4, "kv_heads": 2, "dim": 64, "qk_norms": None, "output_format": Fp8Format()},
    "qwen3": {"heads": 8, "kv_heads": 1, "dim": 128, "page_size": 128, "output_format": Fp8Format()},
    "partial rope": {
        "heads": 3,
        "kv_heads": 1,
        "dim": 64,
        "rotary": 16,
        "gated": True,
        "output_format": Fp8Format(32, True),
    },
    "fp8 cache": {"heads": 2, "kv_heads": 2, "dim": 32, "page_size": 64, "kv_scales": (0.05, 0.3)},
    "llama4 local": {"heads": 5, "kv_heads": 1, "dim": 32, "interleaved": True, "local_chunk": 48},
    "llama4 global": {"heads": 5, "kv_heads": 1, "dim": 32, "rotary": 0, "qk_norms": None},
}
SHORT_STEPS = [
    ([], [(1, 0, 70), (2, 0, 3)]),
    ([(2, 4)], [(1, 70, 142), (3, 0, 1)]),
    ([(1, 145), (0, 0), (2, 7), (3, 4)], [], 3),
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_with_nan_in_unused_cache(target, variant):
    spec = attention_spec(target, **VARIANTS[variant])
    target = replace(target, num_sms=max(target.num_sms, 6))
    assert_steps_match(TritonAttention, spec, target, run_steps((145, 7, 4), SHORT_STEPS))


def test_deterministic_mode_matches(target):
    spec = attention_spec(target, **VARIANTS["granite"])
    target = replace(target, deterministic=True)
    assert_steps_match(TritonAttention, spec, target, run_steps((145, 7, 4), SHORT_STEPS))


def test_reference_is_causal_attention(target):
    spec = attention_spec(target, 4, 2, 16, rotary=0, qk_norms=None)
    reference = Attention(spec, target.exact())
    [ours] = run_steps((40,), [([], [(1, 0, 40)])])(reference)
    q, k, v = probe_rows(reference.target, 40, 128).view(1, 40, 8, 16).transpose(1, 2).split((4, 2, 2), dim=1)
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(ours, expected[0].transpose(0, 1).flatten(1), atol=1e-4, rtol=1e-4)


LONG_STEPS = [
    ([], [(1, 0, 5000), (2, 0, 19), (3, 0, 1024)]),
    ([(2, 20), (3, 1025)], [(1, 5000, 8100), (4, 0, 333), (0, 0, 0)]),
    ([(1, 8101)], []),
    ([(1, 8103), (2, 22), (3, 1027), (4, 335)] + [(0, 0)] * 96, [], 2),
]
QWEN3_30B = {"heads": 32, "kv_heads": 4, "dim": 128, "page_size": 64, "output_format": Fp8Format()}
QWEN35 = QWEN3_30B | {"heads": 16, "kv_heads": 2, "dim": 256, "rotary": 64, "gated": True}
REAL = {
    "qwen3-30b": QWEN3_30B,
    "unquantised": QWEN3_30B | {"output_format": None, "page_size": 16},
    "fp8 cache": QWEN3_30B | {"kv_scales": (0.05, 0.3)},
    "granite": {"heads": 16, "kv_heads": 8, "dim": 64, "page_size": 64, "qk_norms": None},
    "llama4": {
        "heads": 40,
        "kv_heads": 8,
        "dim": 128,
        "page_size": 64,
        "interleaved": True,
        "local_chunk": 2048,
    },
    "qwen3.5": QWEN35,
    "qwen3.5 with an fp8 cache": QWEN35 | {"kv_scales": (0.05, 0.3), "output_format": None, "page_size": 16},
    "qwen3.5-397b": QWEN35 | {"heads": 32},
}


@pytest.mark.gpu
@pytest.mark.parametrize("model", REAL)
@pytest.mark.parametrize("kernel", ATTENTION.kernels, ids=lambda kernel: kernel.name)
def test_real_shapes(target, kernel, model):
    spec = attention_spec(target, **REAL[model])
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    assert mismatch(ATTENTION, kernel(spec, target), spec) is None
    past_int32 = 2**31 // torch.Size(spec.page_shape).numel() if model in ("qwen3-30b", "fp8 cache") else 1
    assert_steps_match(kernel, spec, target, run_steps((8103, 22, 1027, 335), LONG_STEPS, past_int32))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ATTENTION.kernels, ids=lambda kernel: kernel.name)
def test_deterministic_rows_do_not_depend_on_chunking(target, kernel):
    spec, target = attention_spec(target, **QWEN3_30B), replace(target, deterministic=True)
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    attention, pages = kernel(spec, target), ScatteredPages((700,), 64, target.device)
    qkv, cache = probe_rows(target, 700, 40 * 128), poisoned_cache(attention, pages)
    whole = plain(attention(qkv.clone(), cache, pages.batch(chunks=[(1, 0, 700)])))
    assert torch.equal(
        plain(attention(qkv[301:650], cache, pages.batch(chunks=[(1, 301, 650)]))), whole[301:650]
    )
    assert torch.equal(plain(attention(qkv[698:], cache, pages.batch([(1, 700)], width=2))), whole[698:])
