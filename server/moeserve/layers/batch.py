"""Everything that a forward pass knows about its step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs


@dataclass(frozen=True)
class Batch(PagedBatch):
    token_ids: Tensor  # [tokens] int32
    token_slots: Tensor  # [tokens] int32: each token's sequence; 0, the null slot, for padding
    history: Tensor  # [slots, positions] int32: every token of each sequence so far
    caches: Mapping[str, Tensor]  # the pools that the model declared, by name
    max_rank_tokens: int  # no rank that shares experts with this one has more tokens in this step
    fixed_shapes: bool  # every such rank has exactly that many, and nothing may be read on the host
    tail: "Tail | None" = None
    # [images, 3] int32: a slot, a first position and an end. Only in steps that hold or look back at one.
    image_spans: Tensor | None = None
    # What a layer leaves for later ones, such as an indexer's top-k. Each has a row for every token.
    carried: dict[str, Tensor] = field(default_factory=dict, init=False)

    @property
    def runs(self) -> Runs:
        return self.plan(Runs.of)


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
