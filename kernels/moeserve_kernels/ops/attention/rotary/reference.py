"""Norms and partial RoPE, on query heads and on rows bound for a cache, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, in_format
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.formats.rope import Rope


@dataclass(frozen=True)
class ApplyRopeSpec:
    heads: int
    dim: int
    rope: Rope
    first: int  # the first channel that rotates
    eps: float | None = None  # if given, each head is scaled to a mean square of 1 beforehand
    backwards: bool = False
    output_format: Fp8Format | None = None


@dataclass(frozen=True)
class CacheWriterSpec:
    format: CacheFormat
    page_rows: int
    rope: Rope | None = None
    first: int = 0  # the first channel that rotates
    weight: Tensor | None = None  # float32; if given, rows are normalised before RoPE
    bias: Tensor | None = None  # with one it is a LayerNorm, and without an RMSNorm
    eps: float = 1e-6


def rotate_from(x: Tensor, rope: Rope, first: int, positions: Tensor, backwards: bool = False) -> Tensor:
    if backwards:
        cos, sin = rope.table[positions].chunk(2, dim=1)
        rope = Rope(torch.cat((cos, -sin), dim=1), rope.interleaved)
        positions = torch.arange(len(x), device=x.device)
    return torch.cat((x[..., :first].float(), rope.rotate(x[..., first:], positions)), dim=2)


def _unit(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)


class ApplyRope(Kernel[ApplyRopeSpec]):
    capturable = True

    def __init__(self, spec: ApplyRopeSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None

    def __call__(self, x: Tensor, positions: Tensor) -> Activations:
        """`x` is [tokens, heads * dim], and `positions` are rows of the RoPE table."""
        spec = self.spec
        heads = x.unflatten(1, (spec.heads, spec.dim)).float()
        if spec.eps is not None:
            heads = _unit(heads, spec.eps)
        rotated = rotate_from(heads, spec.rope, spec.first, positions, spec.backwards)
        return in_format(rotated.flatten(1).to(x.dtype), self.output_format)


class CacheWriter(Kernel[CacheWriterSpec]):
    def __init__(self, spec: CacheWriterSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, x: Tensor, pages: Tensor, rows: Tensor, positions: Tensor | None = None) -> None:
        """Normalise, rotate and store [n, channels] at the int32 `rows`. Negative rows are skipped."""
        spec, x = self.spec, x.float()
        if spec.weight is not None and spec.bias is not None:
            x = _unit(x - x.mean(dim=1, keepdim=True), spec.eps) * spec.weight + spec.bias
        elif spec.weight is not None:
            x = _unit(x, spec.eps) * spec.weight
        if spec.rope and positions is not None:
            x = rotate_from(x[:, None], spec.rope, spec.first, positions)[:, 0]
        self.cache(pages).write(rows, x)

    def cache(self, pages: Tensor) -> LatentCache:
        return LatentCache(pages, self.spec.format, self.spec.page_rows)
