"""Unquantised dense GEMMs through torch."""

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm.reference import Linear, LinearSpec


class CublasLinear(Linear):
    name = "cublas"
    capturable = True

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        assert isinstance(spec.weight, DenseWeight)
        self.weight = spec.weight.values.to(target.dtype).contiguous()

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        if not target.is_gpu:
            return "needs a GPU"
        if not isinstance(spec.weight, DenseWeight):
            return "needs unquantised weights"
        return "orders its sums by the batch's size" if target.deterministic else None

    def __call__(self, rows: Activations) -> Tensor:
        x = plain(rows).to(self.target.dtype)
        if self.output_dtype == x.dtype:
            return x @ self.weight.T
        return torch.mm(x, self.weight.T, out_dtype=self.output_dtype)
