import logging
from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.formats.weights import Fp8Weight
from moeserve_kernels.ops.gemm.base import GemmLoad
from moeserve_kernels.ops.gemm.hopper_linear import HopperGemm
from moeserve_kernels.ops.gemm.triton_linear import TritonGemm
from moeserve_kernels.ops.gemm.triton_tiles import Tile
from moeserve_kernels.ops.moe.experts.fused import TritonExperts
from moeserve_kernels.tuning import schema
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.lookup import Tuning, read_folder
from tests.tuning.samples import CARD, FAST, SPEC, TARGET, down_tile, locked, store


def test_the_nearest_bucket_decides_unless_deterministic(folder):
    lone, default = down_tile(1), down_tile(2)
    store(folder / "a.json", {1: None, 8: FAST})
    assert [down_tile(tokens) for tokens in (1, 2, 4, 8, 16)] == [lone, default, FAST, FAST, FAST]
    assert down_tile(32) == default
    assert down_tile(8, deterministic=True) == default


def test_another_triton_is_a_fallback_and_another_card_is_not(folder):
    older, default = replace(FAST, stages=3), down_tile(8)
    store(folder / "a.json", {8: FAST}, device="Other Card")
    assert down_tile(8) == default
    store(folder / "b.json", {8: older}, triton="0.1")
    assert down_tile(8) == older
    store(folder / "c.json", {8: FAST})
    assert down_tile(8) == FAST


def test_a_tile_that_is_no_candidate_is_never_compiled(folder):
    default = down_tile(8)
    store(folder / "a.json", {8: Tile(7, 100000, 3, 99)})
    assert down_tile(8) == default


def test_an_impossible_tile_is_named_once_and_hides_no_other_table(folder, caplog):
    store(folder / "a.json", {8: Tile(-7, 128, 4, 6)})
    store(folder / "b.json", {8: FAST})
    target = replace(TARGET, tuning=Tuning(CARD))
    with caplog.at_level(logging.WARNING):
        for tokens in (8, 8, 16):
            assert TritonExperts(SPEC, target).down.tile(GemmLoad(tokens, 2 * tokens)) == FAST
    (warning,) = caplog.messages
    assert "bucket 8" in warning and "a.json" in warning and "-7" in warning


def test_a_bucket_of_any_table_goes_before_a_neighbour(folder):
    other = replace(FAST, stages=3)
    store(folder / "a.json", {1: None, 16: other})
    store(folder / "b.json", {2: FAST, 8: FAST})
    assert [down_tile(tokens) for tokens in (2, 8, 16)] == [FAST, FAST, other]


def test_an_impossible_neighbour_hides_no_sound_one(folder):
    store(folder / "a.json", {4: FAST, 16: Tile(-7, 128, 4, 6)})
    assert down_tile(8) == FAST


def test_the_log_names_the_table_in_use_and_buckets_that_do_not_exist(folder, caplog):
    store(folder / "a.json", {8: FAST, 12: FAST})
    store(folder / "b.json", {8: FAST})
    with caplog.at_level(logging.INFO):
        assert down_tile(8) == FAST
    warning, used, overruled = caplog.messages
    assert "[12]" in warning and "a.json" in warning
    assert used == f"Using the tuning table {folder / 'a.json'}"
    assert overruled == f"{folder / 'b.json'} is overruled by {folder / 'a.json'}, which sorts first"


def test_the_log_says_when_another_tritons_table_is_overruled(folder, caplog):
    store(folder / "a.json", {8: FAST}, triton="0.1")
    store(folder / "b.json", {8: None})
    with caplog.at_level(logging.INFO):
        assert down_tile(8) != FAST
    assert caplog.messages == [
        f"Using the tuning table {folder / 'b.json'}",
        f"{folder / 'a.json'} is overruled by {folder / 'b.json'}, which is for this Triton",
    ]


def test_a_mistyped_tile_is_shown_its_nearest(folder, caplog):
    store(folder / "a.json", {8: FAST})
    (folder / "a.json").write_text((folder / "a.json").read_text().replace("stages", "stagse"))
    assert down_tile(8) != FAST
    (warning,) = caplog.messages
    assert "stagse" in warning and 'The nearest is {"tokens": 16, "outputs": 128, "warps": 4,' in warning


def test_a_bucket_past_the_last_is_named_and_ignored(folder, caplog):
    default = down_tile(4096)
    last = TritonExperts(SPEC, TARGET).down.candidate_tiles(GemmLoad(4096, 8192))
    store(folder / "a.json", {8192: next(tile for tile in last if tile != default)})
    assert down_tile(4096) == default
    (warning,) = caplog.messages
    assert "[8192]" in warning and "up to 4096" in warning


