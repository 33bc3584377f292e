"""Activations on their way into a GEMM: plain, or FP8 with a scale for each group of channels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Keeps an all-zero group from dividing by zero, and is too small to cost any real one precision.
SMALLEST_PEAK = 1e-10


@dataclass(frozen=True)
class Fp8Format:
    group: int = 128
    power_of_two: bool = False  # scales are rounded up to one, as checkpoints marked `ue8m0` were trained

    def __str__(self) -> str:
        return f"fp8/{self.group}" + " ue8m0" * self.power_of_two


@dataclass(slots=True)
class Fp8Activations:
    values: Tensor  # [tokens, channels] e4m3
    scales: Tensor  # [tokens, ceil(channels / group)] float32
    format: Fp8Format
    plain: Tensor | None = None  # the rows before quantisation, where the producer kept them

    def dequantize(self) -> Tensor:
        scales = self.scales.repeat_interleave(self.format.group, dim=1)
        return self.values.float() * scales[:, : self.values.shape[1]]


Activations = Tensor | Fp8Activations


def plain(rows: Activations) -> Tensor:
    """The unquantised rows, or the nearest thing to them."""
    if isinstance(rows, Tensor):
        return rows
    return rows.dequantize() if rows.plain is None else rows.plain


def quantize_rows(rows: Activations, format: Fp8Format) -> Fp8Activations:
    """The reference quantiser. Rows that are already in `format` pass through."""
    if isinstance(rows, Fp8Activations) and rows.format == format:
        return rows
    x = plain(rows)
    groups = pad(x.float(), (0, -x.shape[1] % format.group)).unflatten(1, (-1, format.group))
    scales = groups.abs().amax(dim=2).clamp(min=SMALLEST_PEAK) * (1 / FP8_MAX)
    if format.power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
    values = (groups * scales.reciprocal()[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1)
    return Fp8Activations(values[:, : x.shape[1]].to(FP8).contiguous(), scales, format, x)


def in_format(rows: Activations, format: Fp8Format | None) -> Activations:
    return plain(rows) if format is None else quantize_rows(rows, format)


def as_seen(rows: Activations) -> Tensor:
    """The float32 values that a GEMM sees."""
    return rows.float() if isinstance(rows, Tensor) else rows.dequantize()


class ActivationBuffer:
    """Uninitialised rows for a kernel to fill: plain, in `format`, or both."""

    def __init__(
        self, shape: tuple[int, int], device: torch.device, format: Fp8Format | None, keep_plain: bool = True
    ) -> None:
        self.format = format
        self.plain = self.values = self.scales = None
        if keep_plain or format is None:
            self.plain = torch.empty(shape, dtype=torch.bfloat16, device=device)
        if format is not None:
            self.values = torch.empty(shape, dtype=FP8, device=device)
            self.scales = torch.empty((shape[0], -(-shape[1] // format.group)), device=device)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those of the plain rows, the values and the scales that exist."""
        return tuple(tensor for tensor in (self.plain, self.values, self.scales) if tensor is not None)

    @property
    def constants(self) -> dict[str, int]:
        format = self.format or Fp8Format()
        return {"GROUP": format.group, "POWER_OF_TWO": format.power_of_two}

    @property
    def rows(self) -> Activations:
        if self.format and self.values is not None and self.scales is not None:
            return Fp8Activations(self.values, self.scales, self.format, self.plain)
        assert self.plain is not None
        return self.plain
