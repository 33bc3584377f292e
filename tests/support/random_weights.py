"""Random weights in each format, with unequal scales so that a misread one shows."""

import torch

from moeserve_kernels.rows import FP8
from moeserve_kernels.weights import DenseWeight, Fp4Weight, Fp8Weight

FORMATS = ["bf16", "fp8", "fp8-ue8m0", "fp8-channel", "fp8-32", "nvfp4", "mxfp4"]


def random_weight(format, *shape, device="cpu", seed=0, input_scale=None):
    """Its product with rows of unit variance has about unit variance."""
    generator = torch.Generator(device).manual_seed(seed)
    *stack, outputs, inputs = shape
    size = inputs**-0.5

    def uneven(*grid):
        return torch.exp2(3 * torch.rand(*stack, *grid, generator=generator, device=device) - 2)

    def random_bytes(*size):
        return torch.randint(256, size, generator=generator, device=device, dtype=torch.uint8)

    if format == "bf16":
        return DenseWeight(
            torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16) * size
        )
    if format.startswith("fp8"):
        block = {"fp8-channel": (1, inputs), "fp8-32": (32, 32)}.get(format, (128, 128))
        values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16).mul_(64).to(FP8)
        scales = uneven(-(-outputs // block[0]), -(-inputs // block[1])) * size / 64
        return Fp8Weight(values, scales, block, power_of_two_inputs=format in ("fp8-ue8m0", "fp8-32"))
    packed = random_bytes(*stack, outputs, inputs // 2)
    if format == "mxfp4":
        return Fp4Weight(
            packed, 118 + random_bytes(*stack, outputs, inputs // 32) % 4, uneven(outputs) * size * 32
        )
    # Every non-negative E4M3 scale, zero and subnormals too, though most are near the top as in real files.
    codes = random_bytes(*stack, outputs, inputs // 16)
    scales = torch.where(codes < 127, codes, 110 + codes % 17).view(FP8)
    return Fp4Weight(packed, scales, uneven(outputs) * size / 512, input_scale)
