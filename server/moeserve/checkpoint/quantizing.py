"""Quantises weights as they arrive, a few experts at a time, so that the dense ones never pile up."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeserve.checkpoint.quantization import DENSE, Scheme
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.formats.quantize import quantize_fp8, quantize_mxfp4, quantize_nvfp4
from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight

FP4_GROUPS = {"nvfp4": 16, "mxfp4": 32}
# A GPU wants few launches, and a CPU wants its temporaries to stay in the cache.
VALUES_AT_ONCE = {"cuda": 1 << 26, "cpu": 1 << 19}


def quantized_stack(
    dense: Callable[[slice], Tensor], shape: tuple[int, int, int], scheme: Scheme, target: Target
) -> Weight:
    """A stacked weight of `shape`, from a function that gives any run of its matrices."""
    count, outputs, inputs = shape
    if inputs % FP4_GROUPS.get(scheme.kind, 1):
        scheme = DENSE
    stack = _empty(shape, scheme, target)
    if target.device.type == "meta":
        return stack
    step = max(VALUES_AT_ONCE[target.device.type] // max(outputs * inputs, 1), 1)
    for start in range(0, count, step):
        run = slice(start, start + step)
        for whole, part in zip(_tensors(stack), _tensors(_quantize(dense(run), scheme)), strict=True):
            whole[run] = part
    return stack


def _quantize(dense: Tensor, scheme: Scheme) -> Weight:
    match scheme.kind:
        case "fp8":
            return quantize_fp8(dense, scheme.block or (1, dense.shape[-1]), scheme.power_of_two)
        case "nvfp4":
            return quantize_nvfp4(dense)
        case "mxfp4":
            return quantize_mxfp4(dense)
    return DenseWeight(dense)


def _empty(shape: tuple[int, int, int], scheme: Scheme, target: Target) -> Weight:
    count, outputs, inputs = shape

    def empty(dtype: torch.dtype, *sizes: int) -> Tensor:
        return torch.empty(count, *sizes, dtype=dtype, device=target.device)

    if scheme.kind == "dense":
        return DenseWeight(empty(target.dtype, outputs, inputs))
    if scheme.kind == "fp8":
        block = scheme.block or (1, inputs)
        scales = empty(torch.float32, -(-outputs // block[0]), -(-inputs // block[1]))
        return Fp8Weight(empty(FP8, outputs, inputs), scales, block, scheme.power_of_two)
    scales = empty(FP8 if scheme.kind == "nvfp4" else torch.uint8, outputs, inputs // FP4_GROUPS[scheme.kind])
    return Fp4Weight(empty(torch.uint8, outputs, inputs // 2), scales, empty(torch.float32, outputs))


def _tensors(weight: Weight) -> list[Tensor]:
    return [value for value in vars(weight).values() if isinstance(value, Tensor)]
