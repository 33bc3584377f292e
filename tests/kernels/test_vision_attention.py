import pytest
import torch

from moeserve_kernels.core.operation import probe_rows, worst_row_error
from moeserve_kernels.core.selection import ERROR_RATIO, mismatch
from moeserve_kernels.ops.attention.vision import VISION_ATTENTION, VisionAttention, VisionAttentionSpec
from moeserve_kernels.ops.attention.vision.hopper_vision import HopperVisionAttention

pytestmark = pytest.mark.usefixtures("hopper")


@pytest.mark.parametrize("dim", [pytest.param(64, marks=pytest.mark.slow), 72])
def test_the_self_check_passes(target, dim):
    spec = VisionAttentionSpec(2, dim)
    assert mismatch(VISION_ATTENTION, HopperVisionAttention(spec, target), spec) is None


@pytest.mark.gpu
@pytest.mark.parametrize("gain", [1, 2, 8])  # the last makes each row's peak leap from tile to tile
@pytest.mark.parametrize(
    ("dim", "patches", "first"), [(72, 1, 0), (72, 8160, 0), (72, 66_001, 60_008), (64, 8418, 0)]
)
def test_real_shapes_beside_memory_full_of_nan(target, dim, patches, first, gain):
    spec, angles = VisionAttentionSpec(16, dim), 3 * probe_rows(target, patches, dim // 2, seed=1).float()
    qkv = gain * probe_rows(target, patches + 128, 48 * dim)
    qkv[patches:] = torch.nan

    def run(attend):
        own = qkv.to(attend.target.dtype, copy=True)
        output = own.new_full((patches - first + 8, 16 * dim), torch.nan)
        attend(attend.rotate(own, torch.complex(angles.cos(), angles.sin())), range(first, patches), output)
        assert output[-8:].isnan().all()
        return output[:-8]

    truth, reference = (run(VisionAttention(spec, each)) for each in (target.exact(), target))
    ours, again = (run(HopperVisionAttention(spec, target)) for _ in range(2))
    assert worst_row_error(ours, truth) <= ERROR_RATIO * worst_row_error(reference, truth)
    assert torch.equal(ours, again)
