"""The one decoder stack. Families differ in their sublayers and in the rule that joins them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.parallel.mesh import Group
from moeserve.parallel.overlap import Resumable, complete, take_turns
from moeserve_kernels.formats.activations import Activations, Fp8Format, plain


class Sublayer(Protocol):
    """Attention, an MLP or a mixture of experts."""

    @property
    def input_format(self) -> Fp8Format | None: ...

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """This tensor-parallel rank's part of the output. The stack sums the parts."""


@runtime_checkable
class FillsCache(Protocol):
    def fill(self, x: Activations, batch: Batch) -> None:
        """Write the cache without attending."""


class ExchangingSublayer(ABC):
    """A sublayer that may wait for other ranks. Meanwhile the stack can run the step's other half."""

    @abstractmethod
    def run(self, x: Activations, batch: Batch) -> Resumable[Tensor]: ...

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return complete(self.run(x, batch))


@dataclass
class Residual:
    streams: Tensor  # [tokens, hidden size], or [tokens, streams, hidden size] under hyper-connections
    mix: Tensor | None = None  # how the running sublayer's output will be added, if the rule needs to know
    join: Callable[[], object] = lambda: None  # sets `mix`, if that is made beside the sublayer


class Connection(Protocol):
    """The residual rule at the boundary before a sublayer. Both methods change `residual` in place."""

    def __call__(self, residual: Residual, output: Tensor | None) -> Activations:
        """Add the previous sublayer's output, if any, and give the next one's normalised input."""

    def add(self, residual: Residual, output: Tensor) -> None:
        """Only add it."""


class DecoderBlock(NamedTuple):
    connection: Connection
    sublayer: Sublayer


@dataclass(frozen=True)
class DecoderLayer:
    attention: DecoderBlock
    mlp: DecoderBlock
    inject: Callable[[Tensor, Batch], None] | None = None  # adds to the streams first, as n-gram tables do


class SlidingLayers(NamedTuple):
    """The last layers, if all that they cache is a sliding window.

    Their state after a chunk, and its last token's output, depend on only its last `reach` tokens.
    """

    first: int
    reach: int


class DecoderOutput(NamedTuple):
    hidden: Tensor  # after the final norm
    streams: Tensor  # the residual before it
    taps: Sequence[Tensor]  # the mean of the streams after each layer that was asked for


@dataclass(frozen=True)
class Decoder:
    layers: Sequence[DecoderLayer]
    final: Connection
    group: Group  # the tensor-parallel ranks
    streams: int | None = None  # under hyper-connections
    sliding: SlidingLayers | None = None

    def __call__(self, embedded: Tensor, batch: Batch, taps: Collection[int] = ()) -> DecoderOutput:
        """`embedded` may be overwritten. Each output waits for the next connection, which fuses the sum.

        If the batch has a tail, only the decodes and each chunk's last token get a result. The streams and
        taps then have the tail's rows, and a tap before the last layer holds for each chunk's last window.
        """
        if batch.halves is None:
            return complete(self._run(embedded, batch, taps))
        halves = batch.halves.of(batch, embedded)
        hidden, streams, tapped = zip(*take_turns([self._run(*half, taps) for half in halves]), strict=True)
        join = batch.halves.joiner(batch)
        return DecoderOutput(
            torch.cat(hidden)[: len(embedded)], join(streams), list(map(join, zip(*tapped, strict=True)))
        )

    def _run(self, embedded: Tensor, batch: Batch, taps: Collection[int]) -> Resumable[DecoderOutput]:
        residual, output, tail = self._start(embedded), None, batch.tail
        tapped: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            site = f"layer {index}"
            if tail and self.sliding and index == self.sliding.first:
                assert output is not None
                kept = partial(torch.index_select, dim=0, index=tail.tokens)
                tail.batch.carried.update({name: kept(rows) for name, rows in batch.carried.items()})
                residual = Residual(
                    kept(residual.streams), None if residual.mix is None else kept(residual.mix)
                )
                output, tapped, batch = kept(output), list(map(kept, tapped)), tail.batch
            if layer.inject:
                if output is not None:
                    layer.attention.connection.add(residual, self.group.all_reduce(output, site))
                if index - 1 in taps:
                    tapped.append(self._tap(residual))
                layer.inject(residual.streams, batch)
                output = None
            for block in layer.attention, layer.mlp:
                output = yield from self._run_block(block, residual, output, batch, site)
                residual.join()
                if block is layer.attention and index - 1 in taps and not layer.inject:
                    tapped.append(self._tap(residual))
        hidden = plain(self._connect(self.final, residual, output, "the final norm"))
        if len(self.layers) - 1 in taps:
            tapped.append(self._tap(residual))
        if tail and batch is tail.batch:
            hidden = embedded.index_copy_(0, tail.tokens, hidden)
        return DecoderOutput(hidden, residual.streams, tapped)

    def fill(self, embedded: Tensor, batch: Batch) -> None:
        """For a stack of one layer: write its caches, and skip what follows."""
        ((connection, attention),) = (layer.attention for layer in self.layers)
        residual = self._start(embedded)
        fill = attention.fill if isinstance(attention, FillsCache) else attention
        fill(connection(residual, None), batch)
        residual.join()

    def sum_and_connect(
        self, connection: Connection, residual: Residual, part: Tensor, site: str
    ) -> Activations:
        """A residual rule may do both in one kernel."""
        return connection(residual, self.group.all_reduce(part, site))

    def run_fused(
        self, block: DecoderBlock, residual: Residual, output: Tensor, batch: Batch
    ) -> Tensor | None:
        """The block's output, if its residual rule can run inside the sublayer's first kernel."""
        return None

    def _run_block(
        self, block: DecoderBlock, residual: Residual, output: Tensor | None, batch: Batch, site: str
    ) -> Resumable[Tensor]:
        alone = self.group.size == 1
        if (
            alone
            and output is not None
            and (fused := self.run_fused(block, residual, output, batch)) is not None
        ):
            return fused
        x = self._connect(block.connection, residual, output, site)
        if isinstance(block.sublayer, ExchangingSublayer):
            return (yield from block.sublayer.run(x, batch))
        return block.sublayer(x, batch)

    def _connect(
        self, connection: Connection, residual: Residual, output: Tensor | None, site: str
    ) -> Activations:
        if output is None:
            return connection(residual, None)
        return self.sum_and_connect(connection, residual, output, site)

    def _tap(self, residual: Residual) -> Tensor:
        """A layer is tapped once the next connection has added its output."""
        return residual.streams.mean(dim=1) if self.streams else residual.streams.clone()

    def _start(self, embedded: Tensor) -> Residual:
        """Each stream begins as the embedding, unless they are given apart."""
        shared = embedded.dim() == 2
        return Residual(embedded[:, None].repeat(1, self.streams, 1) if self.streams and shared else embedded)
