"""The device functions that the Triton attention kernels share, against torch."""

import pytest
import torch
import triton
import triton.language as tl

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.common.triton_rope import rotate
from moeserve_kernels.ops.attention.common.triton_softmax import merge_splits


@triton.jit
def _rotate(x, table, positions, INTERLEAVED: tl.constexpr, DIMS: tl.constexpr, FIRST: tl.constexpr):
    rows = tl.arange(0, 4)
    cells = x + rows[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(cells, rotate(tl.load(cells), table, tl.load(positions + rows), INTERLEAVED, DIMS, FIRST))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dims", "first"), [(64, 0), (16, 0), (16, 48), (24, 0), (16, 8)])
def test_rope_matches(target, dims, first, interleaved):
    rope = Rope(probe_rows(target, 9, dims).float(), interleaved)
    x, positions = probe_rows(target, 4, 64, seed=1).float(), torch.tensor([8, 0, 3, 3], device=target.device)
    expected = torch.cat((x[:, :first], rope.rotate(x[:, None, first:], positions)[:, 0]), dim=1)
    _rotate[(1,)](x, rope.table, positions, interleaved, dims, first)
    torch.testing.assert_close(x, expected)


@triton.jit
def _merge(outputs, lses, count, merged, lse):
    result, total = merge_splits(outputs, lses, 0, 2, count, 16, 4, first_shift=1)
    tl.store(merged + tl.arange(0, 16)[None, :], result)
    tl.store(lse, total)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("count", [0, 1, 6])
def test_merged_splits_equal_one_softmax(target, count):
    scores, values = (
        30 * probe_rows(target, count, 5).float(),
        probe_rows(target, count, 5, 16, seed=1).float(),
    )
    rows = [1, 2, 4, 6, 8, 10][:count]
    outputs, lses = (torch.full(shape, torch.nan, device=target.device) for shape in ((12, 16), (12,)))
    outputs[rows], lses[rows] = (
        (scores.softmax(dim=1)[..., None] * values).sum(dim=1),
        scores.logsumexp(dim=1),
    )
    merged, lse = outputs.new_empty(16), outputs.new_empty(())
    _merge[(1,)](outputs, lses, count, merged, lse)
    torch.testing.assert_close(merged, scores.flatten().softmax(dim=0) @ values.flatten(0, 1))
    torch.testing.assert_close(lse, scores.flatten().logsumexp(dim=0))
