"""Random weights for the two kinds of hyper-connection."""

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.ops.residual.gated_hc import GatedHcSpec
from moeserve_kernels.ops.residual.mhc import MhcSpec
from moeserve_kernels.ops.residual.norm import NormSpec


def random(target, seed, *shape):
    return probe_rows(target, *shape, seed=seed).float()


def mhc_spec(target, channels, lagging, format=None, rounds=20):
    weight = random(target, 3, 24, 4 * channels) * 1.01 * (4 * channels) ** -0.5  # beyond bfloat16's digits
    scale, bias = 1 + 0.3 * random(target, 4, 24), random(target, 5, 24)
    norm = NormSpec(1 + 0.3 * random(target, 6, channels), 1e-20, format)
    return MhcSpec(4, weight, scale, bias, norm, 1e-6, rounds, lagging)


def gated_spec(target, streams, channels, rank, format=None):
    up = random(target, 4, streams * channels, rank) * rank**-0.5
    return GatedHcSpec(1 + 0.3 * random(target, 5, streams, channels), 1e-6, up.bfloat16(), format)
