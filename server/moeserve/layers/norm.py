"""RMSNorm."""

from moeserve.layers.builder import Builder
from moeserve_kernels.norm import NORM, Norm, NormSpec
from moeserve_kernels.rows import Fp8Format


def rms_norm(
    build: Builder, channels: int, eps: float, feeds: Fp8Format | None = None, offset: float = 0
) -> Norm:
    """A norm that multiplies by `offset` + its weight, and quantises to the format that it `feeds`."""
    return build.kernel(NORM, NormSpec(build.tensor("weight", channels) + offset, eps, feeds))
