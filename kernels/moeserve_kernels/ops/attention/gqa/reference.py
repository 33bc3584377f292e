"""Grouped-query attention over a paged cache, in plain torch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8, FP8_MAX, Activations, Fp8Format, in_format
from moeserve_kernels.formats.paging import PagedBatch, Span
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.residual.norm.reference import rms_norm

# Bounds the matrix of scores that a long prompt needs.
QUERIES_AT_ONCE = 512


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    page_size: int
    rope: Rope | None = None
    qk_norms: tuple[Tensor, Tensor] | None = (
        None  # float32 RMSNorm weights for each head, applied before RoPE
    )
    eps: float = 1e-6
    kv_scales: tuple[float, float] | None = None  # if given, the cache holds FP8 keys and values over these
    local_chunk: int | None = None  # a query sees only its own aligned run of this many positions
    output_format: Fp8Format | None = None
    gated: bool = False  # each output channel is multiplied by the sigmoid of a gate of its own

    @property
    def sharing(self) -> int:
        """Query heads to a key head."""
        return self.heads // self.kv_heads

    @property
    def qkv_channels(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def channels(self) -> int:
        """Of an input row: queries, keys, values and any gates."""
        return self.qkv_channels + self.gated * self.heads * self.head_dim

    @property
    def score_scale(self) -> float:
        """Turns a query's product with a cached key into a base-2 logit."""
        return self.scale * (self.kv_scales[0] if self.kv_scales else 1.0) * math.log2(math.e)

    @property
    def value_scale(self) -> float:
        return self.kv_scales[1] if self.kv_scales else 1.0

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (2, self.kv_heads, self.page_size, self.head_dim)


class Attention(Kernel[AttentionSpec]):
    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None
        self.cache_dtype = FP8 if spec.kv_scales else target.dtype

    def __call__(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Activations:
        """Normalise and rotate, append to `cache` [pages, *page_shape], and attend causally.

        `qkv` is [tokens, spec.channels] and may be overwritten. Padding rows give zeros.
        """
        queries = self._append(qkv, cache, batch)
        output = torch.zeros_like(queries)
        for span in batch.spans():
            output[span.tokens] = self._attend(queries[span.tokens], *self._read(cache, batch, span))
        return self._finish(output.flatten(1), qkv)

    def append(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> None:
        """Only write the cache."""
        self._append(qkv, cache, batch)

    def _finish(self, output: Tensor, qkv: Tensor) -> Activations:
        if self.spec.gated:
            output = (output * qkv[:, self.spec.qkv_channels :].float().sigmoid()).to(output.dtype)
        return in_format(output, self.output_format)

    def _append(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        """Store the keys and values, and return the queries."""
        spec = self.spec
        heads = qkv[:, : spec.qkv_channels].unflatten(1, (-1, spec.head_dim))
        q, k, v = heads.split((spec.heads, spec.kv_heads, spec.kv_heads), dim=1)
        if spec.qk_norms:
            q, k = rms_norm(q, spec.qk_norms[0], spec.eps), rms_norm(k, spec.qk_norms[1], spec.eps)
        if spec.rope:
            q, k = spec.rope.rotate(q, batch.rope_positions), spec.rope.rotate(k, batch.rope_positions)
        if spec.kv_scales:
            k, v = (
                (x.float() / s).clamp(-FP8_MAX, FP8_MAX) for x, s in zip((k, v), spec.kv_scales, strict=True)
            )
        pages, offsets = batch.cache_rows // spec.page_size, batch.cache_rows % spec.page_size
        cache[pages, :, :, offsets] = torch.stack((k.to(cache.dtype), v.to(cache.dtype)), dim=1)
        return q.to(qkv.dtype)

    def _read(self, cache: Tensor, batch: PagedBatch, span: Span) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values, each [kv_heads, length, head_dim] in float32."""
        pages = batch.page_table[span.slot, : -(-span.length // self.spec.page_size)]
        keys, values = cache[pages].float().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : span.length]
        if scales := self.spec.kv_scales:
            return keys * scales[0], values * scales[1]
        return keys, values

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spec, length = self.spec, keys.shape[1]
        key_positions = torch.arange(length, device=keys.device)
        query_positions = key_positions[length - len(queries) :, None]
        outputs = []
        for q, positions in zip(
            queries.split(QUERIES_AT_ONCE), query_positions.split(QUERIES_AT_ONCE), strict=True
        ):
            hidden = key_positions > positions
            if spec.local_chunk:
                hidden |= key_positions < positions - positions % spec.local_chunk
            scores = (
                torch.einsum("thgd,hsd->hgts", q.float().unflatten(1, (spec.kv_heads, -1)), keys) * spec.scale
            )
            weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=-1).to(q.dtype).float()
            outputs.append(torch.einsum("hgts,hsd->thgd", weights, values).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)
