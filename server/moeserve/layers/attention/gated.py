"""Attention whose output passes a sigmoid gate."""

from torch import Tensor

from moeserve.layers.attention.gqa import Heads
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool
from moeserve.layers.deinterleave import deinterleave
from moeserve.layers.linear import linear
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.gqa import ATTENTION, AttentionSpec


class GatedProjections:
    """What a gated attention layer is built from. `q_proj` holds each head's query and then its gate."""

    def __init__(self, build: Builder, hidden_size: int, heads: Heads, rope: Rope, eps: float) -> None:
        group, dim = build.meshes.tensor, heads.dim
        queries, keys = heads.shares(group)
        rows = group.shard(heads.queries, 2 * dim)
        q, gates = deinterleave(
            build.weight("q_proj", 2 * heads.queries * dim, hidden_size, rows), (dim, dim)
        )
        k, v = (build.weight(name, heads.keys * dim, hidden_size, keys) for name in ("k_proj", "v_proj"))
        self.qkvg = q, k, v, gates
        self.o_proj = linear(build, build.weight("o_proj", hidden_size, heads.queries * dim, columns=queries))
        norms = 1 + build.tensor("q_norm.weight", dim), 1 + build.tensor("k_norm.weight", dim)
        scales = build.source.kv_scales(build.path) if build.fp8_cache else None
        self.spec = AttentionSpec(
            q.shape[0] // dim, k.shape[0] // dim, dim, dim**-0.5, build.page_size, rope, norms, eps, scales,
            output_format=self.o_proj.input_format, gated=True,
        )  # fmt: skip


class GatedAttention:
    def __init__(self, build: Builder, projections: GatedProjections) -> None:
        self.qkvg_proj, self.o_proj = linear(build, *projections.qkvg), projections.o_proj
        self.input_format = self.qkvg_proj.input_format
        self.attend = build.kernel(ATTENTION, projections.spec)
        pool = PagedPool(build.name("kv"), projections.spec.page_shape, self.attend.cache_dtype)
        self.cache = build.declare(pool)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.o_proj(self.attend(self.qkvg_proj(x), batch.caches[self.cache], batch))

    def fill(self, x: Activations, batch: Batch) -> None:
        """Only write the cache, for a layer whose output nobody needs."""
        self.attend.append(self.qkvg_proj(x), batch.caches[self.cache], batch)
