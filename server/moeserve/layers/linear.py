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
    MlpSpec,
)


def linear(build: Builder, *weights: Weight, float32_output: bool = False) -> Linear:
    """One GEMM for projections that share an input; their outputs lie side by side."""
    weight = weights[0] if len(weights) == 1 else concatenate(weights, build.target.dtype)
    return build.kernel(LINEAR, LinearSpec(_folded(build, weight)[0], float32_output))


def grouped_linear(
    build: Builder, weight: Weight, groups: int, output_format: Fp8Format | None = None
) -> GroupedLinear:
    """One GEMM for `groups` projections, whose inputs, weight rows and outputs each lie side by side."""
    return build.kernel(GROUPED_LINEAR, GroupedLinearSpec(_folded(build, weight)[0], groups, output_format))


def _folded(build: Builder, *weights: Weight) -> tuple[Weight, ...]:
    """Only FP8 tensor cores gain from coarser scales."""
    return fold_scales(*weights) if build.target.is_gpu and build.target.quantize_activations else weights


class GatedMlp:
    """down(silu(gate(x)) * up(x)), its width shared among the tensor-parallel ranks."""

    def __init__(self, build: Builder, hidden_size: int, width: int, limit: float | None = None) -> None:
        share = build.meshes.tensor.shard(width)
        gate = build.weight("gate_proj", width, hidden_size, rows=share)
        up = build.weight("up_proj", width, hidden_size, rows=share)
        down = build.weight("down_proj", hidden_size, width, columns=share)
        (gate, up), (down,) = _folded(build, gate, up), _folded(build, down)
        self.partial = build.kernel(MLP, MlpSpec(gate, up, down, limit))
        self.input_format = self.partial.input_format

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.partial(x)
