# mypy: allow-untyped-defs
"""Changes logits in place: logit biases, penalties from a sequence's history, and a grammar's mask."""

import triton
import triton.language as tl

from moeserve_kernels.ops.step.sampling import reference
from moeserve_kernels.ops.step.sampling.triton_rows import (
    FREQUENCY,
    INFINITY,
    PRESENCE,
    PROMPT_LEN,
    REPETITION,
    integer_knob,
    real_knob,
)
from moeserve_kernels.runtime.triton_common import pdl_wait

BANNED = tl.constexpr(reference.BANNED)


@triton.jit
def bias_logits(logits, positions, biases, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    count = tl.load(biases)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        entry, live = biases + 4 * (1 + index), index < count
        row, bias = tl.load(entry, live, 0), tl.load(entry + 2, live, 0).to(tl.float32, bitcast=True)
        banned = tl.load(positions + row) < tl.load(entry + 3, live, 0)
        where = logits + row.to(tl.int64) * VOCAB + tl.load(entry + 1, live, 0)
        tl.store(where, tl.load(where, live, 0.0) + tl.where(banned, BANNED, bias), live)


@triton.jit(do_not_specialize=["num_rows", "history_stride"])
def penalize_logits(
    logits, slots, positions, knobs, history, tallies, num_rows, history_stride,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each block takes rows in turn, with one row of zeroed `tallies` that it leaves zeroed.

    The work follows the history's length, not the vocabulary's. A tally's low bit marks a token of the
    prompt, and the rest counts generated ones.
    """
    pdl_wait(PDL)
    tally = tallies + tl.program_id(0).to(tl.int64) * VOCAB
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        slot = tl.load(slots + row)
        presence, frequency = real_knob(knobs, slot, PRESENCE), real_knob(knobs, slot, FREQUENCY)
        repetition = real_knob(knobs, slot, REPETITION)
        if (slot != 0) & ((presence != 0) | (frequency != 0) | (repetition != 1)):
            tokens = history + slot.to(tl.int64) * history_stride
            row_logits = logits + tl.cast(row, tl.int64) * VOCAB
            prompt_len, length = integer_knob(knobs, slot, PROMPT_LEN), tl.load(positions + row) + 1
            first = tl.where(repetition != 1, 0, prompt_len)  # the other penalties skip the prompt
            for start in range(first, length, BLOCK):
                index = start + tl.arange(0, BLOCK)
                token = tl.load(tokens + index, mask=index < length, other=0)
                tl.atomic_or(tally + token, 1, mask=(index < length) & (index < prompt_len), sem="relaxed")
                tl.atomic_add(tally + token, 2, mask=(index < length) & (index >= prompt_len), sem="relaxed")
            tl.debug_barrier()
            for start in range(first, length, BLOCK):
                index = start + tl.arange(0, BLOCK)
                token = tl.load(tokens + index, mask=index < length, other=0)
                # Of a token's occurrences, exactly one takes its tally and so changes its logit.
                taken = tl.atomic_xchg(tally + token, 0, mask=index < length, sem="relaxed")
                mine, count = (index < length) & (taken != 0), taken >> 1
                x = tl.load(row_logits + token, mask=mine, other=0.0)
                x = tl.where(x > 0, x / repetition, x * repetition)
                x -= frequency * count.to(tl.float32) + tl.where(count > 0, presence, 0.0)
                tl.store(row_logits + token, x, mask=mine)
            tl.debug_barrier()


@triton.jit
def forbid_tokens(logits, masked_rows, bits, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    mask_index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(bits + mask_index * ((VOCAB + 31) // 32) + ids // 32, mask=ids < VOCAB, other=-1)
    forbidden = (words >> (ids % 32)) & 1 == 0
    where = logits + tl.load(masked_rows + mask_index).to(tl.int64) * VOCAB + ids
    x = tl.load(where, mask=ids < VOCAB)
    tl.store(where, x + tl.where(forbidden, -INFINITY, 0.0), mask=ids < VOCAB)
