import json
import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moeserve.checkpoint.quantization import BLOCK_FP8, NVFP4
from moeserve.checkpoint.quantizing import quantized_stack
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.base import GemmLoad
from moeserve_kernels.ops.gemm.hopper_linear import HopperGemm
from moeserve_kernels.ops.gemm.hopper_tiles import PersistentTile
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from moeserve_kernels.tuning import schema
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.lookup import SHIPPED, Tuning
from tests.kernels.test_experts import experts_spec
from tests.tuning.samples import CARD, FAST, TARGET, down_tile, store


@pytest.mark.parametrize(
    ("buckets", "cause"),
    [
        ({"4": None, "8": {"warps": "four"}}, "bucket '8' of 'odd'.*got `str`"),
        ({"8": [16, 128]}, "bucket '8' of 'odd'.*got `array`"),
        ({"1,024": None}, "bucket '1,024' of 'odd' must be plain digits"),
        ({"0": None}, "bucket '0' of 'odd'.*>= 1"),
        ([None], "'odd' must map buckets to tiles"),
    ],
)
def test_damage_is_named_by_its_product_and_bucket(folder, buckets, cause):
    table = {"version": 1, "device": CARD, "triton": "3.6.0", "tiles": {"sound": {"1": None}, "odd": buckets}}
    (folder / "a.json").write_text(json.dumps(table))
    with pytest.raises(ValueError, match=cause):
        tables.read_table(folder / "a.json")


@pytest.mark.parametrize(
    ("tiles", "cause"),
    [
        ('"odd": {"1": null}, "odd": {}', "'odd' is given 2 times in 'tiles'"),
        ('"odd": {"8": null, "8": {}}', "'8' is given 2 times in 'odd'"),
        ('"odd": {"8": {"warps": 4, "warps": 8}}', "'warps' is given 2 times in '8' in 'odd'"),
    ],
)
def test_a_key_given_twice_is_named(folder, tiles, cause):
    (folder / "a.json").write_text(
        '{"version": 1, "device": "Card", "triton": "3", "tiles": {' + tiles + "}}"
    )
    with pytest.raises(ValueError, match=cause):
        tables.read_table(folder / "a.json")


MISSPELT = '{"version": 1, "device": "Some Card", "triton": "3.6.0", "tile": {}}'


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2}', '{"version": 1, "device": 3}', MISSPELT, "[" * 100000]
)
def test_a_damaged_table_is_named_and_ignored(folder, caplog, text):
    (folder / "broken.json").write_text(text)
    store(folder / "sound.json", {8: FAST})
    with caplog.at_level(logging.WARNING):
        assert down_tile(8) == FAST
    assert "broken.json" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_may_be_saved_by_any_editor(folder, encoding):
    store(folder / "a.json", {8: FAST})
    (folder / "a.json").write_text((folder / "a.json").read_text(), encoding, newline="\r\n")
    assert down_tile(8) == FAST


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_every_hopper_tile_survives_the_file(folder, format):
    spec, load = experts_spec(format, 4, 128, 512, 2, "cpu"), GemmLoad(8, 16)
    gemm = HopperExperts(spec, TARGET).gate_up
    for tile in gemm.candidate_tiles(load):
        table = tables.new_table(CARD)
        table.tiles[gemm.tuning_key(load)] = {8: schema.fields_of(tile)}
        tables.write_table(folder / "a.json", table)
        assert HopperExperts(spec, replace(TARGET, tuning=Tuning(CARD))).gate_up.tile(load) == tile


@pytest.mark.parametrize(
    "place", [SHIPPED, Path(__file__).parents[1] / "stored/0.1.0/tuning"], ids=["shipped", "released"]
)
def test_every_stored_key_and_tile_is_one_that_the_kernels_take(place, monkeypatch, caplog):
    monkeypatch.setenv("MOESERVE_TUNING_DIR", str(place))
    h200 = Target(torch.device("meta"), capability=90, num_sms=132, tuning=Tuning("NVIDIA H200"))
    for key, buckets in tables.read_table(place / "nvidia-h200-triton-3.6.0.json").tiles.items():
        _, shape, format, *_, rows, _, _, _ = key.split()
        scheme = BLOCK_FP8 if format == "fp8" else NVFP4
        weight = quantized_stack(None, tuple(map(int, shape.split("x"))), scheme, h200)
        gemm = HopperGemm(weight, h200, weight if "gated" in key else None)
        for tokens, stored in buckets.items():
            load = GemmLoad(tokens, tokens * float(rows))
            assert gemm.tuning_key(load) == key
            assert stored is None or schema.fields_of(gemm.tile(load)) == stored
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_table_may_lack_a_tiles_newer_fields():
    stored = {"height": 128, "width": 64, "sides": 1}
    assert schema.names_tile(stored, PersistentTile(128, 64, 1))
    assert not schema.names_tile(stored, PersistentTile(128, 64, 1, ctas_per_sm=2))
