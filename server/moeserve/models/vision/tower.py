"""What the families' towers share: patches, and a stack of blocks with unmasked attention and 2D RoPE.

engine/runner/encoder.py runs it, one image at a time. Every tensor-parallel rank runs all of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import linear

from moeserve.errors import StartupError
from moeserve.ipc.images import DeepseekImageFormat, ImageFormat, QwenImageFormat
from moeserve.layers.builder import Builder
from moeserve.models.vision.mrope import MRope
from moeserve_kernels.ops.attention.vision import VISION_ATTENTION, VisionAttentionSpec

Size = Annotated[int, msgspec.Meta(gt=0)]
Config = TypeVar("Config")
Format = TypeVar("Format", QwenImageFormat, DeepseekImageFormat)
Module = Callable[[Tensor], Tensor]


class VisionSettings(NamedTuple):
    config: Mapping[str, Any]  # config.json
    processor: Mapping[str, Any]  # the checkpoint's settings for its image processor
    overrides: Mapping[str, Any]  # --mm-processor-kwargs

    def overridden(self, format: Format) -> Format:
        try:
            return format.with_kwargs(self.overrides)
        except ValueError as error:
            raise StartupError(f"--mm-processor-kwargs is not valid: {error}.") from None


def typed(values: Any, kind: type[Config], what: str) -> Config:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"{what} is not supported: {error}. --language-model-only serves text without it."
        ) from None


def check_head_size(width: int, heads: int) -> None:
    """RoPE turns pairs of channels, half of them by the row and half by the column."""
    if width % (4 * heads):
        raise ValueError("each head's size must be a multiple of 4")


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def load(cls, build: Builder, outputs: int, inputs: int, biased: bool = True) -> "Dense":
        dtype = build.target.dtype
        bias = build.tensor("bias", outputs, dtype=dtype) if biased else None
        return cls(build.tensor("weight", outputs, inputs, dtype=dtype), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class TowerAttention:
    def __init__(self, build: Builder, qkv: Dense, out: Dense, heads: int) -> None:
        """Checkpoints pair a head's halves for RoPE, and the kernel takes each pair side by side."""
        assert qkv.bias is not None
        order = torch.arange(len(qkv.bias), device=qkv.bias.device).view(3, heads, 2, -1)
        order = torch.cat((order[:2].mT.flatten(), order[2].flatten()))
        self.qkv, self.out = Dense(qkv.weight[order], qkv.bias[order]), out
        self.attend = build.kernel(VISION_ATTENTION, VisionAttentionSpec(heads, len(out.weight) // heads))


class Block(NamedTuple):
    """All but its attention works on each patch alone. That comes between `begin` and `finish`."""

    attention_norm: Module
    attention: TowerAttention
    mlp_norm: Module
    mlp: Module

    def begin(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The queries, keys and values."""
        qkv = self.attention.qkv
        assert qkv.bias is not None
        return torch.addmm(qkv.bias, self.attention_norm(x), qkv.weight.T, out=out)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        x += self.attention.out(attended)
        x += self.mlp(self.mlp_norm(x))


@dataclass(frozen=True)
class TowerShape:
    patch: int  # pixels on a side
    merge: int  # patches on a token's side
    width: int
    heads: int
    block_parameters: int
    rope_theta: float


class Tower(ABC):
    """Activations are [rows, columns, width], with one entry for each patch."""

    tensor_prefixes: ClassVar[tuple[str, ...]]
    format: ImageFormat
    shape: TowerShape
    blocks: Sequence[Block]
    mrope: MRope | None = None  # without it, an image's tokens have ordinary positions
    look_back: int = 0  # how many tokens after an image the decoder treats specially
    needs_spans: bool = False  # the decoder's layers work differently, by `Batch.image_spans`

    @abstractmethod
    def embed(self, pixels: Tensor) -> Tensor:
        """From uint8 [height, width, 3] to the first block's input."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """From the last block's output to [tokens, the decoder's hidden size]."""

    def phases(self, x: Tensor) -> Tensor:
        """The first half of a head's pairs turn with the row, and the rest with the column."""
        (rows, columns, _), device = x.shape, x.device
        dims = self.shape.width // self.shape.heads // 2
        frequencies = 1 / self.shape.rope_theta ** (torch.arange(0, dims, 2, device=device).float() / dims)
        grid = torch.meshgrid(*(torch.arange(n, device=device) for n in (rows, columns)), indexing="ij")
        angles = (torch.stack(grid, dim=-1)[..., None] * frequencies).view(rows * columns, -1)
        return torch.complex(angles.cos(), angles.sin())


def tiles(x: Tensor, side: int) -> Tensor:
    """From [height, width, channels] to [rows, columns, side, side, channels]."""
    return x.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
