"""MLA on a GPU: MQA mode with absorbed weights for decodes, and MHA mode where that is less work."""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.formats.triton_latent_cache import format_refusal, powers_of_two
from moeserve_kernels.ops.attention.mla.gluon_attend import GLUON_ATTENDER, gluon_refusal
from moeserve_kernels.ops.attention.mla.gluon_prefill import GluonPrefill
from moeserve_kernels.ops.attention.mla.hopper_attend import HopperAttender
from moeserve_kernels.ops.attention.mla.keys import Keys, shared_plans
from moeserve_kernels.ops.attention.mla.reference import Mla, MlaSpec, RowLists
from moeserve_kernels.ops.attention.mla.triton_absorb import NewRows, append, append_and_absorb_q, project_v
from moeserve_kernels.ops.attention.mla.triton_attend import Attender, triton_attender
from moeserve_kernels.ops.attention.mla.triton_prefill import PrefillTiles, expanded_attention
from moeserve_kernels.ops.attention.mla.triton_widen import GRAPH_LIMIT, widen_keys, worth_widening
from moeserve_kernels.runtime.triton_launch import TritonKernel

# Up to this many tokens of chunks lose little in MQA mode, whose launches do not depend on the context.
SHORT_STEP = 256
# A graph of a longer step expands this many rows beyond its own tokens, whether they are there or not.
GRAPH_CACHED_TOKENS = 512


class TritonMla(TritonKernel[MlaSpec], Mla):
    def __init__(self, spec: MlaSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender: Attender | HopperAttender = triton_attender(spec.heads, target)
        self.prefill_tiles = PrefillTiles.best(target)
        self.absorbed_at_once = 1024  # tokens; it bounds the scratch memory
        self.has_mha_mode = not target.deterministic and not powers_of_two(spec.key_dim)
        if self.has_mha_mode and not spec.selected:
            self.graph_limit = GraphLimit(SHORT_STEP, GRAPH_CACHED_TOKENS)
        elif spec.selected and spec.kv_scale and not target.deterministic:
            self.graph_limit = GRAPH_LIMIT

    @classmethod
    def refusal(cls, spec: MlaSpec, target: Target) -> str | None:
        if spec.output_format and spec.value_dim % spec.output_format.group:
            return "needs whole groups of FP8 outputs in each head"
        if spec.key_dim % 16 or triton.next_power_of_2(spec.key_dim) > spec.key_dim + spec.value_dim:
            return "needs keys in whole runs of 16, and not much wider than the values"
        return (
            super().refusal(spec, target)
            or powers_of_two(spec.value_dim, spec.rank)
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
            keys = Keys(cache, *lists, plans=batch.plan(shared_plans, "top-k", spec.selected))
            if chunks and self._widens(chunks):
                own = slice(decoded, tokens)
                append(new.of_tokens(own), spec, self.target)
                wide = widen_keys(keys.of_tokens(own), batch, spec.page_size, self.target)
                self._absorbed(queries, new, range(decoded, tokens), wide, output)
                tokens = decoded
            self._absorbed(queries, new, range(tokens), keys, output)
            return output.rows
        if decodes := batch.decodes:
            keys = Keys(cache, batch.page_table, decodes.lengths, decodes.slots, decodes.width)
            self._absorbed(
                queries, new, range(decoded), replace(keys, plans=batch.plan(shared_plans, "decodes")), output
            )
        if chunks:
            keys = Keys(
                cache, batch.page_table, *batch.plan(_chunk_tokens), plans=batch.plan(shared_plans, "chunks")
            )
            self._absorbed(queries, new, range(decoded, tokens), keys, output)
        return output.rows

    def append(self, latents: Tensor, pages: Tensor, batch: PagedBatch) -> LatentCache:
        new = self._new_rows(latents, pages, batch)
        append(new, self.spec, self.target)
        return new.cache

    def _new_rows(self, latents: Tensor, pages: Tensor, batch: PagedBatch) -> NewRows:
        cache = LatentCache(pages, self.cache_format, self.spec.page_size)
        return NewRows(latents, batch.rope_positions, batch.cache_rows, cache, self.cache_scale)

    def _expands(self, chunks: Chunks) -> bool:
        """MHA mode makes each pair of query and key cheaper, but costs a GEMM for each cached key."""
        spec, tokens = self.spec, len(chunks.tokens)
        short = tokens <= min(SHORT_STEP, len(spec.rope.table) // 2)
        if short or not self.has_mha_mode or 0 < spec.selected < chunks.max_context:
            return False
        cached = chunks.total_context - tokens
        if cached <= max(tokens, GRAPH_CACHED_TOKENS):
            return True
        pairs = tokens * (cached + tokens / 2) / len(chunks.slots)
        width = spec.key_dim + spec.value_dim
        return cached * width * spec.rank <= pairs * max(2 * spec.rank - width, 0)

    def _widens(self, chunks: Chunks) -> bool:
        quantized = self.cache_format.body_type != "bfloat16"
        return quantized and worth_widening(chunks, chunks.total_context, self.target)

    def _absorbed(
        self, queries: Tensor, new: NewRows, tokens: range, keys: Keys, output: ActivationBuffer
    ) -> None:
        """Each group of tokens is appended only in its turn, since none sees a later one."""
        spec, target = self.spec, self.target
        for first in tokens[:: self.absorbed_at_once]:
            some = slice(first, min(first + self.absorbed_at_once, tokens.stop))
            absorbed = append_and_absorb_q(new.of_tokens(some), queries[some], spec, target)
            mixed = queries.new_empty(len(absorbed), spec.heads, spec.rank)
            totals = mixed.new_empty(len(mixed), spec.heads, dtype=torch.float32)
            scale = spec.scale * self.cache_scale
            self.attender(absorbed, keys, scale, mixed, totals, target, first_token=first - tokens.start)
            project_v(mixed, self.cache_scale, output, first, spec, target)


def _chunk_tokens(batch: PagedBatch) -> tuple[Tensor, Tensor]:
    """The context and the slot of each of the chunks' tokens."""
    chunks = batch.chunks
    assert chunks is not None
    slots = chunks.slots.repeat_interleave(chunks.starts.diff(), output_size=len(chunks.tokens))
    return batch.positions[chunks.tokens.start :] + 1, slots


class GluonMla(TritonMla):
    name = "gluon"

    def __init__(self, spec: MlaSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender = (
            HopperAttender([self.cache_format], spec.heads, target) if spec.selected else GLUON_ATTENDER
        )
        if GluonPrefill.fits(spec):
            self.prefill_tiles = GluonPrefill()

    @classmethod
    def refusal(cls, spec: MlaSpec, target: Target) -> str | None:
        formats = [spec.cache_format(target.dtype)]
        return super().refusal(spec, target) or gluon_refusal(formats, spec.rank, target)
