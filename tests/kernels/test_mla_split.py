"""The plan that shares latent attention's tiles among programs."""

import random

import pytest
import torch

from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.triton_split_kv import plan_split

TILE, PROGRAMS = 64, 66


def shares_of(lengths, target):
    """For each program, the (token, tile) pairs that it walks."""
    counts = torch.tensor(lengths, dtype=torch.int32, device=target.device)
    keys = Keys(None, counts[:, None], counts, torch.zeros_like(counts))
    split = plan_split(keys, range(len(lengths)), PROGRAMS, TILE, target)
    return [
        [
            (token, tile)
            for token in range(first, end)
            for tile in range(-(-lengths[token] // TILE))
            if (token > first or tile >= first_tile) and (token < end - 1 or tile < end_tile)
        ]
        for first, end, first_tile, end_tile in split.by_program.tolist()
    ]


@pytest.mark.parametrize("tokens", [1, 3, 8, 40, 66, 300])
def test_every_tile_is_walked_once_and_no_program_gets_more_than_its_share(target, tokens):
    rng = random.Random(tokens)
    lengths = [rng.choice([0, 1, rng.randint(1, 1300), rng.randint(1, 9000)]) for _ in range(tokens)]
    tiles = [(token, tile) for token, length in enumerate(lengths) for tile in range(-(-length // TILE))]
    shares = shares_of(lengths, target)
    assert [pair for share in shares for pair in share] == tiles
    assert max(map(len, shares)) <= -(-(len(tiles) + tokens) // PROGRAMS)


def test_with_programs_to_spare_none_serves_two_tokens(target):
    assert max(len({token for token, _ in share}) for share in shares_of([1150] * 8, target)) == 1
