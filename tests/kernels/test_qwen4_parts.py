"""Gated streams and tables in shards, against their references."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, GatedUpdate
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_HASH, NGRAM_LOOKUP, HostTable, NgramHashSpec
from tests.kernels.test_sparse_parts import mapped
from tests.support.qwen import gated_spec

gpu = pytest.mark.gpu


def assert_passes(operation, spec, target):
    kernel = next(kernel for kernel in operation.kernels if not kernel.refusal(spec, target))
    assert mismatch(operation, kernel(spec, target), spec) is None


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_rows_are_gathered_from_shards(target, tmp_path, dtype):
    values = torch.randn(999, 160, generator=torch.Generator().manual_seed(0)).to(dtype)
    first, *further = (mapped(tmp_path / str(i), x, 32 * i) for i, x in enumerate(values.split(400)))
    table = HostTable(first, scale=0.25, further=tuple(further))
    rows = torch.tensor([[0, 399], [400, 998]], device=target.device)
    for kernel in (NGRAM_LOOKUP.reference, *NGRAM_LOOKUP.kernels):
        assert torch.equal(
            kernel(table, target)(rows).cpu().float(), values.float()[rows.cpu()].flatten(1) / 4
        )


@gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_the_indexer_takes_four_heads(target, dim):
    assert_passes(INDEXER, IndexerSpec(4, plain_format(target.dtype, dim), 16, 4, 512, 9000), target)


@pytest.mark.parametrize("by_class", [False, True])
def test_ngrams_hash_to_the_same_rows(target, by_class):
    multipliers = torch.tensor([2**61 + 1, 7_777_777_777_777, -3, 99_999_999_999_999], device=target.device)
    primes = torch.tensor([101, 103, 20_000_003] * 3, device=target.device).view(3, 3)
    classes = torch.arange(50, device=target.device) // 3 if by_class else None
    assert_passes(NGRAM_HASH, NgramHashSpec(multipliers, primes, 9, not by_class, classes), target)


@pytest.mark.parametrize("kernel", GATED_HC.kernels, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("shape", [(256, 128), pytest.param((2560, 320), marks=gpu)])
def test_gated_hyper_connections_match(target, cuda_kernels, monkeypatch, kernel, shape):
    if target.device.type == "cpu":  # the probe then reaches the kernels for many tokens sooner
        for module in "", ".cuda_gated_hc":
            monkeypatch.setattr(f"moeserve_kernels.ops.residual.gated_hc{module}.FEW_TOKENS", 19)
    spec = gated_spec(target, *shape, Fp8Format())
    assert mismatch(GATED_HC, kernel(spec, target), spec) is None


@gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_gated_streams_past_two_billion_values_equal_the_first(target, deterministic):
    channels, period = 2560, 256
    tokens = (2**31 // (4 * channels) // period + 2) * period
    kernel = GATED_HC.kernels[0](
        gated_spec(target, channels, 320), replace(target, deterministic=deterministic)
    )
    streams = probe_rows(target, period, 4, channels).repeat(tokens // period, 1, 1)
    output = streams[:, 0].flip(1)
    normed = kernel.normalize(streams, GatedUpdate(output, output[:, :4]))
    del streams
    for result in normed, kernel.merge(normed, output[:, :328].contiguous()):
        assert torch.equal(as_seen(result[-period:]), as_seen(result[:period]))
