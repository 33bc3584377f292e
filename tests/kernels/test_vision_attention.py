import pytest
import torch

from moeserve_kernels.core.operation import probe_rows, worst_row_error
from moeserve_kernels.core.selection import ERROR_RATIO, mismatch
from moeserve_kernels.ops.attention.vision import VISION_ATTENTION, VisionAttention, VisionAttentionSpec
from moeserve_kernels.ops.attention.vision.triton_vision import TritonVisionAttention


@pytest.mark.parametrize("dim", [64, 72])
def test_the_self_check_passes(target, dim):
    spec = VisionAttentionSpec(2, dim)
    assert mismatch(VISION_ATTENTION, TritonVisionAttention(spec, target), spec) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "patches"), [(72, 1), (72, 8160), (72, 20_001), (64, 8418)])
def test_real_shapes_beside_memory_full_of_nan(target, dim, patches):
    spec, angles = VisionAttentionSpec(16, dim), 3 * probe_rows(target, patches, dim // 2, seed=1).float()
    qkv, phases = 2 * probe_rows(target, patches + 128, 48 * dim), torch.complex(angles.cos(), angles.sin())
    qkv[patches:] = torch.nan
    truth = VisionAttention(spec, target.exact())(qkv[:patches].float(), phases)
    reference, ours, again = (
        kind(spec, target)(qkv.clone()[:patches], phases)
        for kind in (VisionAttention, TritonVisionAttention, TritonVisionAttention)
    )
    assert worst_row_error(ours, truth) <= ERROR_RATIO * worst_row_error(reference, truth)
    assert torch.equal(ours, again)
