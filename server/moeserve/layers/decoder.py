"""The pre-norm residual stack that most families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.norm import rms_norm
from moeserve_kernels.formats.activations import Activations, Fp8Format, plain
from moeserve_kernels.ops.residual.norm import Norm


class Sublayer(Protocol):
    """Attention, an MLP or a mixture of experts."""

    @property
    def input_format(self) -> Fp8Format | None: ...

    def __call__(self, x: Activations, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class DecoderBlock:
    norm: Norm
    sublayer: Sublayer


def decoder_layer(
    build: Builder, attention: Sublayer, mlp: Sublayer, hidden_size: int, eps: float, norm_offset: float = 0
) -> list[DecoderBlock]:
    def block(norm: str, sublayer: Sublayer) -> DecoderBlock:
        return DecoderBlock(
            rms_norm(build / norm, hidden_size, eps, sublayer.input_format, norm_offset), sublayer
        )

    return [block("input_layernorm", attention), block("post_attention_layernorm", mlp)]


@dataclass(frozen=True)
class PreNormStack:
    """x += scale * sublayer(norm(x)) for each block, then a final norm. Each sum fuses into the next norm."""

    blocks: Sequence[DecoderBlock]
    final_norm: Norm
    scale: float = 1.0

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        """`residual` is updated in place."""
        first, *rest = self.blocks
        update = first.sublayer(first.norm(residual), batch)
        for block in rest:
            update = block.sublayer(block.norm.after_adding(update, residual, self.scale), batch)
        return plain(self.final_norm.after_adding(update, residual, self.scale))
