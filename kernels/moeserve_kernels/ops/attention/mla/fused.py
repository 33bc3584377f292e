"""Latent attention on a GPU: absorbed for decodes, and expanded for prompts where that is less work."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.formats.triton_latent_cache import format_refusal, powers_of_two
from moeserve_kernels.ops.attention.mla.gluon_attend import GLUON_ATTENDER, gluon_refusal
from moeserve_kernels.ops.attention.mla.gluon_prefill import GluonPrefill
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.reference import Mla, MlaSpec, RowLists
from moeserve_kernels.ops.attention.mla.triton_absorb import NewRows, append, append_and_absorb_q, project_v
from moeserve_kernels.ops.attention.mla.triton_attend import triton_attender
from moeserve_kernels.ops.attention.mla.triton_prefill import PrefillTiles, expanded_attention
from moeserve_kernels.runtime.triton_launch import TritonKernel

# Up to this many tokens of chunks lose little in MQA mode, whose launches do not depend on the context.
SHORT_STEP = 256
# A graph of a longer step expands this many rows beyond its own tokens, whether they are there or not.
GRAPH_CACHED_TOKENS = 512


class TritonMla(TritonKernel[MlaSpec], Mla):
    def __init__(self, spec: MlaSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender = triton_attender(spec.heads, target)
        self.prefill_tiles = PrefillTiles.best(target)
        self.absorbed_at_once = 1024  # tokens; it bounds the scratch memory
        if not (spec.selected or target.deterministic):
            self.graph_limit = GraphLimit(SHORT_STEP, GRAPH_CACHED_TOKENS)

    @classmethod
    def refusal(cls, spec: MlaSpec, target: Target) -> str | None:
        if spec.output_format and spec.value_dim % spec.output_format.group:
            return "needs whole groups of FP8 outputs in each head"
        return (
            super().refusal(spec, target)
            or powers_of_two(spec.key_dim, spec.value_dim, spec.rank)
            or format_refusal(spec.cache_format(target.dtype))
        )

    def __call__(
        self,
        queries: Tensor,
        latents: Tensor,
        pages: Tensor,
        batch: PagedBatch,
        lists: RowLists | None = None,
    ) -> Activations:
        spec, tokens = self.spec, len(queries)
        output = ActivationBuffer(
            (tokens, spec.heads * spec.value_dim), queries.device, self.output_format, False
        )
        new = self._new_rows(latents, pages, batch)
        cache, decoded, chunks = new.cache, batch.decodes.num_tokens if batch.decodes else 0, batch.chunks
        if chunks and self._expands(chunks):
            append(new.of_tokens(slice(decoded, tokens)), spec, self.target)
            tiles, scale = self.prefill_tiles, self.cache_scale
            expanded_attention(queries, cache, scale, batch, chunks, output, spec, tiles, self.target)
            tokens, chunks = decoded, None
        if lists:
            self._absorbed(queries, new, range(tokens), Keys(cache, *lists), output)
            return output.rows
        if decodes := batch.decodes:
            keys = Keys(cache, batch.page_table, decodes.lengths, decodes.slots, decodes.width)
            self._absorbed(queries, new, range(decoded), keys, output, plan_early=True)
        if chunks:
            slots = batch.plan(_chunk_slots)
            keys = Keys(cache, batch.page_table, batch.positions[decoded:] + 1, slots)
            self._absorbed(queries, new, range(decoded, tokens), keys, output)
        return output.rows

    def append(self, latents: Tensor, pages: Tensor, batch: PagedBatch) -> LatentCache:
        new = self._new_rows(latents, pages, batch)
        append(new, self.spec, self.target)
        return new.cache

    def _new_rows(self, latents: Tensor, pages: Tensor, batch: PagedBatch) -> NewRows:
        cache = LatentCache(pages, self.cache_format, self.spec.page_size)
        return NewRows(latents, batch.positions, batch.cache_rows, cache, self.cache_scale)

    def _expands(self, chunks: Chunks) -> bool:
        """MHA mode makes each pair of query and key cheaper, but costs a GEMM for each cached key."""
        spec, tokens = self.spec, len(chunks.tokens)
        short = tokens <= min(SHORT_STEP, len(spec.rope.table) // 2)
        if short or self.target.deterministic or 0 < spec.selected < chunks.max_context:
            return False
        cached = chunks.total_context - tokens
        if cached <= max(tokens, GRAPH_CACHED_TOKENS):
            return True
        pairs = tokens * (cached + tokens / 2) / len(chunks.slots)
        width = spec.key_dim + spec.value_dim
        return cached * width * spec.rank <= pairs * max(2 * spec.rank - width, 0)

    def _absorbed(
        self, queries: Tensor, new: NewRows, tokens: range, keys: Keys, output: ActivationBuffer,
        plan_early: bool = False,
    ) -> None:  # fmt: skip
        """Each group of tokens is appended only in its turn, since none sees a later one."""
        spec, target = self.spec, self.target
        for first in tokens[:: self.absorbed_at_once]:
            some = slice(first, min(first + self.absorbed_at_once, tokens.stop))
            start, mixed = first - tokens.start, queries.new_empty(some.stop - first, spec.heads, spec.rank)
            # Deterministic plans need so much room that the attender makes them for a few tokens at a time.
            planned = (
                None if target.deterministic else self.attender.plan(keys, start, mixed, target, plan_early)
            )
            absorbed = append_and_absorb_q(new.of_tokens(some), queries[some], spec, target)
            totals = mixed.new_empty(len(mixed), spec.heads, dtype=torch.float32)
            scale = spec.scale * self.cache_scale
            self.attender(absorbed, keys, scale, mixed, totals, target, first_token=start, planned=planned)
            project_v(mixed, self.cache_scale, output, first, spec, target)


def _chunk_slots(batch: PagedBatch) -> Tensor:
    """The slot of each of the chunks' tokens."""
    chunks = batch.chunks
    assert chunks is not None
    return chunks.slots.repeat_interleave(chunks.starts.diff(), output_size=len(chunks.tokens))


class GluonMla(TritonMla):
    name = "gluon"

    def __init__(self, spec: MlaSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender = GLUON_ATTENDER
        if GluonPrefill.fits(spec):
            self.prefill_tiles = GluonPrefill()

    @classmethod
    def refusal(cls, spec: MlaSpec, target: Target) -> str | None:
        formats = [spec.cache_format(target.dtype)]
        return super().refusal(spec, target) or gluon_refusal(formats, spec.rank, target)
