from dataclasses import replace

import numpy as np
import pytest
import torch

from moeserve.cli import tune
from moeserve_kernels.ops.moe.experts.fused import TritonExperts
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.tuning import schema
from moeserve_kernels.tuning import search as searching
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.search import BucketSearch
from moeserve_kernels.tuning.traffic import Traffic
from tests.kernels.test_experts import experts_spec
from tests.support import interpreter
from tests.tuning.samples import CARD, FAST, SPEC, TARGET, down_tile


@pytest.fixture
def search(device, monkeypatch):
    """For one token, with FAST as the only candidate."""
    if device == "cpu":
        interpreter.mend()
    monkeypatch.setattr(searching, "STEPS", 1)
    spec = experts_spec("fp8", 4, 128, 128, 2, device)
    experts = TritonExperts(spec, replace(TARGET, device=torch.device(device)))
    search = BucketSearch(experts, spec, 1, Traffic())
    for gemm in search.gemms:
        monkeypatch.setattr(gemm, "candidate_tiles", lambda load: [FAST])
    return search


def test_a_tile_that_only_pays_on_both_sides_is_found(search):
    def scripted(work):
        work()
        sides = sum(gemm.tiles[search.load] == FAST for gemm in search.gemms)
        return lambda: (1, 1.2, 0.8)[sides]

    verdict = search.run(scripted)
    assert verdict.wins and verdict.tiles == (FAST, FAST)


@pytest.mark.parametrize(
    ("gain", "jitter", "kept", "done"),
    [(0.2, 0, True, True), (0.005, 0, False, True), (0.02, 0.1, False, True), (0.05, 0.2, False, False)],
)
def test_only_a_win_beyond_the_noise_is_kept(folder, search, gain, jitter, kept, done):
    random, (_, down) = np.random.default_rng(0), search.gemms

    def scripted(work):
        work()
        seconds = 1 - gain * (down.tiles[search.load] == FAST)
        return lambda: seconds + jitter * random.random()

    table = tables.new_table(CARD)
    assert not tune.is_done(search, table)
    tables.write_table(folder / "tuned.json", table)
    [(_, verdict)] = tune.tune([search], scripted, table, folder / "tuned.json")
    assert verdict.outputs_match
    assert (down_tile(1) == FAST) == kept
    assert tune.is_done(search, tables.read_table(folder / "tuned.json")) == done


def test_a_wrong_output_is_caught_though_most_steps_pick_no_expert_here():
    class Silent(TritonExperts):
        def __call__(self, x, routing):
            return torch.zeros(len(routing.experts), 128)

    class Sparse(Traffic):
        def routings(self, spec, tokens, count, device):
            picks = [[-1, -1]] * (count - 1) + [[-1, 2]]
            return [Routing(torch.tensor([row], dtype=torch.int32), torch.ones(1, 2)) for row in picks]

    verdict = BucketSearch(Silent(SPEC, TARGET), SPEC, 1, Sparse()).run(lambda work: lambda: 1)
    assert not verdict.outputs_match


def test_a_bucket_with_an_impossible_tile_is_tuned_again(search):
    table, keys = tables.new_table(CARD), [gemm.tuning_key(search.load) for gemm in search.gemms]
    table.tiles = {key: {1: schema.fields_of(FAST)} for key in keys}
    assert tune.is_done(search, table)
    table.tiles[keys[1]][1] = {"heigth": 32}
    assert not tune.is_done(search, table)
