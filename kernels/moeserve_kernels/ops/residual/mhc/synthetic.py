"""Random weights for an mHC boundary, for tests and benchmarks."""

from torch import Tensor

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.residual.mhc.reference import MhcSpec
from moeserve_kernels.ops.residual.norm import NormSpec


def mhc_spec(
    target: Target, channels: int, lagging: bool, format: Fp8Format | None = None, rounds: int = 20
) -> MhcSpec:
    def random(seed: int, *shape: int) -> Tensor:
        return probe_rows(target, *shape, seed=seed).float()

    weight = random(3, 24, 4 * channels) * 1.01 * (4 * channels) ** -0.5  # beyond bfloat16's digits
    norm = NormSpec(1 + 0.3 * random(6, channels), 1e-20, format)
    return MhcSpec(4, weight, 1 + 0.3 * random(4, 24), random(5, 24), norm, 1e-6, rounds, lagging)
