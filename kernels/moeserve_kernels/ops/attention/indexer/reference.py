"""The indexer of sparse attention in plain torch: it scores a sequence's entries, and keeps the best."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, as_seen, in_format
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.mla.reference import VALUES_AT_ONCE, RowLists, cached_rows


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    format: CacheFormat  # of the keys
    page_rows: int
    ratio: int  # tokens to an entry; an entry is visible from its last token on
    top_k: int
    max_positions: int
    block: int = 0  # entries in a block of candidates
    top_blocks: int = 0  # how many blocks are candidates; the newest is always one
    narrowed: bool = False  # it chooses from the candidates; otherwise it names them for later indexers
    fp8_queries: bool = False  # as DeepSeek's own code has them, where the keys are FP8 too

    @property
    def query_format(self) -> Fp8Format | None:
        """One scale for each head."""
        quantized = self.fp8_queries and self.format.body_type == "e4m3" and self.format.channels >= 32
        return Fp8Format(self.format.channels) if quantized else None

    @property
    def names_blocks(self) -> bool:
        return self.top_blocks > 0 and not self.narrowed


class TopK(NamedTuple):
    lists: RowLists  # in the order of positions; of equal scores the earlier wins
    blocks: Tensor | None  # [tokens, top_blocks] int32, in order and padded with -1


def best_in_order(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """The columns of each row's best `count` allowed scores, ascending and padded with -1."""
    best = scores.masked_fill(~allowed, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :count]
    ordered = best.masked_fill(~allowed.gather(1, best), scores.shape[1]).sort(dim=1).values
    return pad(
        ordered.masked_fill(ordered == scores.shape[1], -1), (0, count - best.shape[1]), value=-1
    ).int()


class Indexer(Kernel[IndexerSpec]):
    def __init__(self, spec: IndexerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = spec.query_format if target.quantize_activations else None

    def __call__(
        self, queries: Activations, weights: Tensor, pages: Tensor, batch: PagedBatch, slots: Tensor,
        blocks: Tensor | None = None,
    ) -> TopK:  # fmt: skip
        """An entry's score is the sum over heads of weight * relu(query . key).

        `queries` is [tokens, heads * channels] and `weights` [tokens, heads] float32. `slots` gives each
        token's row of the page table, and is 0 for padding, which chooses nothing.
        """
        spec = self.spec
        cache = LatentCache(pages, spec.format, spec.page_rows)
        heads = as_seen(in_format(queries, self.input_format)).unflatten(1, (spec.heads, -1))
        rows = slots.new_full((len(slots), spec.top_k), -1)
        named = slots.new_full((len(slots), spec.top_blocks), -1)
        for span in batch.spans():
            if not (entries := span.length // spec.ratio):
                continue
            where = cached_rows(batch, span.slot, entries, spec.page_rows)
            keys, order = cache.read(where), torch.arange(entries, device=where.device)
            tokens = torch.arange(span.tokens.start, span.tokens.stop, device=where.device)
            for some in tokens.split(max(VALUES_AT_ONCE // (spec.heads * entries), 1)):
                by_head = (heads[some] @ keys.T).relu()
                scores = (by_head * weights[some, :, None]).sum(dim=1)
                allowed = order < ((batch.positions[some] + 1) // spec.ratio * (slots[some] != 0))[:, None]
                if spec.names_blocks:
                    named[some] = self._best_blocks(scores, allowed)
                if blocks is not None:
                    allowed &= _members(blocks[some], entries)[:, order // spec.block]
                best = best_in_order(scores, allowed, spec.top_k)
                rows[some] = torch.where(best < 0, -1, where[best]).int()
        return TopK(RowLists(rows, (rows >= 0).sum(dim=1).int()), named if spec.names_blocks else None)

    def _best_blocks(self, scores: Tensor, allowed: Tensor) -> Tensor:
        size = self.spec.block
        padded = pad(scores.masked_fill(~allowed, -torch.inf), (0, -scores.shape[1] % size), value=-torch.inf)
        peaks = padded.unflatten(1, (-1, size)).amax(dim=2)
        order = torch.arange(peaks.shape[1], device=peaks.device)
        newest = (allowed.sum(dim=1, keepdim=True) - 1) // size
        return best_in_order(
            peaks.masked_fill(order == newest, torch.inf), order <= newest, self.spec.top_blocks
        )


def _members(lists: Tensor, bound: int) -> Tensor:
    members = torch.zeros(len(lists), bound + 1, dtype=torch.bool, device=lists.device)
    return members.scatter_(1, torch.where(lists < 0, bound, lists).long(), True)
