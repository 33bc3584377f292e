import pytest
import torch

from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.ops.step.batching import BATCHER, NO_DRAFT, Batcher, BatcherSpec, SlotTables
from moeserve_kernels.ops.step.batching.triton_batching import TritonBatcher
from moeserve_kernels.ops.step.draft_pruning import PRUNER, DraftedStep, DraftRecord, Pruner, PrunerSpec
from moeserve_kernels.ops.step.draft_pruning.triton_pruner import TritonPruner
from moeserve_kernels.ops.step.ngram_draft import NGRAM_DRAFT, NgramDraft, NgramDraftSpec
from moeserve_kernels.ops.step.ngram_draft.triton_lookup import TritonNgramDraft
from moeserve_kernels.ops.step.sampling import FAILED


@pytest.fixture
def ints(target):
    return lambda values: torch.as_tensor(values).to(target.device, torch.int32)


@pytest.fixture
def tables(ints):
    history = [[0] * 8, [11, 12, 13, 14, 15, 16, 0, 0], [21, 22, NO_DRAFT, NO_DRAFT, 0, 0, 0, 0], [31] * 8]
    pages = [[0, 0], [5, 2], [7, 9], [1, 3]]
    return SlotTables(ints(history), ints([0, 4, 2, 3]), ints(pages), ints([0, -2, 0, 50]))


@pytest.fixture(params=[Batcher, TritonBatcher])
def batcher(request, target):
    return request.param(BatcherSpec(page_size=4), target)


@pytest.mark.parametrize(
    ("operation", "spec"),
    [
        (BATCHER, BatcherSpec(64)),
        (NGRAM_DRAFT, NgramDraftSpec(2, 4, 3)),
        *((PRUNER, PrunerSpec(n, 0.1)) for n in (1, 5, 15)),
    ],
)
def test_the_self_checks_pass(target, operation, spec):
    assert mismatch(operation, operation.kernels[0](spec, target), spec) is None


def test_gather_lays_out_decodes_padding_and_chunks(batcher, tables, ints):
    gathered = batcher.gather(tables, ints([1, 0, 2]), 2, ints([[3, 1], [3, 2]]))
    assert gathered.token_ids.tolist() == [14, 15, 0, 0, 22, 0, 31, 31]
    assert gathered.token_slots.tolist() == [1, 1, 0, 0, 2, 0, 3, 3]
    assert gathered.positions.tolist() == [3, 4, 0, 0, 1, 2, 1, 2]
    assert gathered.rope_positions.tolist() == [1, 2, 0, 0, 1, 2, 51, 52]
    assert gathered.cache_rows.tolist() == [23, 8, 0, 0, 29, 30, 5, 6]
    assert gathered.decode_lengths.tolist() == [5, 0, 3]


def test_a_placeholder_takes_the_place_of_every_draft(batcher, tables, ints):
    gathered = batcher.gather(tables, ints([1, 0, 2]), 3, ints([[3, 1], [3, 2]]), placeholder=9)
    assert gathered.token_ids.tolist() == [14, 9, 9, 0, 0, 0, 22, 9, 9, 31, 31]
    assert gathered.token_slots.tolist() == [1, 1, 1, 0, 0, 0, 2, 2, 2, 3, 3]


def test_gather_can_start_among_the_drafts(batcher, tables, ints):
    gathered = batcher.gather(tables, ints([1, 0]), 1, ints([]).view(0, 2), skip=2)
    assert (gathered.token_ids.tolist(), gathered.decode_lengths.tolist()) == ([16, 0], [6, 0])


@pytest.mark.parametrize(
    ("chosen", "grown"),
    [
        ([15, 16, 99], [15, 16, 99]),
        ([15, 98, 99], [15, 98]),
        ([97, 16, 99], [97]),
        ([15, FAILED, 9], [15, 0]),
    ],
)
def test_accept_keeps_the_drafts_before_the_first_difference(batcher, tables, ints, chosen, grown):
    accepted = ints([9] * 4)
    batcher.accept(tables, ints([1, 0, 2, 3]), 3, 3, ints([*chosen, 0, 0, 0, 40, 0, 0, 50]), accepted)
    known = [
        row[:length] for row, length in zip(tables.history.tolist(), tables.lengths.tolist(), strict=True)
    ]
    assert known == [[], [11, 12, 13, 14, *grown], [21, 22, 40], [31, 31, 31, 50]]
    assert accepted.tolist() == [len(grown) - 1, 0, 0, 0]
    assert not tables.history[0].any()


