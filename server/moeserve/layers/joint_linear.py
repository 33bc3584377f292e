"""Projections of one input that a checkpoint may store in different formats."""

from collections.abc import Sequence

from torch import Tensor

from moeserve.layers.builder import Builder
from moeserve.layers.linear import linear
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.weights import DenseWeight, Weight

ROW_ALIGNMENT = 16  # values: kernels read rows in vectors only if their stride is a multiple of this


class JointLinear:
    """A large projection and a small one: one GEMM if both are unquantised, and otherwise two."""

    def __init__(self, build: Builder, large: Sequence[Weight], small: Sequence[Weight]) -> None:
        self._widths = [sum(weight.shape[0] for weight in weights) for weights in (large, small)]
        dense = all(isinstance(weight, DenseWeight) for weight in (*large, *small))
        joined = dense and sum(self._widths) % ROW_ALIGNMENT == 0
        self._large = linear(build, *large, *small) if joined else linear(build, *large)
        self._small = None if joined else linear(build, *small)
        self.input_format = self._large.input_format

    def __call__(self, x: Activations) -> Sequence[Tensor]:
        if self._small is None:
            return self._large(x).split(self._widths, dim=1)
        # The large one goes last, so that the next kernel can fetch its state while that runs.
        small = self._small(x)
        return self._large(x), small
