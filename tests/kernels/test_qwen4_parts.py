"""Attention over chosen blocks, gated streams, and tables in shards, against their references."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.ops.attention.block_sparse import BLOCK_ATTENTION, BlockAttention, probe_at
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, GatedHcSpec
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_LOOKUP, HostTable
from tests.kernels.test_sparse_parts import mapped
from tests.support.qwen import block_attention_spec

gpu = pytest.mark.gpu


def assert_passes(operation, spec, target):
    kernel = next(kernel for kernel in operation.kernels if not kernel.refusal(spec, target))
    assert mismatch(operation, kernel(spec, target), spec) is None


@pytest.mark.parametrize("scales", [None, (0.5, 2.0)], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("shape", "length"),
    [((6, 2, 32, 20), 150), pytest.param((24, 2, 256, 512), 9002, marks=gpu)],
    ids=["small", "real"],
)
def test_attention_over_blocks_matches(target, shape, length, scales):
    operation = replace(BLOCK_ATTENTION, probe=lambda kernel, spec: probe_at(kernel, spec, length))
    assert_passes(operation, block_attention_spec(target, *shape, length, scales), target)


def test_padding_attends_to_nothing(target):
    spec = block_attention_spec(target, 2, 1, 32, 2, 16)
    for kernel in (BlockAttention, *BLOCK_ATTENTION.kernels):
        many, _ = probe_at(kernel(spec, target), spec, 16)
        assert not many[: target.num_sms].any() and many[target.num_sms :].any(dim=1).all()


@pytest.mark.parametrize(
    ("shape", "format"),
    [((3, 640), Fp8Format()), pytest.param((4, 2560), None, marks=gpu)],
    ids=["small", "real"],
)
def test_gated_streams_match(target, shape, format):
    assert_passes(GATED_HC, GatedHcSpec(probe_rows(target, *shape).float(), 1e-6, format), target)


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