def test_the_log_names_experts_that_the_users_tables_lack(folder, caplog):
    store(folder / "a.json", {8: FAST})
    target = replace(TARGET, tuning=Tuning(CARD))
    experts = TritonExperts(SPEC, target)
    dense = TritonGemm(Fp8Weight(torch.empty(128, 128, dtype=FP8), torch.ones(1, 1)), target, None, None)
    with caplog.at_level(logging.INFO):
        for gemm, tokens in ((experts.down, 64), (experts.gate_up, 1), (experts.gate_up, 8), (dense, 8)):
            gemm.tile(GemmLoad(tokens, 2 * tokens))
    (message,) = caplog.messages
    assert repr(experts.gate_up.tuning_key(GemmLoad(1, 2))) in message and str(folder) in message


def test_without_a_table_of_the_users_no_experts_are_missed(folder, caplog):
    target = replace(TARGET, tuning=Tuning("NVIDIA H200"))
    with caplog.at_level(logging.INFO):
        TritonExperts(SPEC, target).down.tile(GemmLoad(8, 16))
    assert target.tuning.tables and caplog.messages == [f"There is no tuning table {folder}/*.json"]


def test_the_folder_may_start_with_a_tilde(folder, monkeypatch):
    store(folder / "tables" / "a.json", {8: FAST})
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("MOESERVE_TUNING_DIR", "~/tables")
    assert down_tile(8) == FAST


def test_a_table_given_for_the_folder_is_named(folder, monkeypatch, caplog):
    store(folder / "a.json", {8: FAST})
    monkeypatch.setenv("MOESERVE_TUNING_DIR", str(folder / "a.json"))
    assert down_tile(8) != FAST
    (warning,) = caplog.messages
    assert "a.json" in warning and "folder" in warning


def test_a_folder_that_may_not_be_read_is_named(folder, caplog):
    store(folder / "a.json", {8: FAST})
    with locked(folder):
        assert list(read_folder(folder)) == []
    assert caplog.messages == [f"Ignoring the tuning folder {folder}: Permission denied"]


@pytest.mark.parametrize("asked", ["never-tuned", "~no-such-user/tables", "empty", ""])
def test_a_folder_without_tables_is_named_if_it_was_asked_for(folder, monkeypatch, caplog, asked):
    monkeypatch.setenv("MOESERVE_TUNING_DIR", asked)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.chdir(folder)
    store(folder / "empty" / "a.json.txt", {8: FAST})
    with caplog.at_level(logging.INFO):
        assert Tuning(CARD).tables == []
    assert caplog.messages == ([f"There is no tuning table {asked}/*.json"] if asked else [])


def test_the_log_says_when_every_table_is_for_another_card(folder, caplog):
    store(folder / "a.json", {8: FAST}, device="Other Card")
    down_tile(8)
    (warning,) = caplog.messages
    assert "Other Card" in warning and CARD in warning
    store(folder / "b.json", {8: FAST})
    down_tile(8)
    assert caplog.messages == [warning]
    with caplog.at_level(logging.INFO):
        down_tile(8)
    assert caplog.messages.count(warning) == 2


def test_a_table_may_name_a_default_that_is_no_candidate(folder, caplog):
    weight = Fp8Weight(
        torch.empty(128, 768, 2048, dtype=FP8, device="meta"), torch.empty(128, 6, 16, device="meta")
    )
    ada = Target(torch.device("meta"), capability=89, num_sms=128, tuning=Tuning(CARD))
    gemm, load = TritonGemm(weight, ada, weight, None), GemmLoad(2048, 8 * 2048)
    default, candidates = gemm.default_tile(load), gemm.candidate_tiles(load)
    assert default not in candidates
    table = tables.new_table(CARD)
    buckets = {1024: schema.fields_of(candidates[0]), 2048: schema.fields_of(default)}
    table.tiles[gemm.tuning_key(load)] = buckets
    tables.write_table(folder / "a.json", table)
    assert gemm.tile(load) == default
    assert caplog.messages == []


def test_the_shipped_table_applies():
    weight = Fp8Weight(
        torch.empty(128, 2048, 768, dtype=FP8, device="meta"), torch.empty(128, 16, 6, device="meta")
    )
    h200 = Target(torch.device("meta"), capability=90, num_sms=132, tuning=Tuning("NVIDIA H200"))
    gemm, load = HopperGemm(weight, h200), GemmLoad(1, 8)
    assert gemm.tile(load) != gemm.default_tile(load)
