"""Weight quantisers, rounding to nearest. Each takes [outputs, inputs], or a stack of such."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.formats.activations import FP8, FP8_MAX, SMALLEST_PEAK
from moeserve_kernels.formats.weights import Fp4Weight, Fp8Weight

FP4_MAX = 6.0
SMALLEST_FP8 = 2.0**-9


def quantize_fp8(
    weight: Tensor, block: tuple[int, int] = (128, 128), power_of_two: bool = False
) -> Fp8Weight:
    *_, outputs, inputs = weight.shape
    padded = pad(weight.float(), (0, -inputs % block[1], 0, -outputs % block[0]))
    blocks = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
    scales = blocks.abs().amax(dim=(-3, -1), keepdim=True).clamp(min=SMALLEST_PEAK) / FP8_MAX
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    values = (blocks / scales).clamp_(-FP8_MAX, FP8_MAX).view(padded.shape)[..., :outputs, :inputs]
    return Fp8Weight(values.to(FP8).contiguous(), scales[..., 0, :, 0].contiguous(), block, power_of_two)


def quantize_nvfp4(weight: Tensor) -> Fp4Weight:
    """Each matrix of a stack gets a global scale of its own."""
    groups = weight.float().unflatten(-1, (-1, 16))
    peaks = groups.abs().amax(dim=-1)
    overall = peaks.amax(dim=(-2, -1), keepdim=True).clamp(min=SMALLEST_PEAK) / (FP4_MAX * FP8_MAX)
    scales = (peaks / (FP4_MAX * overall)).clamp(SMALLEST_FP8, FP8_MAX).to(FP8)
    packed = pack_e2m1((groups / (scales.float() * overall)[..., None]).flatten(-2))
    return Fp4Weight(packed, scales, overall[..., 0].expand(weight.shape[:-1]).contiguous())


def quantize_mxfp4(weight: Tensor) -> Fp4Weight:
    groups = weight.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(dim=-1).clamp(min=SMALLEST_PEAK) / FP4_MAX).log2().ceil()
    packed = pack_e2m1((groups / exponents.exp2()[..., None]).flatten(-2))
    row_scales = torch.ones(weight.shape[:-1], device=weight.device)
    return Fp4Weight(packed, (exponents + 127).to(torch.uint8), row_scales)


def pack_e2m1(values: Tensor) -> Tensor:
    """The nearest E2M1 codes, ties to the even one, two to a byte with the first in the low nibble."""
    size = values.abs()
    # Codes are evenly spaced within 0 to 2, 2 to 4 and 4 to 6, and the three lines bound each other.
    position = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4)
    codes = position.round_().clamp_(max=7).to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4