@pytest.mark.gpu
def test_the_last_slot_of_a_table_past_32_bit_offsets(target, ints):
    history = torch.zeros(2100, 2**20, dtype=torch.int32, device=target.device)
    tables = SlotTables(history, ints([0] * 2099 + [3]), ints([[0]] * 2100), ints([0] * 2100))
    history[-1, :3] = ints([7, 8, 7])
    batcher, slots = TritonBatcher(BatcherSpec(64), target), ints([2099])
    batcher.accept(tables, slots, 1, 1, ints([8]), ints([0]))
    TritonNgramDraft(NgramDraftSpec(2, 2, 1), target)(tables, slots)
    assert batcher.gather(tables, slots, 2, ints([]).view(0, 2)).token_ids.tolist() == [8, 7]
    record, step = DraftRecord.empty(2100, 1, target.device), DraftedStep(slots, 1, ints([0]), 1, None)
    assert TritonPruner(PrunerSpec(1, 0.9), target)(tables, record, step).tolist() == [[7]]
    assert history[-1, :5].tolist() == [7, 8, 7, 8, NO_DRAFT]


@pytest.fixture(params=[Pruner, TritonPruner])
def pruner(request, target):
    return request.param(PrunerSpec(max_drafts=3, least_chance=0.1), target)


def test_a_draft_is_pruned_by_the_product_of_the_confidences_up_to_it(pruner, target, ints):
    history = ints([[0] * 5, [1, 11, 12, 13, 9], [2, 21, 22, 23, 9], [3, 31, 32, 33, 9]])
    tables = SlotTables(history, ints([0, 1, 1, 1]), history, ints([0] * 4))
    chances = torch.tensor([[0.3, 0.5, 0.09, torch.nan], [0.3, 0.5, 0.99, 0.4]], device=target.device)
    step = DraftedStep(ints([1, 0, 2, 3]), 0, ints([0] * 4), 2, chances.logit())
    unpruned = pruner(tables, DraftRecord.empty(4, 3, target.device), step)
    assert unpruned.tolist() == [[11, 12, 0], [0, 0, 0], [21, 22, 0], [31, 32, 0]]
    assert history.tolist() == [[0] * 5, [1, 11, -1, -1, 9], [2, -1, -1, -1, 9], [3, 31, 32, -1, 9]]


def test_pruning_follows_each_sequences_acceptance(pruner, target, ints):
    """The text is all sevens. One sequence guesses them, and the other only from its 20th step on."""
    history, slots = ints([[0] * 200] * 3), ints([1, 2])
    tables = SlotTables(history, ints([0, 1, 1]), history, ints([0] * 3))
    record, batcher = DraftRecord.empty(3, 3, target.device), Batcher(BatcherSpec(4), target)

    def drafts_kept(guess, decodes=2):
        accepted = ints([0, 0])
        batcher.accept(tables, slots, decodes, 4, ints([7] * (2 + 3 * decodes)), accepted)
        ahead = slots[:, None], tables.lengths[slots][:, None] + ints([0, 1, 2])
        history[ahead] = ints([[7], [guess]])
        pruner(tables, record, DraftedStep(slots, decodes, accepted, 3, None))
        return (history[ahead] != NO_DRAFT).sum(dim=1).tolist()

    kept = [drafts_kept(8 if step < 20 else 7) for step in range(26)]
    assert (
        kept[0] == kept[-1] == [3, 3]
        and kept[6] == [3, 1]
        and kept[19] == [3, 0]
        and all(first == 3 for first, _ in kept)
    )
    for tally, value in (record.tried, 20), (record.right, 0), (record.expected, 16):
        tally.fill_(value)
    assert drafts_kept(7, decodes=1) == [0, 3]  # a slot's new owner starts afresh


@pytest.mark.parametrize("kind", [NgramDraft, TritonNgramDraft])
@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 4, 9, 1, 2], [4, 9, 1]),  # the latest
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [3, 8, 1]),  # the longest
        ([5, 6, 5, 6], [5, 6, 5]),
        ([4, 4, 4], [4, 4, 4]),
        ([1, 2, 3, 2], [NO_DRAFT] * 3),  # too short a match
        ([1], [NO_DRAFT] * 3),
        ([*range(100, 5000), 2146, 2147, 2148], [2149, 2150, 2151]),  # across two blocks
    ],
)
def test_lookup_drafts_what_followed_the_ending_before(target, ints, kind, tokens, drafts):
    history = ints([[0] * (len(tokens) + 4), [*tokens, 0, 0, 0, 0]])
    tables = SlotTables(history, ints([0, len(tokens)]), history, ints([0, 0]))
    kind(NgramDraftSpec(2, 3, 3), target)(tables, ints([0, 1]))
    assert history.tolist() == [[0] * (len(tokens) + 4), [*tokens, *drafts, 0]]
