"""Cuts a step into the two halves that `layers.batch.Halves` describes."""

from collections.abc import Sequence

from msgspec.structs import replace

from moeserve.engine.interface import Work
from moeserve.scheduler.plan import StepPlan


def cut_in_two(plan: StepPlan) -> tuple[StepPlan, StepPlan]:
    """The halves serve only the forward pass. Sampling and scoring follow the whole plan."""
    first, second = StepPlan(decode_slots=plan.decode_slots, num_drafts=plan.num_drafts), StepPlan()
    room = _sizes(first.num_tokens, plan.num_tokens)[0] - first.num_tokens
    for chunk in plan.chunks:
        if taken := min(chunk.length, room):
            first.chunks.append(replace(chunk, length=taken, cut=min(chunk.cut, taken)))
        if taken < chunk.length:
            rest, cut = chunk.length - taken, max(chunk.cut - taken, 0)
            second.chunks.append(replace(chunk, start=chunk.start + taken, length=rest, cut=cut))
        room -= taken
    return first, second


def most_tokens(ranks: Sequence[Work], query_len: int) -> list[int]:
    """For each half, the most that any rank has in it."""
    sizes = (_sizes(rank.decodes * query_len, rank.decodes * query_len + rank.chunk_tokens) for rank in ranks)
    return [max(half) for half in zip(*sizes, strict=True)]


def _sizes(decode_tokens: int, tokens: int) -> tuple[int, int]:
    first = max(decode_tokens, -(-tokens // 2))
    return first, tokens - first
