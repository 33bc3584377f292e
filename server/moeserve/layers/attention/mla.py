"""Multi-head latent attention with its projections and its cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool
from moeserve.layers.linear import linear
from moeserve.layers.norm import rms_norm
from moeserve.layers.side_stream import start_beside
from moeserve.parallel.mesh import Group
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.attention.mla import MLA, MlaSpec, RowLists

# The two inner norms use this, whatever the config gives the others.
LATENT_EPS = 1e-6
# More tokens than this fill the GPU, so a second stream gains nothing.
FEW_TOKENS = 256

T = TypeVar("T")


@dataclass(frozen=True)
class LatentHeads:
    count: int
    key_dim: int  # without the rotated channels
    value_dim: int
    query_rank: int | None  # None where queries come from one full-rank projection
    latent_rank: int


def local_count(total: int, things: str, group: Group) -> int:
    """This rank's equal share."""
    if total % group.size:
        sizes = ", ".join(str(n) for n in range(1, total + 1) if total % n == 0)
        raise StartupError(
            f"{total} {things} cannot be shared by {group.size} ranks: --tensor-parallel-size may be {sizes}."
        )
    return total // group.size


def beside(work: Callable[[], T], batch: Batch) -> tuple[T, Callable[[], object]]:
    """Runs `work`, on the side stream in a short graph. Gives its result, and a way to wait for it.

    Until that wait, only later work on the side stream may use the result.
    """
    device = batch.positions.device
    if device.type != "cuda" or not batch.fixed_shapes or len(batch.positions) > FEW_TOKENS:
        return work(), lambda: None
    return start_beside(work, device)


class LatentAttention:
    """Tensor-parallel ranks share out the heads, and each keeps the whole latent cache."""

    def __init__(
        self,
        build: Builder,
        hidden_size: int,
        heads: LatentHeads,
        rope: Rope,
        scale: float,
        selected: int = 0,
        index_weights: tuple[Weight, Weight] | None = None,
    ) -> None:
        """An indexer's projections of keys and of queries join the GEMMs that have the same inputs."""
        self.group = build.meshes.tensor
        count = local_count(heads.count, "attention heads", self.group)
        self._build_inputs(build, hidden_size, heads, rope.dims, index_weights)
        values = self.group.shard(heads.count, heads.value_dim)
        self.o_proj = linear(
            build, build.weight("o_proj", hidden_size, heads.count * heads.value_dim, columns=values)
        )
        width = heads.key_dim + heads.value_dim
        kv_b_proj = build.weight(
            "kv_b_proj", heads.count * width, heads.latent_rank, rows=self.group.shard(heads.count, width)
        )
        kv_scale, _ = build.source.kv_scales(build.path)
        spec = MlaSpec(
            expansion=kv_b_proj.dequantize().to(build.target.dtype).unflatten(0, (count, width)),
            key_dim=heads.key_dim,
            rope=rope,
            latent_norm=build.tensor("kv_a_layernorm.weight", heads.latent_rank),
            eps=LATENT_EPS,
            scale=scale,
            page_size=build.page_size,
            kv_scale=kv_scale if build.fp8_cache else None,
            selected=selected,
            output_format=self.o_proj.input_format,
        )
        self.attend = build.kernel(MLA, spec)
        page_bytes = self.attend.cache_format.page_bytes(build.page_size)
        self.cache = build.declare(
            PagedPool(build.name("latent"), (page_bytes,), torch.uint8, selected or None)
        )
        self.input_format = self.in_proj.input_format

    def _build_inputs(
        self, build: Builder, hidden_size: int, heads: LatentHeads, rope_dims: int,
        index_weights: tuple[Weight, Weight] | None,
    ) -> None:  # fmt: skip
        """One GEMM gives the query or its latent, any index key, and the latent of the keys and values."""
        index_key, index_queries = ([index_weights[0]], [index_weights[1]]) if index_weights else ([], [])
        width, rank = heads.key_dim + rope_dims, heads.query_rank
        share = self.group.shard(heads.count, width)
        self.q_norm: Callable[[Tensor], Activations] = _unchanged
        self.q_b_proj: Callable[..., Tensor] = _unchanged
        if rank is None:
            first = build.weight("q_proj", heads.count * width, hidden_size, rows=share)
        else:
            first = build.weight("q_a_proj", rank, hidden_size)
            queries = build.weight("q_b_proj", heads.count * width, rank, rows=share)
            self.q_b_proj = up = linear(build, queries, *index_queries)
            self.q_norm = rms_norm(build / "q_a_layernorm", rank, LATENT_EPS, up.input_format)
        # The latent goes last, since its rows may end in a partial block of scales.
        parts = (
            first,
            *index_key,
            build.weight("kv_a_proj_with_mqa", heads.latent_rank + rope_dims, hidden_size),
        )
        self.widths = [part.shape[0] for part in parts]
        self.in_proj = linear(build, *parts)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        query_latent, latent = self.project(x)
        return self.output(self.q_b_proj(self.q_norm(query_latent)), latent, batch)

    def project(self, x: Activations) -> Sequence[Tensor]:
        return self.in_proj(x).split_with_sizes(self.widths, dim=1)

    def output(self, queries: Tensor, latent: Tensor, batch: Batch, lists: RowLists | None = None) -> Tensor:
        return self.o_proj(self.attend(queries, latent, batch.caches[self.cache], batch, lists))

    def fill(self, x: Activations, batch: Batch) -> None:
        """Only write the cache, for a layer whose output nobody needs."""
        self.attend.append(self.project(x)[-1], batch.caches[self.cache], batch)


def _unchanged(x: Tensor) -> Tensor:
    return x
