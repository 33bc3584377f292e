"""The attention of Qwen's and DeepSeek's vision towers."""

from moeserve_kernels.ops.attention.vision import VISION_ATTENTION, VisionAttentionSpec


def launch_all(target):
    if target.capability != 90:
        return
    for spec in VisionAttentionSpec(16, 72), VisionAttentionSpec(16, 64):
        VISION_ATTENTION.probe(VISION_ATTENTION.kernels[0](spec, target), spec)
