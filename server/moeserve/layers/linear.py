"""Dense projections and the gated MLP."""

from torch import Tensor

from moeserve.checkpoint.fusing import concatenate
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve_kernels.formats.activations import Activations, Fp8Format
from moeserve_kernels.formats.fold_scales import fold_scales
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.gemm import (
    GROUPED_LINEAR,
    LINEAR,
    MLP,
    GroupedLinear,
    GroupedLinearSpec,
    Linear,
    LinearSpec,
    Mlp,
    MlpSpec,
)

MlpWeights = tuple[Weight, Weight, Weight]  # gate, up and down


def linear(
    build: Builder, *weights: Weight, float32_output: bool = False, follows_norm: bool = False
) -> Linear:
    """One GEMM for projections that share an input; their outputs lie side by side."""
    weight = weights[0] if len(weights) == 1 else concatenate(weights, build.target.dtype)
    return build.kernel(LINEAR, LinearSpec(_folded(build, weight)[0], float32_output, follows_norm))


def grouped_linear(
    build: Builder, weight: Weight, groups: int, output_format: Fp8Format | None = None
) -> GroupedLinear:
    """One GEMM for `groups` projections, whose inputs, weight rows and outputs each lie side by side."""
    return build.kernel(GROUPED_LINEAR, GroupedLinearSpec(_folded(build, weight)[0], groups, output_format))


def _folded(build: Builder, *weights: Weight) -> tuple[Weight, ...]:
    """Folds fine scales into 128x128 blocks, only where FP8 tensor cores gain from it."""
    return fold_scales(*weights) if build.target.is_gpu and build.target.quantize_activations else weights


def mlp_weights(build: Builder, hidden_size: int, width: int) -> MlpWeights:
    """This tensor-parallel rank's share of the width."""
    share = build.meshes.tensor.shard(width)
    return (
        build.weight("gate_proj", width, hidden_size, rows=share),
        build.weight("up_proj", width, hidden_size, rows=share),
        build.weight("down_proj", hidden_size, width, columns=share),
    )


def gated_mlp(build: Builder, weights: MlpWeights, limit: float | None = None) -> Mlp:
    (gate, up), (down,) = _folded(build, *weights[:2]), _folded(build, weights[2])
    return build.kernel(MLP, MlpSpec(gate, up, down, limit))


class GatedMlp:
    """down(silu(gate(x)) * up(x)), its width shared among the tensor-parallel ranks."""

    def __init__(self, build: Builder, hidden_size: int, width: int, limit: float | None = None) -> None:
        self.partial = gated_mlp(build, mlp_weights(build, hidden_size, width), limit)
        self.input_format = self.partial.input_format

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.partial(x)
