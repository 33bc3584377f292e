"""Dense projections and the gated MLP."""

from torch import Tensor

from moeserve.checkpoint.fusing import concatenate
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.gemm import LINEAR, MLP, Linear, LinearSpec, MlpSpec


def linear(build: Builder, *weights: Weight, float32_output: bool = False) -> Linear:
    """One product for projections that share an input; their outputs lie side by side."""
    weight = weights[0] if len(weights) == 1 else concatenate(weights, build.target.dtype)
    return build.kernel(LINEAR, LinearSpec(weight, float32_output))


class GatedMlp:
    """down(silu(gate(x)) * up(x)), its width shared among the tensor-parallel ranks."""

    def __init__(self, build: Builder, hidden_size: int, width: int, limit: float | None = None) -> None:
        self._group = build.meshes.tensor
        share = self._group.shard(width)
        gate = build.weight("gate_proj", width, hidden_size, rows=share)
        up = build.weight("up_proj", width, hidden_size, rows=share)
        down = build.weight("down_proj", hidden_size, width, columns=share)
        self.partial = build.kernel(MLP, MlpSpec(gate, up, down, limit))
        self.input_format = self.partial.input_format

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self._group.all_reduce(self.partial(x))
