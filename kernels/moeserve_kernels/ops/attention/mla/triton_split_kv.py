# mypy: allow-untyped-defs
"""Split-KV for MLA in MQA mode: the plan that shares tiles of keys among programs, and the merge.

The tokens' tiles are laid end to end, and each program takes at most an equal stretch, so any mix of
lengths keeps the whole GPU busy. In deterministic mode a token's cuts depend on its own length alone.
Both kernels are bound by latency, so the layers of a step share one plan.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.attention.common.triton_softmax import merge_splits
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

FIXED_PARTS = 4
FIXED_PART_KEYS = tl.constexpr(512)  # the least that is worth a cut
START_COST = tl.constexpr(1)  # of a token's query and output, in tiles
PROGRAMS_AT_ONCE = 16
FEW_TOKENS = 16


@dataclass(frozen=True)
class SplitKv:
    by_token: Tensor  # [tokens, 4]: its keys, its row of the index, its first program, its end program
    by_program: Tensor  # [programs, 4]: first token, end token, first tile of the first, end tile of the last

    @property
    def programs(self) -> int:
        return len(self.by_program)


def plan_split(keys: Keys, tokens: range, programs: int, tile: int, target: Target) -> SplitKv:
    """The plan for these `tokens` of `keys`, which is made only if `keys.plans` lacks it."""
    if target.deterministic:
        programs = len(tokens) * FIXED_PARTS
    plans = {} if keys.plans is None else keys.plans
    if (name := (tokens, programs, tile)) not in plans:
        plans[name] = split = SplitKv(keys.index.new_empty(len(tokens), 4), keys.index.new_empty(programs, 4))
        launch(
            _plan, (triton.cdiv(programs, PROGRAMS_AT_ONCE),), target, split.by_token, split.by_program,
            keys.counts, keys.slots, keys.width, keys.index.shape[1], triton.cdiv(keys.extra_width, tile),
            tokens.start, len(tokens), programs, TILE=tile, PARTS=FIXED_PARTS * target.deterministic,
            BLOCK=PROGRAMS_AT_ONCE,
        )  # fmt: skip
    return plans[name]


def merge_parts(
    split: SplitKv, parts: Tensor, part_totals: Tensor, output: Tensor, totals: Tensor, target: Target
) -> None:
    tokens, heads, value_dim = output.shape
    few = tokens <= FEW_TOKENS and not target.deterministic
    launch(
        _merge, (heads, min(tokens, split.programs)), target, split.by_token, split.by_program, parts,
        part_totals, output, totals, tokens, VALUE=value_dim, PARTS=16 if few else FIXED_PARTS,
        num_warps=2 if few else 1,
    )  # fmt: skip


@triton.jit(do_not_specialize=range(2, 10))
def _plan(
    by_token, by_program, counts, slots, width, list_width, extra_tiles, first_token, tokens, programs,
    TILE: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    program = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if PARTS:
        token, part = program // PARTS, program % PARTS
        live = token < tokens
        count, row = _keys_of(first_token + token, live, counts, slots, width, list_width)
        tiles = extra_tiles + tl.cdiv(count, TILE)
        span = tl.maximum(tl.cdiv(tiles, PARTS), FIXED_PART_KEYS // TILE)
        used = tl.maximum(tl.cdiv(tiles, span), 1)
        _store_four(by_token, token, live & (part == 0), count, row, program, program + used)
        _store_four(by_program, program, live, token, token + (part < used), part * span, (part + 1) * span)
    else:
        _balance(
            by_token, by_program, program, counts, slots, width, list_width, extra_tiles, first_token, tokens,
            programs, TILE,
        )  # fmt: skip


@triton.jit
def _balance(
    by_token, by_program, program, counts, slots, width, list_width, extra_tiles, first_token, tokens,
    programs, TILE: tl.constexpr,
):  # fmt: skip
    STEP: tl.constexpr = 256
    total = _stretches(1, counts, slots, width, list_width, extra_tiles, first_token, tokens, TILE, STEP)
    span = tl.cdiv(total, programs)
    grain = 1
    if tokens <= programs:
        # A program that serves two tokens is the slowest, so none does if there are programs to spare.
        apart = _stretches(
            span, counts, slots, width, list_width, extra_tiles, first_token, tokens, TILE, STEP
        )
        grain = tl.where(apart <= programs, span, 1)
    low, high = program * span, (program + 1) * span
    first, end = tl.zeros_like(program), tl.zeros_like(program)
    first_start, last_start = tl.zeros_like(program), tl.zeros_like(program)
    before = 0
    for base in range(0, tokens, STEP):
        token = base + tl.arange(0, STEP)
        live = token < tokens
        count, row = _keys_of(first_token + token, live, counts, slots, width, list_width)
        cost = tl.cdiv(_cost(count, live, extra_tiles, TILE), grain) * grain
        ends = before + tl.cumsum(cost)
        starts = ends - cost
        before += tl.sum(cost)
        done = live[None, :] & (ends[None, :] <= low[:, None])
        begun = live[None, :] & (starts[None, :] < high[:, None])
        first += tl.sum(done.to(tl.int32), axis=1)
        end += tl.sum(begun.to(tl.int32), axis=1)
        first_start = tl.maximum(first_start, tl.max(tl.where(done, ends[None, :], 0), axis=1))
        last_start = tl.maximum(last_start, tl.max(tl.where(begun, starts[None, :], 0), axis=1))
        opening, closing = starts // span, tl.cdiv(ends, span)
        _store_four(by_token, token, live & (tl.program_id(0) == 0), count, row, opening, closing)
    first_tile, end_tile = tl.maximum(low - first_start - START_COST, 0), high - last_start - START_COST
    _store_four(by_program, program, program < programs, first, end, first_tile, end_tile)


@triton.jit
def _stretches(
    span, counts, slots, width, list_width, extra_tiles, first_token, tokens, TILE: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """How many stretches of `span` tiles the tokens need, if no two share one."""
    total = 0
    for base in range(0, tokens, STEP):
        token = base + tl.arange(0, STEP)
        count, _ = _keys_of(first_token + token, token < tokens, counts, slots, width, list_width)
        total += tl.sum(tl.cdiv(_cost(count, token < tokens, extra_tiles, TILE), span))
    return total


@triton.jit
def _cost(count, live, extra_tiles, TILE: tl.constexpr):
    return tl.where(live, START_COST + extra_tiles + tl.cdiv(count, TILE), 0)


@triton.jit
def _keys_of(token, live, counts, slots, width, list_width):
    """How many keys of the main cache each token has, and its row of the index."""
    if slots is not None:
        count = tl.load(counts + token // width, live, 0) - (width - 1 - token % width)
        row = tl.load(slots + token // width, live, 0)
    else:
        count, row = tl.zeros_like(token) + list_width, token
        if counts is not None:
            count = tl.minimum(count, tl.load(counts + token, live, 0))
    return tl.maximum(count, 0), row


@triton.jit
def _store_four(table, rows, live, a, b, c, d):
    tl.store(table + 4 * rows, a, live)
    tl.store(table + 4 * rows + 1, b, live)
    tl.store(table + 4 * rows + 2, c, live)
    tl.store(table + 4 * rows + 3, d, live)


@triton.jit
def program_tokens(by_program):
    entry = by_program + 4 * tl.program_id(1)
    return tl.load(entry), tl.load(entry + 1)


@triton.jit
def token_share(by_token, by_program, token, extra_tiles, TILE: tl.constexpr):
    """This program's tiles of a token, which may be none; then the token's keys and its row of the index."""
    first, end = program_tokens(by_program)
    entry = by_program + 4 * tl.program_id(1)
    first_tile, last_end = tl.load(entry + 2), tl.load(entry + 3)
    count, row = tl.load(by_token + 4 * token), tl.load(by_token + 4 * token + 1)
    tiles = extra_tiles + (count + TILE - 1) // TILE
    end_tile = tl.where(token == end - 1, tl.minimum(last_end, tiles), tiles)
    return tl.where(token == first, first_tile, 0), end_tile, count, row.to(tl.int64)


@triton.jit
def token_output(by_token, token, heads, output, totals, parts, part_totals, VALUE: tl.constexpr):
    """Where this program's result for a token goes, and whether it is the token's first part."""
    first, end = tl.load(by_token + 4 * token + 2), tl.load(by_token + 4 * token + 3)
    opens, whole = first == tl.program_id(1), end == first + 1
    at = tl.where(whole, token, 2 * tl.program_id(1) + opens).to(tl.int64) * heads
    return tl.where(whole, output, parts) + at * VALUE, tl.where(whole, totals, part_totals) + at, opens


@triton.jit(do_not_specialize=["totals", "tokens"])
def _merge(
    by_token, by_program, parts, part_totals, output, totals, tokens, VALUE: tl.constexpr,
    PARTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # Where tokens outnumber programs, only the last one that a program begins can have been cut.
    head, heads, each_token = tl.program_id(0), tl.num_programs(0), tl.num_programs(1) == tokens
    token = tl.where(each_token, tl.program_id(1), tl.load(by_program + 4 * tl.program_id(1) + 1) - 1)
    first, end = tl.load(by_token + 4 * token + 2), tl.load(by_token + 4 * token + 3)
    pdl_wait(PDL)
    if (end == first + 1) | (~each_token & (first != tl.program_id(1))):
        return
    # A token's first split is its program's second part.
    mixed, lse = merge_splits(
        parts, part_totals, 2 * first * heads + head, 2 * heads, end - first, VALUE, PARTS, heads
    )
    place = token.to(tl.int64) * heads + head
    tl.store(output + place * VALUE + tl.arange(0, VALUE)[None, :], mixed.to(tl.bfloat16))
    tl.store(totals + place, lse)
