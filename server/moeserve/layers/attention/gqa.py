"""Grouped-query attention with its projections and its cache."""

from dataclasses import dataclass

from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool
from moeserve.layers.linear import linear
from moeserve.layers.residual.prenorm import NormReader
from moeserve.parallel.mesh import Group
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.gqa import ATTENTION, AttentionSpec
from moeserve_kernels.ops.residual.norm import PendingNorm


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int

    def shares(self, group: Group) -> tuple[slice, slice]:
        """This rank's query and key channels. With more ranks than key heads, ranks hold copies."""
        sizes = [n for n in range(1, self.queries + 1) if self._splits(n)]
        if group.size not in sizes:
            raise StartupError(
                f"{self.queries} query heads and {self.keys} key heads cannot split over {group.size} ranks: "
                f"--tensor-parallel-size may be {', '.join(map(str, sizes))}."
            )
        first_key = self.keys * group.rank // group.size
        last_key = first_key + max(self.keys // group.size, 1)
        return group.shard(self.queries, self.dim), slice(first_key * self.dim, last_key * self.dim)

    def _splits(self, ranks: int) -> bool:
        return self.queries % ranks == 0 and (self.keys % ranks == 0 or ranks % self.keys == 0)


class GroupedQueryAttention(NormReader):
    def __init__(
        self,
        build: Builder,
        hidden_size: int,
        heads: Heads,
        rope: Rope | None,
        scale: float | None = None,
        qk_norms: tuple[Tensor, Tensor] | None = None,
        eps: float = 1e-6,
        local_chunk: int | None = None,
    ) -> None:
        self.group = build.meshes.tensor
        queries, keys = heads.shares(self.group)
        self.qkv_proj = linear(
            build,
            build.weight("q_proj", heads.queries * heads.dim, hidden_size, rows=queries),
            build.weight("k_proj", heads.keys * heads.dim, hidden_size, rows=keys),
            build.weight("v_proj", heads.keys * heads.dim, hidden_size, rows=keys),
            follows_norm=True,
        )
        self.o_proj = linear(
            build, build.weight("o_proj", hidden_size, heads.queries * heads.dim, columns=queries)
        )
        kv_scales = build.source.kv_scales(build.path)
        spec = AttentionSpec(
            heads=(queries.stop - queries.start) // heads.dim,
            kv_heads=(keys.stop - keys.start) // heads.dim,
            head_dim=heads.dim,
            scale=scale or heads.dim**-0.5,
            page_size=build.page_size,
            rope=rope,
            qk_norms=qk_norms,
            eps=eps,
            kv_scales=kv_scales if build.fp8_cache else None,
            local_chunk=local_chunk,
            output_format=self.o_proj.input_format,
        )
        self.attend = build.kernel(ATTENTION, spec)
        own = range(keys.start // heads.dim, keys.stop // heads.dim)
        pool = PagedPool(build.name("kv"), spec.page_shape, self.attend.cache_dtype, local_chunk, own)
        self.cache = build.declare(pool)
        self.input_format = self.qkv_proj.input_format

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.from_qkv(self.qkv_proj(x), batch)

    def fuses_norm(self, batch: Batch) -> bool:
        return 0 < len(batch.positions) <= self.qkv_proj.fused_norm_tokens

    def after_norm(self, pending: PendingNorm, batch: Batch) -> Tensor:
        return self.from_qkv(self.qkv_proj.after_norm(pending), batch)

    def from_qkv(self, qkv: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self.attend(qkv, batch.caches[self.cache], batch))
