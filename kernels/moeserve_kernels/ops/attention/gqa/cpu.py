"""Grouped-query attention on the CPU: one copy out of the pages, then torch's fused attention."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch, Span
from moeserve_kernels.ops.attention.gqa.reference import Attention, AttentionSpec
from moeserve_kernels.ops.residual.norm.reference import rms_norm
from moeserve_kernels.runtime.cpu import CpuKernel


class CpuAttention(CpuKernel[AttentionSpec], Attention):
    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._planes = torch.arange(2 * spec.kv_heads)[:, None]  # a page holds each head's keys, then values
        self._gains = None
        if spec.qk_norms:
            queries, keys = spec.qk_norms
            self._gains = torch.cat((queries.expand(spec.heads, -1), keys.expand(spec.kv_heads, -1)))

    @classmethod
    def refusal(cls, spec: AttentionSpec, target: Target) -> str | None:
        if spec.kv_scales or spec.local_chunk:
            return "has no FP8 cache or local attention"
        return super().refusal(spec, target)

    def _append(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        """In few calls, since at one token each call costs more than its work."""
        spec, heads = self.spec, qkv[:, : self.spec.qkv_channels].unflatten(1, (-1, self.spec.head_dim))
        rotated = heads[:, : spec.heads + spec.kv_heads]  # the queries, then the keys
        result = rotated if self._gains is None else rms_norm(rotated, self._gains, spec.eps)
        rotated.copy_(spec.rope.rotate(result, batch.rope_positions) if spec.rope else result)
        pages, offsets = batch.cache_rows // spec.page_size, batch.cache_rows % spec.page_size
        cache.flatten(1, 2)[pages, :, offsets] = heads[:, spec.heads :]
        return heads[:, : spec.heads]

    def _read(self, cache: Tensor, batch: PagedBatch, span: Span) -> tuple[Tensor, Tensor]:
        spec = self.spec
        pages = batch.page_table[span.slot, : -(-span.length // spec.page_size)]
        planes = self._planes.add(pages, alpha=2 * spec.kv_heads).flatten()
        gathered = cache.view(-1, spec.page_size * spec.head_dim).index_select(0, planes)
        keys, values = gathered.view(2, spec.kv_heads, -1, spec.head_dim)[:, :, : span.length].float()
        return keys, values

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spec, count, length = self.spec, len(queries), keys.shape[1]
        if count == 1:  # a key head's queries act as its rows, so that its keys are read once
            rows = queries.float().reshape(1, spec.kv_heads, -1, spec.head_dim)
            mixed = scaled_dot_product_attention(rows, keys[None], values[None], scale=spec.scale)
            return mixed.reshape(queries.shape)
        visible = (
            None if count == length else torch.ones(count, length, dtype=torch.bool).tril_(length - count)
        )
        mixed = scaled_dot_product_attention(
            queries.float().transpose(0, 1)[None],
            keys[None],
            values[None],
            visible,
            is_causal=visible is None,
            scale=spec.scale,
            enable_gqa=True,
        )
        return mixed[0].transpose(0, 1)
