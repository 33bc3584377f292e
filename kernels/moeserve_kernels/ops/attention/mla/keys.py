"""Which cached rows each query of a launch attends to."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch


def shared_plans(batch: PagedBatch, *kind: Hashable) -> dict[Hashable, Any]:
    """For `batch.plan`: a home for the split-KV plans of all the layers whose keys are of this `kind`."""
    return {}


@dataclass(frozen=True)
class Keys:
    """With `slots`, `index` is a page table, and each sequence has `width` causal queries.

    Without, `index` lists rows for each token, and `counts` may cut the lists short.
    """

    cache: LatentCache
    index: Tensor  # int32, with contiguous rows
    counts: Tensor | None  # int32
    slots: Tensor | None = None
    width: int = 1
    extra_cache: LatentCache | None = None  # seen as well, through lists of its own
    extra_index: Tensor | None = None
    plans: dict[Hashable, Any] | None = None  # shared by all keys with the same counts and slots

    @property
    def extra_width(self) -> int:
        return 0 if self.extra_index is None else self.extra_index.shape[1]

    def of_tokens(self, tokens: slice) -> "Keys":
        """For some of the tokens. There must be one query to a sequence."""

        def cut(x: Tensor | None) -> Tensor | None:
            return None if x is None else x[tokens]

        return replace(
            self,
            index=self.index[tokens] if self.slots is None else self.index,
            counts=cut(self.counts),
            slots=cut(self.slots),
            extra_index=cut(self.extra_index),
            plans=None if self.plans is None else self.plans.setdefault((tokens.start, tokens.stop), {}),
        )

    def listed(self) -> Tensor:
        """Each token's rows of the main cache, with -1 for none. It reads the device, as references may."""
        if self.counts is None:
            return self.index
        if self.slots is None:
            order = torch.arange(self.index.shape[1], device=self.index.device)
            return torch.where(order < self.counts[:, None], self.index, -1)
        later = torch.arange(self.width - 1, -1, -1, device=self.index.device)
        counts, size = (self.counts[:, None] - later).flatten(), self.cache.page_rows
        order = torch.arange(max([0, *counts.tolist()]), device=self.index.device)
        pages = self.index[self.slots.repeat_interleave(self.width)[:, None], order // size]
        return torch.where(order < counts[:, None], pages * size + order % size, -1)
