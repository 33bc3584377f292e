# mypy: allow-untyped-defs
"""The recurrent form of the gated delta net in Triton, fused with its convolution and gated RMSNorm.

A program keeps one head's FP32 matrix, of up to 128 x 128, in registers and takes one token at a time.
Reading and writing that matrix bounds a decode.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.paging import Chunks, Decodes, PagedBatch
from moeserve_kernels.ops.gated_delta_net import reference
from moeserve_kernels.ops.gated_delta_net.reference import DeltaNet, DeltaNetSpec
from moeserve_kernels.ops.gated_delta_net.triton_parts import (
    convolved,
    decay_and_strength,
    output_gains,
    store_normed,
    unit_length,
)
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

NOTE_TAIL = tl.constexpr(reference.NOTE_TAIL)
TAIL_COLUMNS = 1024

Saved = tuple[Tensor, Tensor]  # the snapshots, and the chunks' cuts


def cuts_of(batch: PagedBatch) -> Tensor:
    """Zeros stand for no cuts, which saves compiling each kernel twice."""
    chunks = batch.chunks
    assert chunks is not None
    return chunks.slots.new_zeros(len(chunks.slots), 2) if chunks.cuts is None else chunks.cuts


class RecurrentDeltaNet(TritonKernel[DeltaNetSpec], DeltaNet):
    """Prompts and decodes share one compiled kernel, so a token's result is the same in any chunking."""

    name = "stepwise"

    def __init__(self, spec: DeltaNetSpec, target: Target) -> None:
        super().__init__(spec, target)
        if self.output_format and spec.value_dim % self.output_format.group:
            self.output_format = None  # a group would span heads, so the next GEMM quantises instead
        self.heads = {"KEY_HEADS": spec.key_heads, "HEADS": spec.heads, "DIM": spec.key_dim}
        self.layout = self.heads | {"RING": spec.shapes[1][0], "SLOT": spec.slot_size}

    @classmethod
    def refusal(cls, spec: DeltaNetSpec, target: Target) -> str | None:
        if spec.key_dim != spec.value_dim or spec.key_dim not in (32, 64, 128):
            return "needs keys and values that both have 32, 64 or 128 channels"
        return super().refusal(spec, target)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, batch: PagedBatch, snapshots: Tensor | None = None
    ) -> Activations:
        spec = self.spec
        shape = len(qkvz), spec.heads * spec.value_dim
        output = ActivationBuffer(shape, qkvz.device, self.output_format, keep_plain=False)
        if decodes := batch.decodes:
            self._step_through(qkvz, ba, pool, decodes, (pool, decodes.slots), output)
        if chunks := batch.chunks:
            saved = pool if snapshots is None else snapshots, batch.plan(cuts_of)
            self._prefill(qkvz, ba, pool, batch, saved, output)
            # Only now may the rings' old rows go.
            grid = len(chunks.slots), self.layout["RING"], triton.cdiv(spec.taps.shape[1], TAIL_COLUMNS)
            launch(
                _keep_tail, grid, self.target, qkvz, qkvz.stride(0), pool, *saved, chunks.slots,
                chunks.lengths, chunks.starts, **self.layout, BLOCK=TAIL_COLUMNS,
            )  # fmt: skip
        return output.rows

    def _prefill(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, batch: PagedBatch, saved: Saved,
        output: ActivationBuffer,
    ) -> None:  # fmt: skip
        assert batch.chunks is not None
        self._step_through(qkvz, ba, pool, batch.chunks, saved, output)

    def _step_through(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, runs: Chunks | Decodes, saved: Saved,
        output: ActivationBuffer,
    ) -> None:  # fmt: skip
        spec = self.spec
        starts, width = (runs.starts, 0) if isinstance(runs, Chunks) else (runs.slots, runs.width)
        launch(
            _steps, (len(runs.slots) * spec.heads,), self.target,
            qkvz, qkvz.stride(0), ba, ba.stride(0), pool, *saved, runs.slots, runs.lengths, starts, width,
            spec.taps, spec.rates, spec.biases, spec.norm, spec.eps, output.tensors, **self.layout,
            TAPS=len(spec.taps), DRAFTS=spec.drafts, SILU=spec.gate == "silu", **output.constants,
            num_warps=max(spec.key_dim // 16, 4), num_stages=1,
            maxnreg=128,  # so that two programs fit an SM, and one computes while the other loads
        )  # fmt: skip


@triton.jit
def _updated(matrix, k, correction):
    return tl.fma(
        k[:, None].broadcast_to(matrix.shape), correction[None, :].broadcast_to(matrix.shape), matrix
    )


@triton.jit
def _accept(matrix, notes, position, DIM: tl.constexpr, DRAFTS: tl.constexpr):
    """Apply the notes of the drafts that were accepted, and strike out all of them."""
    columns = tl.arange(0, DIM)
    for draft in range(DRAFTS):
        note = notes + draft * (2 * DIM + NOTE_TAIL)
        noted_at = tl.load(note + 2 * DIM + 1)
        if (noted_at > 0) & (noted_at < position):
            decayed = matrix * tl.load(note + 2 * DIM)
            matrix = _updated(decayed, tl.load(note + columns), tl.load(note + DIM + columns))
    tl.debug_barrier()  # every thread has read them
    for draft in range(DRAFTS):
        tl.store(notes + draft * (2 * DIM + NOTE_TAIL) + 2 * DIM + 1, 0.0)
    return matrix


@triton.jit
def _inputs(
    rows, stride, ba, ring, taps, rates, biases, step, position, head, real, decoding,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, RING: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """A token's query, key and value as rows of one tile, then its decay and strength.

    `rows` is the run's first. Idle rows give the tile the matrix's register layout.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    part, step = tl.arange(0, 8)[:, None], tl.cast(step, tl.int64)
    channels = tl.where(part < 2, part * KEY_HEADS + head // SHARING, 2 * KEY_HEADS + head) * DIM
    channels += tl.arange(0, DIM)[None, :]
    live = ((part < 3) & real).broadcast_to(8, DIM)
    keeps = live & decoding & ((part == 2) | (head % SHARING == 0))
    raw = tl.load(rows + step * stride + channels, keeps, 0.0).to(tl.float32)
    mixed = convolved(rows, stride, ring, taps, step, position, channels, live, CHANNELS, TAPS, RING)
    log_decay, strength = decay_and_strength(ba, rates, biases, head, real, HEADS)
    tl.store(ring + tl.maximum(position + step, 0) % RING * CHANNELS + channels, raw, keeps)
    return mixed, tl.exp(log_decay), strength


@triton.jit(do_not_specialize=["ba_stride", "cuts", "slots", "lengths", "starts", "width"])
def _steps(
    qkvz, stride, ba, ba_stride, pool, snapshots, cuts, slots, lengths, starts, width, taps, rates, biases,
    norm, eps, output, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, RING: tl.constexpr,
    SLOT: tl.constexpr, TAPS: tl.constexpr, DRAFTS: tl.constexpr, SILU: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Runs decodes of `width` tokens, or with a width of 0 the chunks that `starts` bounds."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    slot, decoding = tl.load(slots + sequence), width > 0
    first = sequence * width + tl.load(starts + sequence, width == 0, 0)
    count = tl.where(decoding, width, tl.load(starts + sequence + 1, width == 0, 0) - first)
    certain, position = tl.where(decoding, 1, count), tl.load(lengths + sequence) - count

    columns, state, real = tl.arange(0, DIM), pool + slot.to(tl.int64) * SLOT, slot != 0
    cells = head * DIM * DIM + columns[:, None] * DIM + columns[None, :]
    cut = tl.load(cuts + 2 * sequence + 1, width == 0, 0)
    ring = state + HEADS * DIM * DIM
    notes = ring + RING * CHANNELS + head * DRAFTS * (2 * DIM + NOTE_TAIL)
    first_row, ba = qkvz + first.to(tl.int64) * stride, ba + first.to(tl.int64) * ba_stride
    part = tl.arange(0, 8)[:, None]
    pdl_wait(PDL)
    if count == 0:
        return
    # Before the matrix, which leaves too few registers for these loads to be in flight together.
    mixed, decay, strength = _inputs(
        first_row, stride, ba, ring, taps, rates, biases, 0, position, head, real, decoding, KEY_HEADS, HEADS,
        DIM, RING, TAPS,
    )  # fmt: skip
    matrix = tl.load(state + cells, real, 0.0)
    if DRAFTS:
        matrix = _accept(matrix, notes, tl.where(real, position, 0), DIM, DRAFTS)

    for step in range(count):
        rows = first.to(tl.int64) + step + tl.arange(0, 1)
        gains = output_gains(qkvz + CHANNELS, stride, norm, rows, rows >= 0, head, DIM, SILU)
        mixed = tl.where(part < 2, unit_length(mixed), mixed)
        q = tl.sum(tl.where(part == 0, mixed, 0.0), axis=0)
        k = tl.sum(tl.where(part == 1, mixed, 0.0), axis=0)
        v = tl.sum(tl.where(part == 2, mixed, 0.0), axis=0)

        matrix *= decay
        correction = strength * (v - tl.sum(matrix * k[:, None], axis=0))
        matrix = _updated(matrix, k, correction)
        if real & (step == certain - 1):
            tl.store(state + cells, matrix)
        if step == cut - 1:
            tl.store(snapshots + tl.load(cuts + 2 * sequence).to(tl.int64) * SLOT + cells, matrix)
        if DRAFTS:  # noqa: SIM102
            if real & (step >= certain):
                note = notes + (step - certain) * (2 * DIM + NOTE_TAIL)
                tl.store(note + columns, k)
                tl.store(note + DIM + columns, correction)
                tl.store(note + 2 * DIM, decay)
                tl.store(note + 2 * DIM + 1, (position + step).to(tl.float32))
        read = tl.sum(matrix * q[:, None], axis=0, keep_dims=True)
        store_normed(read, gains, eps, output, rows, rows >= 0, head, HEADS, GROUP, POWER_OF_TWO)
        if step + 1 < count:
            ba += ba_stride
            mixed, decay, strength = _inputs(
                first_row, stride, ba, ring, taps, rates, biases, step + 1, position, head, real, decoding,
                KEY_HEADS, HEADS, DIM, RING, TAPS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["cuts", "slots", "lengths", "starts"])
def _keep_tail(
    qkvz, stride, pool, snapshots, cuts, slots, lengths, starts, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, RING: tl.constexpr, SLOT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    sequence, back = tl.program_id(0), 1 + tl.program_id(1)
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    slot, first = tl.load(slots + sequence).to(tl.int64), tl.load(starts + sequence)
    count, snapshot = tl.load(starts + sequence + 1) - first, tl.load(cuts + 2 * sequence).to(tl.int64)
    for at_cut in tl.static_range(2):
        step = (tl.load(cuts + 2 * sequence + 1) if at_cut else count) - back
        if (slot != 0) & (step >= 0):
            ring = (snapshots + snapshot * SLOT if at_cut else pool + slot * SLOT) + HEADS * DIM * DIM
            row = ring + (tl.load(lengths + sequence) - count + step) % RING * CHANNELS
            x = tl.load(qkvz + (first + step).to(tl.int64) * stride + channels, channels < CHANNELS)
            tl.store(row + channels, x.to(tl.float32), channels < CHANNELS)
