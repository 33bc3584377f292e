"""The usual residual rule: x += scale * sublayer(norm(x))."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Connection, Decoder, DecoderBlock, DecoderLayer, Residual, Sublayer
from moeserve.layers.norm import rms_norm
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.residual.norm import Norm, PendingNorm


class NormReader(ABC):
    """A sublayer whose first kernel can do the add-and-norm before it, which saves a launch."""

    @abstractmethod
    def fuses_norm(self, batch: Batch) -> bool: ...

    @abstractmethod
    def after_norm(self, pending: PendingNorm, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class AddAndNorm:
    norm: Norm
    scale: float

    def __call__(self, residual: Residual, output: Tensor | None) -> Activations:
        if output is None:
            return self.norm(residual.streams)
        return self.norm.after_adding(output, residual.streams, self.scale)

    def add(self, residual: Residual, output: Tensor) -> None:
        residual.streams.add_(output, alpha=self.scale)


class PreNormDecoder(Decoder):
    def run_fused(
        self, block: DecoderBlock, residual: Residual, output: Tensor, batch: Batch
    ) -> Tensor | None:
        connection, sublayer = block
        if not (
            isinstance(connection, AddAndNorm)
            and isinstance(sublayer, NormReader)
            and sublayer.fuses_norm(batch)
        ):
            return None
        # Every CTA reads the old residual, so the new one cannot take its place.
        old, residual.streams = residual.streams.contiguous(), torch.empty_like(output)
        return sublayer.after_norm(
            PendingNorm(connection.norm, output, old, residual.streams, connection.scale), batch
        )

    def sum_and_connect(
        self, connection: Connection, residual: Residual, part: Tensor, site: str
    ) -> Activations:
        peers = self.group.peers
        # The two norms sum in different orders, which would tie a row's result to the size of its batch.
        if peers and not self.group.ordered and isinstance(connection, AddAndNorm):
            norm, streams = connection.norm, residual.streams
            if peers.fuses(part, norm) and streams.is_contiguous():
                return peers.add_and_norm(part, streams, norm, connection.scale, site)
        return super().sum_and_connect(connection, residual, part, site)


@dataclass(frozen=True)
class PreNorm:
    hidden_size: int
    eps: float
    norm_offset: float = 0  # norms multiply by this plus their weight
    scale: float = 1.0

    def layer(self, build: Builder, attention: Sublayer, mlp: Sublayer) -> DecoderLayer:
        return DecoderLayer(
            DecoderBlock(self._connection(build / "input_layernorm", attention), attention),
            DecoderBlock(self._connection(build / "post_attention_layernorm", mlp), mlp),
        )

    def decoder(self, final_norm: Builder, layers: Sequence[DecoderLayer]) -> Decoder:
        return PreNormDecoder(layers, self._connection(final_norm, None), final_norm.meshes.tensor)

    def _connection(self, build: Builder, reader: Sublayer | None) -> AddAndNorm:
        feeds = reader.input_format if reader else None
        return AddAndNorm(rms_norm(build, self.hidden_size, self.eps, feeds, self.norm_offset), self.scale)
