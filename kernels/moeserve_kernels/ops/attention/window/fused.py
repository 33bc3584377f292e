"""Sliding-window attention on a GPU, with the RoPE on either side of it."""

from dataclasses import replace

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations, plain
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import Fusions, MqaDecode, MqaWgmma, wgmma_refusal
from moeserve_kernels.ops.attention.mla.triton_attend import triton_attender
from moeserve_kernels.ops.attention.mla.triton_widen import (
    GRAPH_LIMIT,
    widen_cache,
    widen_keys,
    worth_widening,
)
from moeserve_kernels.ops.attention.rotary.triton_rotary import TritonApplyRope
from moeserve_kernels.ops.attention.sparse_mla.fused import TritonSparseAttention
from moeserve_kernels.ops.attention.window.reference import (
    WindowAttention,
    WindowAttentionSpec,
    WindowCaches,
    WindowPlan,
)
from moeserve_kernels.runtime.triton_launch import TritonKernel


class TritonWindowAttention(TritonKernel[WindowAttentionSpec], WindowAttention):
    query_rope: TritonApplyRope
    output_rope: TritonApplyRope

    def __init__(self, spec: WindowAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.query_rope = TritonApplyRope(spec.query_rope, target)
        self.output_rope = TritonApplyRope(spec.output_rope, target)
        self.quantized = spec.core.formats[0].body_type != "bfloat16"
        if self.quantized and not target.deterministic:
            self.graph_limit = GRAPH_LIMIT

    @classmethod
    def refusal(cls, spec: WindowAttentionSpec, target: Target) -> str | None:
        return TritonSparseAttention.refusal(spec.core, target) or TritonApplyRope.refusal(
            spec.output_rope, target
        )

    def __call__(
        self, queries: Tensor, caches: WindowCaches, plan: WindowPlan, entries: Keys | None,
        batch: PagedBatch, early: bool = False,
    ) -> Activations:  # fmt: skip
        output = ActivationBuffer(
            (len(queries), queries.shape[1]), queries.device, self.output_rope.output_format, False
        )
        for tokens, keys in self.parts(caches, plan, entries, batch):
            chunks, rows = batch.chunks, tuple(tensor[tokens] for tensor in output.tensors)
            if chunks and tokens.start == chunks.tokens.start and self._widens(chunks):
                keys, early = self._widened(keys, batch), False
            self._attend(queries[tokens], keys, batch.rope_positions[tokens], rows, early)
        return output.rows

    def _widens(self, chunks: Chunks) -> bool:
        page_rows = sum(rows for _, rows in self.spec.core.caches[:-1])
        rows = chunks.total_context * page_rows // self.spec.page_size
        return self.quantized and worth_widening(chunks, rows, self.target)

    def _widened(self, keys: Keys, batch: PagedBatch) -> Keys:
        if keys.extra_cache is None:
            return replace(keys, cache=widen_cache(keys.cache, None, self.target))
        window = widen_cache(keys.extra_cache, None, self.target)
        return replace(widen_keys(keys, batch, self.spec.page_size, self.target), extra_cache=window)

    def _attend(
        self, queries: Tensor, keys: Keys, positions: Tensor, output: tuple[Tensor, ...], early: bool
    ) -> None:
        core = self.spec.core
        heads = plain(self.query_rope(queries, positions)).unflatten(1, (core.heads, -1))
        mixed, lses = torch.empty_like(heads), heads.new_empty(heads.shape[:2], dtype=torch.float32)
        triton_attender(core.heads, self.target)(
            heads, keys, core.scale, mixed, lses, self.target, core.sinks
        )
        self.output_rope.into(output, mixed.flatten(1), positions)


class HopperWindowAttention(TritonWindowAttention):
    """One CUDA launch for a step's decodes, and one for its chunks."""

    name = "hopper"

    def __init__(self, spec: WindowAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        formats, heads = spec.core.formats, spec.core.heads
        fusions = Fusions(spec.rope, spec.query_eps, self.output_rope.output_format)
        self.decode = MqaDecode(formats, heads, target, fusions)
        self.wgmma = MqaWgmma(formats, heads, target, fusions)
        self.wide = MqaWgmma([plain_format(torch.bfloat16, spec.core.value_dim)], heads, target, fusions)

    @classmethod
    def refusal(cls, spec: WindowAttentionSpec, target: Target) -> str | None:
        if spec.rope.dims != 64 or not spec.rope.interleaved:
            return "needs RoPE on 32 adjacent pairs"
        if spec.core.value_dim != 512:
            return "needs heads of 512 channels"
        if spec.output_format and spec.output_format.group != 128:
            return "needs FP8 outputs in groups of 128"
        return wgmma_refusal(spec.core.formats, target) or super().refusal(spec, target)

    def _kernel(self, tokens: int, keys: Keys) -> MqaDecode:
        if keys.cache.format != self.spec.core.formats[0]:
            return self.wide
        # While clusters of four fit, the tokens are too few to repay wgmma's longer start.
        return self.decode if self.decode.splits(tokens) >= 4 else self.wgmma

    def _attend(
        self, queries: Tensor, keys: Keys, positions: Tensor, output: tuple[Tensor, ...], early: bool
    ) -> None:
        core = self.spec.core
        self._kernel(len(queries), keys)(
            queries.unflatten(1, (core.heads, -1)), keys, core.scale, output, sinks=core.sinks,
            rope_positions=positions, early=early,
        )  # fmt: skip
