"""Expert parallelism's kernels, and their references, against plain indexing."""

from collections import Counter

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen, in_format
from moeserve_kernels.ops.moe.dispatch import (
    EXPERT_MAP,
    PERMUTE,
    ExpertMap,
    ExpertMapSpec,
    Permute,
    PermuteSpec,
    triton_permute,
)
from moeserve_kernels.ops.moe.dispatch.triton_expert_map import TritonExpertMap
from moeserve_kernels.ops.moe.dispatch.triton_permute import TritonPermute
from moeserve_kernels.ops.moe.routing import Routing

DEEPSEEK_EP8 = PermuteSpec(ranks=8, places_per_rank=32, top_k=8, channels=7168, format=Fp8Format())
QWEN_EP4_BF16 = PermuteSpec(ranks=4, places_per_rank=32, top_k=8, channels=2048, format=None)
SMALL = PermuteSpec(ranks=3, places_per_rank=3, top_k=3, channels=176, format=Fp8Format())
SMALL_BF16 = PermuteSpec(ranks=3, places_per_rank=2, top_k=2, channels=48, format=None)


def random_picks(tokens, choices, top_k, device):
    """Every fifth token is padding."""
    generator = torch.Generator().manual_seed(tokens)
    picks = torch.rand(tokens, choices, generator=generator).topk(top_k).indices
    picks[4::5] = -1
    return picks.to(device, torch.int32)


def random_batch(spec, tokens, target):
    places = random_picks(tokens, spec.ranks * spec.places_per_rank, spec.top_k, target.device)
    rows = in_format(probe_rows(target, tokens, spec.channels), spec.format)
    return rows, Routing(places, probe_rows(target, tokens, spec.top_k, seed=1).float())


@pytest.mark.parametrize("kernel", [ExpertMap, TritonExpertMap])
def test_copies_take_turns_and_every_pick_is_counted(kernel, target):
    table = [[0, 5], [1, 1], [7, 2], [3, 3], [6, 6]]
    spec = ExpertMapSpec(torch.tensor(table, dtype=torch.int32, device=target.device), 3, range(2, 7))
    chosen, counts = (
        random_picks(100, 5, 3, target.device),
        torch.ones(8, dtype=torch.int64, device=target.device),
    )
    places = [
        [table[e][token % 2] if e >= 0 else -1 for e in row] for token, row in enumerate(chosen.tolist())
    ]
    located = kernel(spec, target)(chosen, counts)
    assert located.tolist() == [[p - 2 if 2 <= p < 7 else -1 for p in row] for row in places]
    tally = Counter(place for row in places for place in row)
    assert counts.tolist() == [1 + tally[place] for place in range(8)]


@pytest.mark.parametrize("kernel", [Permute, TritonPermute])
@pytest.mark.parametrize("fixed", [False, True], ids=["exact", "fixed"])
@pytest.mark.parametrize(
    ("spec", "tokens"),
    [
        (SMALL, 0),
        (SMALL, 11),
        (SMALL_BF16, 5),
        pytest.param(DEEPSEEK_EP8, 2500, marks=pytest.mark.gpu),
        pytest.param(QWEN_EP4_BF16, 129, marks=pytest.mark.gpu),
    ],
)
def test_a_token_goes_once_to_each_rank_that_needs_it(spec, tokens, fixed, kernel, target, monkeypatch):
    if target.device.type == "cpu":
        monkeypatch.setattr(triton_permute, "NUMBERED_TOKENS", 8)
    permute, (rows, routing) = kernel(spec, target), random_batch(spec, tokens, target)
    packets, slots, counts = permute.pack(rows, routing, tokens + 2 if fixed else None)
    parts = packets.chunk(spec.ranks) if fixed else packets[: counts.sum()].split(counts.tolist())
    first = 0
    for rank, part in enumerate(parts):
        arrived, local = permute.unpack(part)
        here = routing.experts // spec.places_per_rank == rank
        wanted, used = here.any(dim=1), (local.experts >= 0).any(dim=1)
        assert torch.equal(as_seen(arrived)[used], as_seen(rows)[wanted])
        assert torch.equal(
            local.experts[used], routing.experts.remainder(spec.places_per_rank).where(here, -1)[wanted]
        )
        assert torch.equal(local.weights[used], routing.weights.where(here, 0)[wanted])
        assert slots[wanted, rank].tolist() == (first + used.nonzero()[:, 0]).tolist()
        assert (slots[~wanted, rank] == -1).all()
        assert fixed or used.all()
        first += len(part)


@pytest.mark.parametrize("kernel", [Permute, TritonPermute])
def test_combine_reads_only_the_rows_that_were_sent(kernel, target):
    returned = (
        torch.tensor([torch.nan, 1, 2, 4, torch.nan], device=target.device).bfloat16()[:, None].repeat(1, 48)
    )
    slots = torch.tensor([[1, -1, 3], [-1, -1, -1], [-1, 2, -1]], dtype=torch.int32, device=target.device)
    combined = kernel(SMALL_BF16, target).combine(returned, slots, torch.full_like(returned[:3], 8))
    assert combined.tolist() == [[total] * 48 for total in (13, 8, 10)]


def test_the_self_checks_pass(target):
    spec = DEEPSEEK_EP8 if target.device.type == "cuda" else SMALL
    assert mismatch(PERMUTE, TritonPermute(spec, target), spec) is None
    table = torch.arange(16, dtype=torch.int32, device=target.device).view(8, 2)
    spec = ExpertMapSpec(table, 3, range(4, 12))
    assert mismatch(EXPERT_MAP, TritonExpertMap(spec, target), spec) is None


def test_the_self_check_finds_lost_scales(target):
    class Faulty(Permute):
        def unpack(self, packets):
            rows, routing = super().unpack(packets)
            rows.scales = rows.scales.flip(1)
            return rows, routing

    assert mismatch(PERMUTE, Faulty(SMALL, target), SMALL)


@pytest.mark.gpu
def test_offsets_past_32_bits(target):
    spec = PermuteSpec(ranks=32, places_per_rank=8, top_k=8, channels=7168, format=None)
    permute, (rows, routing) = TritonPermute(spec, target), random_batch(spec, 19_001, target)
    routing.experts[-1, 0] = 255
    packets, slots, _ = permute.pack(rows, routing, capacity=len(rows))
    assert packets.numel() > 2**31
    arrived, _ = permute.unpack(packets)
    copies = (slots >= 0).sum(dim=1, keepdim=True)
    assert torch.equal(permute.combine(arrived, slots), (rows.float() * copies).bfloat16())
