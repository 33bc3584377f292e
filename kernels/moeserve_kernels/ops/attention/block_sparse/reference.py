"""Grouped-query attention over chosen blocks of a paged cache, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.gqa.reference import Attention, AttentionSpec
from moeserve_kernels.ops.attention.mla.reference import VALUES_AT_ONCE, RowLists


@dataclass(frozen=True)
class BlockAttentionSpec:
    attention: AttentionSpec  # with no local chunk
    block: int  # tokens; block b is the cache's rows from b * block on
    top_k: int  # the most blocks in a list
    max_positions: int
    drafts: int = 0  # the most that a decode carries


class BlockAttention(Attention):
    def __init__(self, spec: BlockAttentionSpec, target: Target) -> None:
        super().__init__(spec.attention, target)
        self.block, self.top_k = spec.block, spec.top_k

    def over(
        self, lists: RowLists, slots: Tensor, qkv: Tensor, cache: Tensor, batch: PagedBatch
    ) -> Activations:
        """Append as dense attention does. A token sees its listed blocks, and its own if that is still open.

        Listed blocks are closed ones of its own sequence. `slots` is 0 for padding, which gives zeros.
        """
        spec = self.spec
        queries = self._append(qkv, cache, batch).unflatten(1, (spec.kv_heads, -1))
        rows, seen = self._visible(lists, batch)
        seen &= (slots != 0)[:, None]
        k_scale, v_scale = spec.kv_scales or (1.0, 1.0)
        at_once, outputs = max(VALUES_AT_ONCE // (rows.shape[1] * 2 * spec.kv_heads * spec.head_dim), 1), []
        for q, own, visible in zip(*(x.split(at_once) for x in (queries, rows, seen)), strict=True):
            gathered = cache[own // spec.page_size, :, :, own % spec.page_size].float()
            keys, values = gathered.masked_fill_(~visible[..., None, None, None], 0).unbind(dim=2)
            scores = torch.einsum("thgd,tshd->thgs", q.float(), keys) * (spec.scale * k_scale)
            weights = scores.masked_fill(~visible[:, None, None], -1e30).softmax(dim=-1).to(q.dtype).float()
            outputs.append(torch.einsum("thgs,tshd->thgd", weights, values) * v_scale)
        return self._finish(torch.cat(outputs).flatten(1).to(qkv.dtype), qkv)

    def _visible(self, lists: RowLists, batch: PagedBatch) -> tuple[Tensor, Tensor]:
        """Rows of the cache for each token, and which of them it sees."""
        listed, size = lists.rows[:, : int((lists.rows >= 0).sum(dim=1).max())], self.block
        blocks = torch.cat((listed.clamp(min=0), batch.cache_rows[:, None] // size), dim=1)
        filled = torch.cat(((listed >= 0) * size, (batch.positions[:, None] + 1) % size), dim=1)
        within = torch.arange(size, device=blocks.device)
        return (blocks[..., None] * size + within).flatten(1), (within < filled[..., None]).flatten(1)
