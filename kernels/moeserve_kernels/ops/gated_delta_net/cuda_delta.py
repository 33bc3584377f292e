"""Launches the CUDA delta-net kernels, which lay out a sequence's state in a way of their own."""

from functools import partial

import torch
import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.ops.gated_delta_net.reference import DeltaNet, DeltaNetSpec
from moeserve_kernels.runtime.cuda.launch import cuda_refusal, hopper_refusal, shared_kernel

DIM, TILE = 128, 64
# A decode stores the matrix about once in this many tokens. A longer log would cost as much to read.
LOG_LENGTH = 16
MOST_DRAFTS, MOST_TAPS = 64, 5
# However short, a chunk takes up to two tiles of scratch memory, so this bounds what a step of many needs.
CHUNKS_AT_ONCE = 32
FINISHING_CTAS = 4  # on each SM
# The sizes of the structs in delta_state.cuh and delta_tiles.cuh, which the kernels assert.
UPDATE_BYTES, KEY_TILE_BYTES, HEAD_TILE_BYTES = 528, 32768, 33280


class CudaDeltaNet(DeltaNet):
    name = "cuda"
    capturable = True

    def __init__(self, spec: DeltaNetSpec, target: Target) -> None:
        super().__init__(spec, target)
        if self.output_format and self.output_format.group != DIM:
            self.output_format = None
        taps, channels = spec.taps.shape
        most_updates = max(LOG_LENGTH, 2 * (1 + spec.drafts))
        log_bytes = most_updates * UPDATE_BYTES
        head_bytes = 4 * DIM * DIM + 128 * triton.cdiv(16 + log_bytes, 128)
        self.slot_size = (spec.heads * head_bytes + 2 * (taps + spec.drafts) * channels) // 4
        kernel = partial(
            shared_kernel, KEY_HEADS=spec.key_heads, HEADS=spec.heads, TAPS=taps, DRAFTS=spec.drafts,
            MOST_UPDATES=most_updates, SLOT_BYTES=4 * self.slot_size, CAPABILITY=target.capability,
        )  # fmt: skip
        self._gated_norm = gated_norm = partial(
            kernel, EPS=float(spec.eps), SILU=spec.gate == "silu", FP8_OUTPUT=self.output_format is not None,
            POWER_OF_TWO=bool(self.output_format and self.output_format.power_of_two),
        )  # fmt: skip
        self._decode = gated_norm(  # with room for its `Shared`, which it asserts
            "ops/gated_delta_net/delta_decode.cu",
            THREADS=256,
            SHARED_BYTES=log_bytes + 4 * UPDATE_BYTES + 2304 * taps + 10400,
        )
        self._finish = gated_norm(
            "ops/gated_delta_net/delta_finish.cu", MOST_SPLIT=self._most_split, CTAS_PER_SM=FINISHING_CTAS,
            THREADS=256, SHARED_BYTES=0,
        )  # fmt: skip
        self._prepare = kernel(
            "ops/gated_delta_net/delta_prepare.cu", KEY_TILE_BYTES=KEY_TILE_BYTES,
            HEAD_TILE_BYTES=HEAD_TILE_BYTES, THREADS=128,
            SHARED_BYTES=48 * 1024 + 512 * spec.heads // spec.key_heads,
        )  # fmt: skip
        self._scan = kernel(
            "ops/gated_delta_net/delta_scan_mma.cu",
            THREADS=128,
            SHARED_BYTES=2 * KEY_TILE_BYTES + HEAD_TILE_BYTES,
        )

    @classmethod
    def refusal(cls, spec: DeltaNetSpec, target: Target) -> str | None:
        if reason := cuda_refusal(target):
            return reason
        if spec.key_dim != DIM or spec.value_dim != DIM:
            return f"needs keys and values of {DIM} channels"
        if spec.drafts > MOST_DRAFTS or len(spec.taps) > MOST_TAPS:
            return f"takes at most {MOST_DRAFTS} drafts and {MOST_TAPS} taps"
        return "rounds by where a chunk begins" if target.deterministic else None

    def __call__(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, batch: PagedBatch, snapshots: Tensor | None = None
    ) -> Activations:
        spec = self.spec
        output = ActivationBuffer((len(qkvz), spec.heads * DIM), qkvz.device, self.output_format, False)
        if decodes := batch.decodes:
            self._decode(
                (len(decodes.slots) * spec.heads, 1), qkvz, qkvz.stride(0), ba, ba.stride(0), pool,
                decodes.slots, decodes.lengths, decodes.width, spec.taps, spec.rates, spec.biases, spec.norm,
                output.tensors[0], output.scales,
            )  # fmt: skip
        if batch.chunks:
            self._prefill(qkvz, ba, pool, batch.chunks, snapshots, output)
        return output.rows

    def _prefill(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, chunks: Chunks, snapshots: Tensor | None,
        output: ActivationBuffer,
    ) -> None:  # fmt: skip
        spec, cuts = self.spec, chunks.cuts
        tiles = len(chunks.tokens) // TILE + (1 + (cuts is not None)) * min(len(chunks.slots), CHUNKS_AT_ONCE)
        key_tiles = qkvz.new_empty(tiles, spec.key_heads, KEY_TILE_BYTES, dtype=torch.uint8)
        head_tiles = qkvz.new_empty(tiles, spec.heads, HEAD_TILE_BYTES, dtype=torch.uint8)
        reads = qkvz.new_empty(len(qkvz), spec.heads * DIM, dtype=torch.float16)
        rows = qkvz, qkvz.stride(0)
        results = reads, spec.norm, output.tensors[0], output.scales
        finishing = min(
            triton.cdiv(len(chunks.tokens) * spec.heads, 32), FINISHING_CTAS * self.target.num_sms
        )
        for chunk in range(0, len(chunks.slots), CHUNKS_AT_ONCE):
            slots, starts = chunks.slots[chunk : chunk + CHUNKS_AT_ONCE], chunks.starts[chunk:]
            own_cuts = None if cuts is None else cuts[chunk:]
            runs = pool, slots, chunks.lengths[chunk:], starts, own_cuts, len(slots)
            self._prepare(
                (2 * spec.key_heads, tiles), *rows, ba, ba.stride(0), *runs, spec.taps, spec.rates,
                spec.biases, key_tiles, head_tiles, reads,
            )  # fmt: skip
            ctas = spec.heads * max(len(slots), 2 * min(len(slots), self._most_split))
            self._scan((ctas, 1), *rows, *runs, snapshots, key_tiles, head_tiles, *results)
            self._finish((finishing, 1), *rows, slots, starts, len(slots), *results)

    @property
    def _most_split(self) -> int:
        """The most chunks whose heads the scan splits over two CTAs."""
        return CHUNKS_AT_ONCE


class HopperDeltaNet(CudaDeltaNet):
    name = "hopper"

    def __init__(self, spec: DeltaNetSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._scan = self._gated_norm(
            "ops/gated_delta_net/delta_scan_wgmma.cu", MOST_SPLIT=self._most_split, THREADS=384,
            SHARED_BYTES=214 * 1024,
        )  # fmt: skip

    @classmethod
    def refusal(cls, spec: DeltaNetSpec, target: Target) -> str | None:
        return hopper_refusal(target) or super().refusal(spec, target)

    @property
    def _most_split(self) -> int:
        return self.target.num_sms // (2 * self.spec.heads)
