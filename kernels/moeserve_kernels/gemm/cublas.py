"""Unquantised dense products through torch."""

import torch
from torch import Tensor

from moeserve_kernels.gemm.reference import Linear, LinearSpec
from moeserve_kernels.rows import Rows, plain
from moeserve_kernels.target import Target
from moeserve_kernels.weights import DenseWeight


class CublasLinear(Linear):
    name = "cublas"
    capturable = True

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        assert isinstance(spec.weight, DenseWeight)
        self._transposed = spec.weight.values.to(target.dtype).T

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        if not target.is_gpu:
            return "needs a GPU"
        if not isinstance(spec.weight, DenseWeight):
            return "needs unquantised weights"
        return "orders its sums by the batch's size" if target.deterministic else None

    def __call__(self, rows: Rows) -> Tensor:
        x = plain(rows).to(self.target.dtype)
        if self.output_dtype == x.dtype:
            return x @ self._transposed
        return torch.mm(x, self._transposed, out_dtype=self.output_dtype)
