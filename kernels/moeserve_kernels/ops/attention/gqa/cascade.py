# mypy: allow-untyped-defs
"""Plans cascade attention: finds the decoding sequences whose page tables begin alike, once a step.

They go in groups of a few, in any order in the batch, and a group reads the pages that all of its
members share once. Under speculative decoding a sequence's drafts share its keys in the same way.
It takes one brief launch for up to 1,024 sequences.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

MOST_SEQUENCES = 1024
# A shorter prefix saves less than the merge of its parts costs.
SHORTEST_PREFIX = 1024
# A prefix is whole pages, and a multiple of this many keys.
PREFIX_GRAIN = 64


def plan_cascade(batch: PagedBatch, page_size: int, members: int, drafts: bool, target: Target) -> Tensor:
    """int32 [2 + members, sequences]: each sequence's length without its prefix, then its group.

    A group's first member has the prefix's length, and others 0. Then come the members, with -1 for none.
    With `drafts` each sequence is its own group, whose prefix is its old keys.
    """
    decodes, table = batch.decodes, batch.page_table
    assert decodes is not None
    plan = table.new_empty(2 + members, len(decodes.slots))
    launch(
        _group, (len(decodes.slots),), target, plan, table, table.stride(0), decodes.slots, decodes.lengths,
        decodes.width, int(drafts), page_size, triton.cdiv(SHORTEST_PREFIX, page_size),
        max(PREFIX_GRAIN, page_size), members, MOST_SEQUENCES,
    )  # fmt: skip
    return plan


@triton.jit(do_not_specialize=["page_table", "table_stride", "slots", "lengths", "width", "drafts"])
def _group(
    plan, page_table, table_stride, slots, lengths, width, drafts, PAGE: tl.constexpr,
    FEWEST_PAGES: tl.constexpr, GRAIN: tl.constexpr, MEMBERS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    own, sequences, others = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    old_pages = (tl.load(lengths + others, others < sequences, 0) - width) // PAGE
    rows = page_table + tl.load(slots + others, others < sequences, 0).to(tl.int64) * table_stride
    keys = tl.load(rows + FEWEST_PAGES - 1, old_pages >= FEWEST_PAGES, 0)
    keys = tl.where(old_pages >= FEWEST_PAGES, keys, -1 - others)
    peers = (keys == tl.sum(tl.where(others == own, keys, 0))) & ((drafts == 0) | (others == own))
    ranks = tl.cumsum(peers.to(tl.int32)) - 1
    rank, places = tl.sum(tl.where(others == own, ranks, 0)), tl.arange(0, MEMBERS)
    grouped = peers[None, :] & (ranks[None, :] == rank - rank % MEMBERS + places[:, None])
    members = tl.max(tl.where(grouped, others[None, :], -1), axis=1)

    shared = tl.maximum(tl.load(lengths + own) - width, 0) // PAGE * drafts  # pages
    if tl.sum((members >= 0).to(tl.int32)) > 1:
        present = tl.where(members >= 0, members, own)
        shared = tl.min((tl.load(lengths + present) - width) // PAGE)
        tables = page_table + tl.load(slots + present).to(tl.int64)[:, None] * table_stride
        first = 0
        while first < shared:
            columns = first + tl.arange(0, 256)
            pages = tl.load(tables + columns[None, :], columns[None, :] < shared, 0)
            shared = tl.min(tl.where(tl.min(pages, axis=0) == tl.max(pages, axis=0), shared, columns))
            first += 256
    prefix = shared * PAGE // GRAIN * GRAIN
    tl.store(plan + own, tl.load(lengths + own) - prefix)
    tl.store(plan + sequences + own, tl.where(rank % MEMBERS == 0, prefix, 0))
    tl.store(plan + (2 + places) * sequences + own, members)
