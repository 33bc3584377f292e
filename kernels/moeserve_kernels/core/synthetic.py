"""Random weights for tests, benchmarks and tuning. Their scales are unequal, so that a misread one shows."""

from dataclasses import replace

import torch
from torch import Tensor

from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight


def random_weight(
    format: str,
    *shape: int,
    device: torch.device | str = "cpu",
    seed: int = 0,
    input_scale: float | None = None,
) -> Weight:
    """`format` is bf16, fp8, fp8-ue8m0, fp8-channel, fp8-32, nvfp4, mxfp4 or mxfp4-ue8m0."""
    draw = _Draw(shape, device, seed)
    if format == "bf16":
        return draw.dense()
    if format.startswith("fp8"):
        block = {"fp8-channel": (1, shape[-1]), "fp8-32": (32, 32)}.get(format, (128, 128))
        return replace(draw.fp8(block), power_of_two_inputs=format in ("fp8-ue8m0", "fp8-32"))
    if format.startswith("mxfp4"):
        return replace(draw.mxfp4(), power_of_two_inputs=format == "mxfp4-ue8m0")
    return replace(draw.nvfp4(), input_scale=input_scale)


def random_like(weight: Weight, device: torch.device, seed: int = 0) -> Weight:
    draw = _Draw(weight.shape, device, seed)
    match weight:
        case DenseWeight():
            return draw.dense()
        case Fp8Weight():
            return replace(draw.fp8(weight.block), power_of_two_inputs=weight.power_of_two_inputs)
        case Fp4Weight():
            drawn = draw.mxfp4() if weight.group == 32 else draw.nvfp4()
            return replace(
                drawn, input_scale=weight.input_scale, power_of_two_inputs=weight.power_of_two_inputs
            )


class _Draw:
    """Weights whose product with rows of unit variance has about unit variance."""

    def __init__(self, shape: tuple[int, ...], device: torch.device | str, seed: int) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._device = device
        *self._stack, self._outputs, self._inputs = shape

    def dense(self) -> DenseWeight:
        return DenseWeight(self._normal() * self._inputs**-0.5)

    def fp8(self, block: tuple[int, int]) -> Fp8Weight:
        values = self._normal().mul_(64).to(FP8)
        return Fp8Weight(
            values, self._uneven(-(-self._outputs // block[0]), -(-self._inputs // block[1])) / 64, block
        )

    def mxfp4(self) -> Fp4Weight:
        return Fp4Weight(self._bytes(2), 118 + self._bytes(32) % 4, self._uneven(self._outputs) * 32)

    def nvfp4(self) -> Fp4Weight:
        """Every scale occurs, zero and subnormals too, but most are near the top as in real files."""
        packed, codes = self._bytes(2), self._bytes(16)
        scales = torch.where(codes < 127, codes, 110 + codes % 17).view(FP8)
        return Fp4Weight(packed, scales, self._uneven(self._outputs) / 512)

    def _normal(self) -> Tensor:
        shape = *self._stack, self._outputs, self._inputs
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.bfloat16)

    def _bytes(self, inputs_each: int) -> Tensor:
        shape = *self._stack, self._outputs, self._inputs // inputs_each
        return torch.randint(256, shape, generator=self._generator, device=self._device, dtype=torch.uint8)

    def _uneven(self, *grid: int) -> Tensor:
        exponents = torch.rand(*self._stack, *grid, generator=self._generator, device=self._device)
        return torch.exp2(3 * exponents - 2) * self._inputs**-0.5
