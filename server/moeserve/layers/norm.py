"""RMSNorm."""

from moeserve.layers.builder import Builder
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.residual.norm import NORM, Norm, NormSpec


def rms_norm(
    build: Builder, hidden_size: int, eps: float, feeds: Fp8Format | None = None, offset: float = 0
) -> Norm:
    """A norm that multiplies by `offset` + its weight, and quantises to the format that it `feeds`."""
    return build.kernel(NORM, NormSpec(build.tensor("weight", hidden_size) + offset, eps, feeds))
