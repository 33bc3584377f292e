# mypy: allow-untyped-defs
"""Flash attention with no mask, for heads of 64 to 80 channels and up to 65,536 or so patches.

Qwen's heads have 72 channels, which torch's kernel pads to 96. Here a head is a tile of 64 and a tail of 16.
Tensor cores and the softmax's exponentials bound it about equally.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.attention.vision.reference import Patches, VisionAttention, VisionAttentionSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

MAIN, TAIL = tl.constexpr(64), tl.constexpr(16)
# With 128 registers, two CTAs share an SM, and one multiplies while the other takes exponentials.
TILES = {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3, "maxnreg": 128}


@triton.jit
def rotate_patches(
    qkv, phases, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, PDL: tl.constexpr
):
    """One program for each patch's queries and keys."""
    pdl_wait(PDL)
    patch, channel = tl.program_id(0).to(tl.int64), tl.arange(0, 2 * PAIRS)
    inside = channel < 2 * HEADS * DIM
    row = qkv + patch * (3 * HEADS * DIM) + channel
    a, b = tl.split(tl.load(row, inside, 0).to(tl.float32).reshape(PAIRS, 2))
    cos, sin = tl.split(tl.load(phases + patch * DIM + channel % DIM).reshape(PAIRS, 2))
    tl.store(row, tl.join(a * cos - b * sin, b * cos + a * sin).reshape(2 * PAIRS), inside)


@triton.jit
def _load_head(rows, live, DIM: tl.constexpr):
    main = tl.load(rows[:, None] + tl.arange(0, MAIN), live[:, None], 0)
    tail = main
    if DIM > MAIN:
        channel = MAIN + tl.arange(0, TAIL)
        tail = tl.load(rows[:, None] + channel, live[:, None] & (channel < DIM), 0)
    return main, tail


@triton.jit
def _attend_tile(
    query, query_tail, keys, live, peak, total, mixed, mixed_tail,
    WIDTH: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, IS_LAST: tl.constexpr,
):  # fmt: skip
    key, key_tail = _load_head(keys, live, DIM)
    scores = tl.dot(query, key.T)
    if DIM > MAIN:
        scores = tl.dot(query_tail, key_tail.T, scores)
    if IS_LAST:
        scores = tl.where(live, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    value, value_tail = _load_head(keys + WIDTH, live, DIM)
    weights = weights.to(value.dtype)
    mixed = tl.dot(weights, value, mixed * decay[:, None])
    if DIM > MAIN:
        mixed_tail = tl.dot(weights, value_tail, mixed_tail * decay[:, None])
    return new_peak, total, mixed, mixed_tail


@triton.jit(do_not_specialize=["patches", "first", "count"])
def attend_patches(
    qkv, output, patches, first, count, WIDTH: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    patch, head = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.program_id(1) * DIM
    live, places = patch < count, patch.to(tl.int64) * WIDTH
    query, query_tail = _load_head(qkv + head + 3 * (places + first * WIDTH), live, DIM)
    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed, mixed_tail = tl.zeros((QUERIES, MAIN), tl.float32), tl.zeros((QUERIES, TAIL), tl.float32)
    keys, key, whole_tiles = qkv + WIDTH + head, tl.arange(0, KEYS), (patches - 1) // KEYS
    for _ in range(whole_tiles):
        peak, total, mixed, mixed_tail = _attend_tile(
            query, query_tail, keys + key * (3 * WIDTH), tl.full((KEYS,), True, tl.int1),
            peak, total, mixed, mixed_tail, WIDTH, DIM, SCALE, False,
        )  # fmt: skip
        keys += KEYS * 3 * WIDTH
    peak, total, mixed, mixed_tail = _attend_tile(
        query, query_tail, keys + key * (3 * WIDTH), key < patches - whole_tiles * KEYS,
        peak, total, mixed, mixed_tail, WIDTH, DIM, SCALE, True,
    )  # fmt: skip
    rows = (output + head + places)[:, None]
    tl.store(rows + tl.arange(0, MAIN), mixed / total[:, None], live[:, None])
    if DIM > MAIN:
        channel = MAIN + tl.arange(0, TAIL)
        tl.store(rows + channel, mixed_tail / total[:, None], live[:, None] & (channel < DIM))


class TritonVisionAttention(TritonKernel[VisionAttentionSpec], VisionAttention):
    @classmethod
    def refusal(cls, spec: VisionAttentionSpec, target: Target) -> str | None:
        if reason := super().refusal(spec, target):
            return reason
        if target.capability != 90:
            return "its tiles are for Hopper"
        return None if spec.dim in (64, 72, 80) else "needs heads of 64, 72 or 80"

    def rotate(self, qkv: Tensor, phases: Tensor) -> Patches:
        heads, dim = self.spec.heads, self.spec.dim
        launch(
            rotate_patches, (len(phases),), self.target, qkv, torch.view_as_real(phases),
            HEADS=heads, DIM=dim, PAIRS=triton.next_power_of_2(heads * dim),
        )  # fmt: skip
        return Patches(qkv, len(phases))

    def __call__(self, patches: Patches, queries: range, output: Tensor) -> None:
        heads, dim = self.spec.heads, self.spec.dim
        launch(
            attend_patches, (triton.cdiv(len(queries), TILES["QUERIES"]), heads), self.target, patches.qkv,
            output, patches.total, queries.start, len(queries), WIDTH=heads * dim, DIM=dim,
            SCALE=math.log2(math.e) / math.sqrt(dim), **TILES,
        )  # fmt: skip
