"""Gated streams and tables in shards, against their references."""

import pytest
import torch

from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_LOOKUP, HostTable
from tests.kernels.test_sparse_parts import mapped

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
