"""Sliding-window attention on a GPU, with the RoPE on either side of it."""

from dataclasses import replace

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations, plain
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.ops.attention.mla.gluon_attend import GLUON_ATTENDER, gluon_refusal
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import Fusions, MqaDecode
from moeserve_kernels.ops.attention.mla.triton_attend import Attender, triton_attender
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

# With BF16 caches, more tokens than this are quicker on wgmma, despite the separate RoPE kernels.
FEW_TOKENS = 64


class TritonWindowAttention(TritonKernel[WindowAttentionSpec], WindowAttention):
    query_rope: TritonApplyRope
    output_rope: TritonApplyRope

    def __init__(self, spec: WindowAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.query_rope = TritonApplyRope(spec.query_rope, target)
        self.output_rope = TritonApplyRope(spec.output_rope, target)
        self.attender: Attender = triton_attender(spec.core.heads, target)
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
            rows = tuple(tensor[tokens] for tensor in output.tensors)
            if batch.chunks and tokens.start == batch.chunks.tokens.start and self._widens(batch.chunks):
                self._attend_many(
                    queries[tokens], self._widened(keys, batch), batch.rope_positions[tokens], rows
                )
            else:
                self._attend(queries[tokens], keys, batch.rope_positions[tokens], rows, early)
        return output.rows

    def _widens(self, chunks: Chunks) -> bool:
        page_rows = sum(rows for _, rows in self.spec.core.caches[:-1])
        rows = chunks.total_context * page_rows // self.spec.page_size
        return self.quantized and worth_widening(chunks, rows, self.target)

    def _widened(self, keys: Keys, batch: PagedBatch) -> Keys:
        if keys.extra_cache is None:  # with empty extra lists, it needs no compiled variant of its own
            window = widen_cache(keys.cache, None, self.target)
            return replace(keys, cache=window, extra_cache=window, extra_index=keys.index[:, :0])
        window = widen_cache(keys.extra_cache, None, self.target)
        return replace(widen_keys(keys, batch, self.spec.page_size, self.target), extra_cache=window)

    def _attend(
        self, queries: Tensor, keys: Keys, positions: Tensor, output: tuple[Tensor, ...], early: bool
    ) -> None:
        self._attend_many(queries, keys, positions, output)

    def _attend_many(
        self, queries: Tensor, keys: Keys, positions: Tensor, output: tuple[Tensor, ...]
    ) -> None:
        core = self.spec.core
        heads = plain(self.query_rope(queries, positions)).unflatten(1, (core.heads, -1))
        mixed, lses = torch.empty_like(heads), heads.new_empty(heads.shape[:2], dtype=torch.float32)
        self.attender(heads, keys, core.scale, mixed, lses, self.target, core.sinks)
        self.output_rope.into(output, mixed.flatten(1), positions)


class HopperWindowAttention(TritonWindowAttention):
    """One CUDA launch for decodes and short chunks, and Gluon's wgmma on BF16 rows for the rest."""

    name = "hopper"

    def __init__(self, spec: WindowAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender = GLUON_ATTENDER
        fusions = Fusions(spec.rope, spec.query_eps, self.output_rope.output_format)
        self.decode = MqaDecode(spec.core.formats, target, fusions)
        # wgmma pads the heads to 64.
        self.always_fused = target.deterministic or spec.core.heads <= 16

    @classmethod
    def refusal(cls, spec: WindowAttentionSpec, target: Target) -> str | None:
        core = spec.core
        if spec.rope.dims != 64 or not spec.rope.interleaved:
            return "needs RoPE on 32 adjacent pairs"
        if spec.output_format and spec.output_format.group != 128:
            return "needs FP8 outputs in groups of 128"
        return gluon_refusal(core.formats, core.value_dim, target) or super().refusal(spec, target)

    def _widens(self, chunks: Chunks) -> bool:
        return not self.always_fused and super()._widens(chunks)

    def _attend(
        self, queries: Tensor, keys: Keys, positions: Tensor, output: tuple[Tensor, ...], early: bool
    ) -> None:
        if not (self.always_fused or self.quantized or len(queries) <= FEW_TOKENS):
            self._attend_many(queries, keys, positions, output)
            return
        core = self.spec.core
        self.decode(
            queries.unflatten(1, (core.heads, -1)), keys, core.scale, output, sinks=core.sinks,
            rope_positions=positions, early=early,
        )  # fmt: skip

    def _attend_many(
        self, queries: Tensor, keys: Keys, positions: Tensor, output: tuple[Tensor, ...]
    ) -> None:
        """Tokens are too many here to gain much from split-KV, and without it Gluon too can fuse it all."""
        core, format = self.spec.core, self.output_rope.output_format
        heads = queries.unflatten(1, (core.heads, -1))
        results = (
            output[0].unflatten(1, (core.heads, -1)),
            heads.new_empty(heads.shape[:2], dtype=torch.float32),
        )
        self.attender.launch(
            self.attender.plan(heads, keys, 0, self.target, whole=True), heads, keys, core.scale, 2 * results,
            self.target, core.sinks, table=self.spec.rope.table, positions=positions, eps=self.spec.query_eps,
            output_scales=output[1] if format else None, POWER_OF_TWO=bool(format and format.power_of_two),
        )  # fmt: skip
