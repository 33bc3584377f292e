"""Everything that a forward pass knows about its step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import snapshot_rows


@dataclass(frozen=True)
class Batch(PagedBatch):
    token_ids: Tensor  # [tokens] int32
    token_slots: Tensor  # [tokens] int32: each token's sequence; 0, the null slot, for padding
    history: Tensor  # [slots, positions] int32: every token of each sequence so far
    caches: Mapping[str, Tensor]  # the pools that the model declared, by name
    max_rank_tokens: int  # no rank that shares experts with this one has more tokens in this step
    fixed_shapes: bool  # every such rank has exactly that many, and nothing may be read on the host
    snapshots: Mapping[str, Tensor] = field(default_factory=dict)  # of the slot pools, by the same names
    tail: "Tail | None" = None
    halves: "Halves | None" = None
    # [images, 3] int32: a slot, a first position and an end. Only in steps that hold or look back at one.
    image_spans: Tensor | None = None
    # What a layer leaves for later ones, such as an indexer's top-k. Each has a row for every token.
    carried: dict[str, Tensor] = field(default_factory=dict, init=False)

    def with_spans(self, spans: Tensor | None) -> "Batch":
        tail = self.tail and self.tail._replace(batch=self.tail.batch.with_spans(spans))
        return replace(self, image_spans=spans, tail=tail)

    def snapshot_rows(self, ring: int) -> Tensor | None:
        """[tokens] int32: each token's row in snapshots of rings of this size, or -1. None with no cuts."""
        return self.plan(snapshot_rows, ring) if self.chunks and self.chunks.cuts is not None else None


def in_image(batch: Batch, length: int) -> Tensor:
    """[tokens, length] bool: whether each token, and those before it, newest first, are an image's."""
    assert batch.image_spans is not None
    slots, starts, ends = batch.image_spans.T
    positions = (batch.positions[:, None] - torch.arange(length, device=slots.device))[..., None]
    return ((batch.token_slots[:, None, None] == slots) & (starts <= positions) & (positions < ends)).any(2)


class Tail(NamedTuple):
    """The same step with only the end of each long chunk, for a decoder's `SlidingLayers`."""

    batch: Batch
    tokens: Tensor  # int64: where its tokens are in the whole step


class Halves(NamedTuple):
    """The same step as two, so that one can compute while the other's tokens cross the network.

    The first has the decodes and stays ahead in every layer, so a chunk that is cut runs as two chunks in
    consecutive steps would. A rank with nothing left for the second gives it one token of padding.
    """

    first: Batch
    second: Batch

    def of(self, whole: Batch, embedded: Tensor) -> list[tuple[Tensor, Batch]]:
        """Each half's embeddings and batch. Callers set images on `whole`."""
        cut = len(self.first.positions)
        rest = slice(cut, None) if cut < len(embedded) else slice(1)
        first, second = (half.with_spans(whole.image_spans) for half in self)
        # A copy, since the padding shares a row, and Triton compiles anew for a pointer that is not aligned.
        return [(embedded[:cut], first), (embedded[rest].clone(), second)]

    def joiner(self, whole: Batch) -> Callable[[Sequence[Tensor]], Tensor]:
        """Joins the rows of the halves' tails into the whole's. With no tail, each token has a row.

        The halves hold every row that a chunk's end or its snapshot needs. Rows between those are arbitrary.
        """
        if whole.tail is None:
            return lambda parts: torch.cat(tuple(parts))[: len(whole.positions)]
        first, second = (
            half.tail.tokens if half.tail else torch.arange(len(half.positions), device=half.positions.device)
            for half in self
        )
        rows = torch.searchsorted(torch.cat((first, second + len(self.first.positions))), whole.tail.tokens)
        return lambda parts: torch.cat(tuple(parts)).index_select(0, rows)
