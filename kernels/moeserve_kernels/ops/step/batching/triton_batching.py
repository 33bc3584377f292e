# mypy: allow-untyped-defs
"""The two small kernels at either end of a step."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.ops.step.batching.reference import Batcher, BatcherSpec, Gathered, SlotTables
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

BLOCK = 128


@triton.jit(
    do_not_specialize=[
        "history_stride",
        "table_stride",
        "num_decodes",
        "width",
        "skip",
        "placeholder",
        "num_tokens",
    ]
)
def gather_tokens(
    history, lengths, page_table, rope_shifts, decode_slots, chunk_tokens,
    token_ids, token_slots, positions, rope_positions, cache_rows, decode_lengths,
    history_stride, table_stride, num_decodes, width, skip, placeholder, num_tokens,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, decoding = index < num_tokens, index < num_decodes * width
    slot = tl.load(decode_slots + index // width, mask=decoding, other=0)
    length = tl.where(slot != 0, tl.load(lengths + slot) - 1 + skip + width, 0)
    tl.store(decode_lengths + index // width, length, mask=decoding & (index % width == 0))

    pairs, chunked = chunk_tokens + 2 * (index - num_decodes * width), inside & ~decoding
    slot += tl.load(pairs, mask=chunked, other=0)
    position = tl.maximum(length - width + index % width, 0) + tl.load(pairs + 1, mask=chunked, other=0)
    token = tl.load(history + slot.to(tl.int64) * history_stride + position)
    token = tl.where(decoding & (slot != 0) & (index % width > 0) & (placeholder >= 0), placeholder, token)
    page = tl.load(page_table + slot.to(tl.int64) * table_stride + position // PAGE)
    shift = tl.load(rope_shifts + slot)
    tl.store(token_ids + index, tl.maximum(token, 0), mask=inside)
    tl.store(token_slots + index, tl.where(token >= 0, slot, 0), mask=inside)
    tl.store(positions + index, position, mask=inside)
    tl.store(rope_positions + index, position + shift, mask=inside)
    tl.store(cache_rows + index, page * PAGE + position % PAGE, mask=inside)


@triton.jit(do_not_specialize=["history_stride", "num_sequences", "num_decodes", "width"])
def accept_tokens(
    history, lengths, slots, chosen, accepted, history_stride, num_sequences, num_decodes, width,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    sequence = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + sequence, mask=sequence < num_sequences, other=0)
    length = tl.load(lengths + slot)
    drafts = history + slot.to(tl.int64) * history_stride + length
    tokens = chosen + sequence + tl.minimum(sequence, num_decodes) * (width - 1)

    confirmed = tl.zeros((BLOCK,), tl.int32)
    matching = (slot != 0) & (sequence < num_decodes)
    for draft in range(width - 1):
        matching &= tl.load(drafts + draft, mask=matching, other=0) == tl.load(
            tokens + draft, matching, other=0
        )
        confirmed += matching.to(tl.int32)
    tl.store(drafts + confirmed, tl.maximum(tl.load(tokens + confirmed, mask=slot != 0), 0), mask=slot != 0)
    tl.store(lengths + slot, length + confirmed + 1, mask=slot != 0)
    tl.store(accepted + sequence, confirmed, mask=sequence < num_sequences)


class TritonBatcher(TritonKernel[BatcherSpec], Batcher):
    def gather(
        self, tables: SlotTables, decode_slots: Tensor, width: int, chunk_tokens: Tensor, skip: int = 0,
        placeholder: int | None = None,
    ) -> Gathered:  # fmt: skip
        decodes = len(decode_slots)
        tokens = decodes * width + len(chunk_tokens)
        gathered = Gathered(*(decode_slots.new_empty(size) for size in (*[tokens] * 5, decodes)))
        launch(
            gather_tokens, (triton.cdiv(tokens, BLOCK),), self.target,
            *tables, decode_slots, chunk_tokens, *gathered,
            tables.history.stride(0), tables.page_table.stride(0), decodes, width, skip,
            -1 if placeholder is None else placeholder, tokens, PAGE=self.page_size, BLOCK=BLOCK,
        )  # fmt: skip
        return gathered

    def accept(
        self,
        tables: SlotTables,
        slots: Tensor,
        num_decodes: int,
        width: int,
        chosen: Tensor,
        accepted: Tensor,
    ) -> None:
        launch(
            accept_tokens, (triton.cdiv(len(slots), BLOCK),), self.target,
            tables.history, tables.lengths, slots, chosen, accepted,
            tables.history.stride(0), len(slots), num_decodes, width, BLOCK=BLOCK,
        )  # fmt: skip
