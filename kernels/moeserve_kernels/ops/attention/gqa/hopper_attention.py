# mypy: allow-untyped-defs
"""Launches the CUDA attention kernels on Hopper. Decodes that theirs does not cover go through Triton's."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations, Fp8Format
from moeserve_kernels.formats.paging import Decodes, PagedBatch
from moeserve_kernels.ops.attention.gqa.cascade import MOST_SEQUENCES, plan_cascade
from moeserve_kernels.ops.attention.gqa.reference import AttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_attention import (
    AttentionTile,
    HeadRuns,
    StepTensors,
    TritonAttention,
)
from moeserve_kernels.runtime.cuda.launch import (
    SHARED_GRAIN,
    CudaKernel,
    float_bits,
    hopper_refusal,
    shared_bytes_each,
    shared_kernel,
)
from moeserve_kernels.runtime.cuda.tensor_map import TensorMap
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

PREFILL_ROWS, DECODE_ROWS = 128, 8
PART_BYTES, SEGMENT_BYTES = 4288, 48
# Up to this many decode tokens, one CTA on an SM is quicker than two, and prefixes are not looked for.
FEW_DECODES = 8


def _constants(spec: AttentionSpec, output_format: Fp8Format | None) -> dict[str, int]:
    return {
        "HEADS": spec.heads,
        "KV_HEADS": spec.kv_heads,
        "DIM": spec.head_dim,
        "PAGE": spec.page_size,
        "FP8_CACHE": spec.kv_scales is not None,
        "GATED": spec.gated,
        "FP8_OUTPUT": output_format is not None,
        "POWER_OF_TWO": bool(output_format and output_format.power_of_two),
    }


def _cache_rows(cache: Tensor, spec: AttentionSpec, keys: int) -> TensorMap:
    """In boxes of up to `keys`. Rows under 128 bytes are never read this way, but need a valid map."""
    return TensorMap(cache.view(-1, max(spec.head_dim, 128 // cache.itemsize)), min(spec.page_size, keys))


class HopperPrefill:
    """hopper_prefill.cu, for dense attention or over the unions of block lists."""

    def __init__(
        self, spec: AttentionSpec, output_format: Fp8Format | None, target: Target, sparse: bool = False
    ) -> None:
        self._spec, self._num_sms = spec, target.num_sms
        self._keys = 64 if spec.head_dim > 128 else 128  # of a tile
        self._tickets = torch.zeros(1, dtype=torch.int32, device=target.device)
        self._kernel = shared_kernel(
            "ops/attention/gqa/hopper_prefill.cu", **_constants(spec, output_format), KEYS=self._keys,
            SPARSE=sparse, THREADS=384, SHARED_BYTES=target.shared_memory,
        )  # fmt: skip
        self._scales = float_bits(spec.score_scale), float_bits(spec.value_scale)

    def __call__(
        self, step: StepTensors, runs: HeadRuns, unions: tuple[Tensor, Tensor, Tensor, int] | None = None
    ) -> None:
        spec, output = self._spec, step.output
        blocks = runs.blocks(spec.sharing, PREFILL_ROWS)
        self._kernel(
            (min(blocks * spec.kv_heads, self._num_sms), 1), step.queries, step.cache,
            _cache_rows(step.cache, spec, self._keys), step.table, step.table.stride(0),
            *runs.arguments, blocks, self._tickets, *(unions or (None,) * 4), *step.gate_arguments,
            *self._scales, output.tensors[0], output.scales,
        )  # fmt: skip


def _schedule(
    batch: PagedBatch, scheduler: CudaKernel, ctas: int, segments: int, page_size: int, members: int,
    drafts: bool, target: Target,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Each CTA's segments, and the plan of cascade attention if there may be any."""
    decodes, table = batch.decodes, batch.page_table
    assert decodes is not None
    cascading = FEW_DECODES < decodes.num_tokens <= MOST_SEQUENCES
    plan = plan_cascade(batch, page_size, members, drafts, target) if cascading else None
    schedule = table.new_empty(ctas + (1 + cascading) * segments, SEGMENT_BYTES // 4)
    scheduler(
        (ctas, 1), decodes.lengths, decodes.slots, len(decodes.slots), decodes.width,
        table.stride(0), plan, schedule,
    )  # fmt: skip
    launch(_fence, (1,), target, num_warps=1)
    return schedule, plan


@triton.jit
def _fence(PDL: tl.constexpr):
    """Makes the schedule two kernels old, so that the decode kernel may read it before its own wait."""
    pdl_wait(PDL)


class HopperAttention(TritonAttention):
    name = "hopper"

    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        if self.output_format and self.output_format.group != 128:
            self.output_format = None
        self._prefill = HopperPrefill(spec, self.output_format, target)
        rotary = spec.rope.dims if spec.rope else 0
        # Of a group that shares a prefix. Eight fill a wgmma, for which the other formats leave no room.
        self._members = 8 if spec.head_dim == 128 and not spec.kv_scales else 4
        kernel = partial(
            shared_kernel,
            **_constants(spec, self.output_format),
            MEMBERS=self._members,
            PART_BYTES=PART_BYTES,
            SEGMENT_BYTES=SEGMENT_BYTES,
        )
        self._box = min(spec.page_size, 32)  # keys that the decode kernel copies at a time
        decode = partial(
            kernel, "ops/attention/gqa/hopper_decode.cu", ROTARY=rotary, NORMED=spec.qk_norms is not None,
            EPS=float(spec.eps), BOX=self._box, THREADS=160,
        )  # fmt: skip
        half = shared_bytes_each(target.shared_memory, 2)
        # By CTAs on an SM. Taking just over half of its shared memory keeps lone CTAs from pairing up on one.
        self._decode_kernels = {
            1: decode(CASCADE=False, SHARED_BYTES=half + SHARED_GRAIN),
            2: decode(CASCADE=True, SHARED_BYTES=half),
        }
        self._merge = kernel("ops/attention/gqa/hopper_merge.cu", THREADS=128, SHARED_BYTES=0)
        self._scheduler = kernel("ops/attention/gqa/hopper_schedule.cu", THREADS=32, SHARED_BYTES=0)
        k_scale, v_scale = spec.kv_scales or (1.0, 1.0)
        self._value_scale = float_bits(v_scale)
        self._factors = float_bits(spec.score_scale), float_bits(1 / k_scale), float_bits(1 / v_scale)
        plain_rope = not (spec.rope and spec.rope.interleaved) and rotary % 16 == 0 and rotary <= 128
        # It reads the cache again for each eight query heads, which wide heads cannot afford.
        fits = spec.head_dim == 128 or (spec.head_dim == 256 and spec.sharing <= DECODE_ROWS)
        self._fuses_decode = fits and plain_rope and not target.deterministic

    @classmethod
    def refusal(cls, spec: AttentionSpec, target: Target) -> str | None:
        if reason := hopper_refusal(target):
            return reason
        if spec.local_chunk:
            return "needs full attention"
        if spec.head_dim < 64 or spec.page_size < 16:
            return "needs heads of at least 64 channels and pages of at least 16 tokens"
        return super().refusal(spec, target)

    def __call__(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Activations:
        if not (self._fuses_decode and batch.decodes):
            return super().__call__(qkv, cache, batch)
        output = self._new_output(qkv)
        self._fused_decode(qkv, cache, batch, batch.decodes, output)
        if batch.chunks:
            step = self._begin(qkv, cache, batch, output, batch.decodes.num_tokens)
            self._prefill(step, HeadRuns(batch.chunks))
        return output.rows

    def _fused_decode(
        self, qkv: Tensor, cache: Tensor, batch: PagedBatch, decodes: Decodes, output: ActivationBuffer
    ) -> None:
        spec, sequences, table = self.spec, len(decodes.slots), batch.page_table
        resident = 1 if decodes.num_tokens <= FEW_DECODES else 2
        drafts = decodes.width > 1 and decodes.width * spec.sharing > DECODE_ROWS  # as segments.cuh decides
        ctas, halves = resident * self.target.num_sms, spec.head_dim // 128
        segments = sequences * spec.kv_heads * triton.cdiv(decodes.width * spec.sharing, DECODE_ROWS)
        parts = qkv.new_empty(segments + ctas, halves * PART_BYTES, dtype=torch.uint8)
        schedule, plan = batch.plan(
            _schedule, self._scheduler, ctas, segments, spec.page_size, self._members, drafts, self.target
        )
        cascade: tuple[Tensor | None, ...] = (None,) * 3
        if plan is not None:
            cascade = plan, parts.new_empty(self._members, *parts.shape), plan.new_empty(segments, 2)
        step = (
            schedule, sequences, decodes.width, qkv, qkv.stride(0), parts, *cascade, self._value_scale,
            output.tensors[0], output.scales,
        )  # fmt: skip
        self._decode_kernels[resident](
            (ctas, 1), *step, cache, _cache_rows(cache, spec, self._box), table, batch.rope_positions,
            spec.rope.table if spec.rope else None, self._norms, *self._factors,
        )  # fmt: skip
        self._merge((ctas, halves), *step)

    def _attend_runs(self, step: StepTensors, runs: HeadRuns, tile: AttentionTile) -> None:
        self._prefill(step, runs)
