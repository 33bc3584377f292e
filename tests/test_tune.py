import json
import logging
import os
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from moeserve import tune
from moeserve.cli.flags import parse_settings
from moeserve.errors import StartupError
from moeserve.models.expert_shapes import expert_shapes
from moeserve.parallel.records import write_steps
from moeserve_kernels.gemm.hopper_linear import HopperProduct
from moeserve_kernels.gemm.hopper_tiles import WideTile
from moeserve_kernels.gemm.product import Load
from moeserve_kernels.gemm.tiles import Tile
from moeserve_kernels.gemm.triton_linear import TritonProduct
from moeserve_kernels.moe.fused import HopperExperts, TritonExperts
from moeserve_kernels.routing import Routing
from moeserve_kernels.rows import FP8
from moeserve_kernels.target import Target
from moeserve_kernels.tuning import search as searching
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.lookup import Tuning, read_folder
from moeserve_kernels.tuning.search import BucketSearch, Verdict
from moeserve_kernels.tuning.traffic import Traffic
from moeserve_kernels.weights import Fp8Weight
from tests.kernels.test_experts import experts_spec
from tests.support import interpreter
from tests.support.exposing import DEEPSEEK_V3

SPEC = experts_spec("fp8", 4, 128, 128, 2, "cpu")
TARGET = Target(torch.device("cpu"), capability=90, multiprocessors=4)
FAST = Tile(16, 128, 4, 6)
CARD = "Some Card"
NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESERVE_TUNING_DIR", str(tmp_path))
    return tmp_path


def down_tile(tokens, **options):
    target = replace(TARGET, tuning=Tuning(CARD), **options)
    return TritonExperts(SPEC, target).down.tile(Load(tokens, 2 * tokens))


def store(path, buckets, **fields):
    key = TritonExperts(SPEC, TARGET).down.tuning_key(Load(1, 2))
    table = msgspec.structs.replace(tables.new_table(CARD), **fields)
    table.tiles[key] = {tokens: tile and tables.fields_of(tile) for tokens, tile in buckets.items()}
    tables.write_table(path, table)


def test_the_nearest_bucket_decides_unless_deterministic(folder):
    default = down_tile(2)
    store(folder / "a.json", {1: None, 8: FAST})
    assert [down_tile(tokens) for tokens in (1, 2, 4, 8, 16)] == [default, default, FAST, FAST, FAST]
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
            assert TritonExperts(SPEC, target).down.tile(Load(tokens, 2 * tokens)) == FAST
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
    last = TritonExperts(SPEC, TARGET).down.candidate_tiles(Load(4096, 8192))
    store(folder / "a.json", {8192: next(tile for tile in last if tile != default)})
    assert down_tile(4096) == default
    (warning,) = caplog.messages
    assert "[8192]" in warning and "up to 4096" in warning


def test_the_log_names_experts_that_the_users_tables_lack(folder, caplog):
    store(folder / "a.json", {8: FAST})
    target = replace(TARGET, tuning=Tuning(CARD))
    experts = TritonExperts(SPEC, target)
    dense = TritonProduct(Fp8Weight(torch.empty(128, 128, dtype=FP8), torch.ones(1, 1)), target, None, None)
    with caplog.at_level(logging.INFO):
        for product, tokens in ((experts.down, 64), (experts.gate_up, 1), (experts.gate_up, 8), (dense, 8)):
            product.tile(Load(tokens, 2 * tokens))
    (message,) = caplog.messages
    assert repr(experts.gate_up.tuning_key(Load(1, 2))) in message and str(folder) in message


def test_without_a_table_of_the_users_no_experts_are_missed(folder, caplog):
    target = replace(TARGET, tuning=Tuning("NVIDIA H200"))
    with caplog.at_level(logging.INFO):
        TritonExperts(SPEC, target).down.tile(Load(8, 16))
    assert target.tuning.tables and caplog.messages == [f"There is no tuning table {folder}/*.json"]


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


@contextmanager
def locked(folder):
    folder.chmod(0)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # root may read anything
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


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
    spec, load = experts_spec(format, 4, 128, 512, 2, "cpu"), Load(8, 16)
    product = HopperExperts(spec, TARGET).gate_up
    for tile in product.candidate_tiles(load):
        table = tables.new_table(CARD)
        table.tiles[product.tuning_key(load)] = {8: tables.fields_of(tile)}
        tables.write_table(folder / "a.json", table)
        assert HopperExperts(spec, replace(TARGET, tuning=Tuning(CARD))).gate_up.tile(load) == tile


def test_a_table_may_name_a_default_that_is_no_candidate(folder, caplog):
    weight = Fp8Weight(
        torch.empty(128, 768, 2048, dtype=FP8, device="meta"), torch.empty(128, 6, 16, device="meta")
    )
    ada = Target(torch.device("meta"), capability=89, multiprocessors=128, tuning=Tuning(CARD))
    product, load = TritonProduct(weight, ada, weight, None), Load(2048, 8 * 2048)
    default, candidates = product.default_tile(load), product.candidate_tiles(load)
    assert default not in candidates
    table = tables.new_table(CARD)
    buckets = {1024: tables.fields_of(candidates[0]), 2048: tables.fields_of(default)}
    table.tiles[product.tuning_key(load)] = buckets
    tables.write_table(folder / "a.json", table)
    assert product.tile(load) == default
    assert caplog.messages == []


def test_a_table_may_lack_a_tiles_newer_fields():
    stored = {"height": 128, "width": 64, "sides": 1}
    assert tables.names_tile(stored, WideTile(128, 64, 1))
    assert not tables.names_tile(stored, WideTile(128, 64, 1, resident=2))


def test_the_shipped_table_applies():
    weight = Fp8Weight(
        torch.empty(128, 2048, 768, dtype=FP8, device="meta"), torch.empty(128, 16, 6, device="meta")
    )
    h200 = Target(torch.device("meta"), capability=90, multiprocessors=132, tuning=Tuning("NVIDIA H200"))
    product, load = HopperProduct(weight, h200), Load(1, 8)
    assert product.tile(load) != product.default_tile(load)


def test_recorded_steps_are_replayed_with_their_counts(folder):
    counts = np.array([[3, 0, 2, 1], [1, 1, 0, 0]], np.int32)
    write_steps(folder / "expert-steps-0.safetensors", {"layer": counts})
    [routing] = tune.read_traffic([folder], [SPEC], False).routings(SPEC, 4, 1, TARGET.device)
    assert routing.experts.flatten().bincount().tolist() == [3, 0, 2, 1]
    assert all(len(set(row)) == 2 for row in routing.experts.tolist())


def test_ranks_that_share_experts_add_up(folder):
    for rank, counts in enumerate(([[1, 1, 0, 0]], [[0, 1, 0, 1], [1, 1, 0, 0]])):
        write_steps(folder / f"expert-steps-{rank}.safetensors", {"layer": np.array(counts, np.int32)})
    assert tune.read_traffic([folder], [SPEC], True).layers[0].tolist() == [[1, 2, 0, 1]]


def record(folder, name, counts):
    (folder / name).parent.mkdir(exist_ok=True)
    write_steps(folder / name, {"moe": np.array(counts, np.int32)})


@pytest.mark.parametrize("order", ["a0 a1 b0 b1", "a0 b0 a1 b1", "a0 a1 a0 b0 b1 a1"])
def test_nodes_add_up_and_runs_do_not(folder, order):
    recorded = {
        "a0": [[1, 0, 0, 1]],
        "a1": [[0, 2, 2, 0]],
        "b0": [[3, 3, 0, 0]] * 2,
        "b1": [[0, 1, 0, 1]] * 2,
    }
    for node, counts in recorded.items():
        record(folder, f"{node}/expert-steps-{node[1]}.safetensors", counts)
    traffic = tune.read_traffic([folder / node for node in order.split()], [SPEC], True)
    assert [layer.tolist() for layer in traffic.layers] == [[[1, 2, 2, 1]], [[3, 4, 0, 1]] * 2]


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        ("a/expert-steps-0 b/expert-steps-0 b/expert-steps-1", "2 of rank 0, 1 of rank 1"),
        ("monday tuesday", "which rank recorded .*monday"),
        ("expert-steps-0 expert-steps-0-old", "which rank recorded .*0-old"),
    ],
)
def test_recordings_that_cannot_be_told_apart_are_not_added_up(folder, names, complaint):
    paths = [folder / f"{name}.safetensors" for name in names.split()]
    for path in paths:
        record(folder, path, [[1, 1, 0, 0]])
    with pytest.raises(StartupError, match=complaint):
        tune.read_traffic(paths, [SPEC], True)
    assert len(tune.read_traffic(paths, [SPEC], False).layers) == len(paths)
    assert len(tune.read_traffic(paths[-1:], [SPEC], True).layers) == 1


@pytest.mark.parametrize("shared_experts", [False, True])
def test_one_trace_of_another_model_is_named(folder, shared_experts):
    record(folder, "ours/expert-steps-0.safetensors", [[1, 1, 0, 0]])
    record(folder, "stray/expert-steps-0.safetensors", [[1, 1]])
    with pytest.raises(StartupError, match=r"stray/expert-steps-0\.safetensors is of another model"):
        tune.read_traffic([folder / "ours", folder / "stray"], [SPEC], shared_experts)


def test_a_link_to_itself_is_named(folder):
    (folder / "loop").symlink_to("loop")
    with pytest.raises(StartupError, match=r"Cannot read .*loop"):
        tune.read_traffic([folder / "loop"], [SPEC], False)


def test_an_uneven_split_replays_the_last_experts_too():
    spec = replace(experts_spec("bf16", 3, 16, 16, 1, "cpu"), live_share=3 / 8)
    only_the_last = Traffic([np.array([[0] * 7 + [4]] * 16)])
    picks = torch.stack([routing.experts for routing in only_the_last.routings(spec, 4, 16, TARGET.device)])
    assert picks.unique().tolist() == [-1, 2]


def test_synthetic_routing_is_skewed_and_only_partly_local():
    spec = replace(experts_spec("bf16", 32, 16, 16, 4, "cpu"), live_share=0.25)
    picks = torch.stack([routing.experts for routing in Traffic().routings(spec, 1024, 16, TARGET.device)])
    assert 0.2 < (picks >= 0).float().mean() < 0.3
    loads = picks[0][picks[0] >= 0].bincount().float()
    assert loads.max() > 2 * loads.median()


@pytest.fixture
def search(device, monkeypatch):
    """For one token, with FAST as the only candidate."""
    if device == "cpu":
        interpreter.mend()
    monkeypatch.setattr(searching, "STEPS", 1)
    spec = experts_spec("fp8", 4, 128, 128, 2, device)
    experts = TritonExperts(spec, replace(TARGET, device=torch.device(device)))
    search = BucketSearch(experts, spec, 1, Traffic())
    for product in search.products:
        monkeypatch.setattr(product, "candidate_tiles", lambda load: [FAST])
    return search


def test_a_tile_that_only_pays_on_both_sides_is_found(search):
    def scripted(work):
        work()
        sides = sum(product.tiles[search.load] == FAST for product in search.products)
        return lambda: (1, 1.2, 0.8)[sides]

    verdict = search.run(scripted)
    assert verdict.wins and verdict.tiles == (FAST, FAST)


@pytest.mark.parametrize(("gain", "jitter", "kept"), [(0.2, 0, True), (0.005, 0, False), (0.02, 0.1, False)])
def test_only_a_win_beyond_the_noise_is_kept(folder, search, gain, jitter, kept):
    random, (_, down) = np.random.default_rng(0), search.products

    def scripted(work):
        work()
        seconds = 1 - gain * (down.tiles[search.load] == FAST)
        return lambda: seconds + jitter * random.random()

    table = tables.new_table(CARD)
    assert not tune.is_done(search, table)
    [(_, verdict)] = tune.tune([search], scripted, table, folder / "tuned.json")
    assert verdict.outputs_match
    assert (down_tile(1) == FAST) == kept
    assert tune.is_done(search, tables.read_table(folder / "tuned.json"))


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
    table, keys = tables.new_table(CARD), [product.tuning_key(search.load) for product in search.products]
    table.tiles = {key: {1: tables.fields_of(FAST)} for key in keys}
    assert tune.is_done(search, table)
    table.tiles[keys[1]][1] = {"heigth": 32}
    assert not tune.is_done(search, table)


@pytest.mark.parametrize("edit", [{"device": "Card"}, {"triton": "0.1"}])
def test_results_are_not_added_to_a_table_that_is_for_something_else(folder, edit):
    store(folder / tables.file_name(tables.new_table(CARD)), {8: FAST}, **edit)
    with pytest.raises(StartupError, match="move it away: it is for"):
        tune._table_to_add_to(folder, CARD)


CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.mark.parametrize(
    ("flags", "shape", "share"),
    [([], (16, 256, 256), 1), (["-dp", "4", "-ep"], (4, 256, 256), 0.25), (["-tp", "2"], (16, 128, 256), 1)],
)
def test_shapes_are_those_of_one_rank(folder, flags, shape, share):
    [spec] = shapes_for(folder, CONFIG, *flags)
    assert (spec.gate.shape, spec.gate.format, spec.live_share) == (shape, "fp8 128x128", share)


def shapes_for(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return expert_shapes(parse_settings([str(folder), "--load-format", "dummy", *flags]))


@pytest.mark.parametrize("layout", [("-dp", "3"), ("-dp", "3", "-tp", "2")])
def test_an_uneven_split_has_both_its_shapes_tuned(folder, layout):
    counts = [spec.gate.shape[0] for spec in shapes_for(folder, CONFIG, *layout, "-ep")]
    assert counts == ([2, 3] if "-tp" in layout else [5, 6])


def test_every_count_of_a_placement_is_tuned(folder):
    held = [range(5), range(5, 12), range(10, 16), range(5)]
    layers = {"model.layers.0.mlp.experts": list(map(list, held))}
    (folder / "placed").write_text(json.dumps({"version": 1, "layers": layers}))
    specs = shapes_for(folder, CONFIG, "-dp", "4", "-ep", "--expert-placement", str(folder / "placed"))
    # The layer that it does not name is spread evenly.
    assert sorted((spec.gate.shape[0], 16 * spec.live_share) for spec in specs) == [
        (n, n) for n in range(4, 8)
    ]


def test_a_draft_head_in_another_format_is_tuned_too(folder):
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.2*"]}
    config = DEEPSEEK_V3 | {"num_nextn_predict_layers": 1, "quantization_config": nvfp4}
    drafts = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'
    assert [spec.gate.format for spec in shapes_for(folder, config)] == ["nvfp4"]
    assert [spec.gate.format for spec in shapes_for(folder, config, *drafts)] == ["nvfp4", "bfloat16"]


@pytest.mark.parametrize(
    ("counts", "complaint"), [([[1, 1, 0, 0]], "have 4 experts, not 16"), ([[0] * 16], "hold no tokens")]
)
def test_traces_that_cannot_be_used_are_refused(folder, counts, complaint):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    write_steps(folder / "expert-steps-0.safetensors", {"layer": np.array(counts, np.int32)})
    with pytest.raises(StartupError, match=complaint):
        tune.main([str(folder), "-dp", "4", "-ep", "--traces", str(folder)])


def small_experts(shape, selector):
    spec = replace(SPEC, live_share=shape.live_share)
    return TritonExperts(spec, TARGET), spec


@pytest.fixture
def model(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    (model / "config.json").write_text(json.dumps(CONFIG | {"num_experts": 4}))
    return model


@pytest.fixture
def output(model, monkeypatch, capsys):
    """Runs the command on two buckets of a pretend card."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: CARD)
    monkeypatch.setattr(tune, "BUCKETS", (1, 2))
    monkeypatch.setattr(Target, "detect", lambda device: TARGET)
    monkeypatch.setattr(tune, "_with_random_weights", small_experts)
    monkeypatch.setattr(tune, "compile_ahead", lambda launch: None)
    monkeypatch.setattr(BucketSearch, "run", lambda *_: Verdict((FAST, FAST), 2e-5, 1e-5, 0, True))

    def output(*flags):
        capsys.readouterr()  # what a stopped run printed
        assert tune.main([str(model), *flags]) == 0
        return " ".join(capsys.readouterr().out.split())

    return output


def test_it_says_what_it_tunes_on_and_what_it_skips(model, output):
    write_steps(model / "expert-steps-0.safetensors", {"layer": np.array([[1, 1, 0, 0]] * 3, np.int32)})
    assert "Tuning on a skewed synthetic load" in output()
    skipped = output("--traces", str(model))
    assert "2 of 2 buckets are tuned already. --again" in skipped and "Tuning on" not in skipped
    assert "Tuning on the traces (layers: 1, steps: 3)" in output("--traces", str(model), "--again")


def test_a_noisy_bucket_is_left_for_the_next_run(output, monkeypatch):
    with monkeypatch.context() as patch:
        # A busy H200's figures, after an idle one's.
        times = [(548.8e-6, 467.1e-6, 429.5e-6), (24.5e-6, 25.1e-6, 1.4e-6)]
        patch.setattr(BucketSearch, "run", lambda *_: Verdict((FAST, FAST), *times.pop(), True))
        noisy = output()
    assert noisy.count("too noisy") == 1 and "The noisy buckets are not saved" in noisy
    again = output()
    assert "1 of 2 buckets are tuned already" in again and "noisy" not in again.split("The table is")[0]


def test_a_run_that_starts_over_and_is_stopped_goes_on_from_there(output, monkeypatch):
    two_shapes = "-dp", "3", "-ep"
    output()
    output(*two_shapes)
    with monkeypatch.context() as patch:
        verdicts = [Verdict((FAST, FAST), 2e-5, 1e-5, 0, True)]
        patch.setattr(BucketSearch, "run", lambda *_: verdicts.pop())
        with pytest.raises(IndexError):
            output(*two_shapes, "--again")
    resumed = output(*two_shapes)
    assert resumed.count("Tuning on") == 2 and "1 of 2 buckets are tuned already" in resumed
    assert "2 of 2 buckets are tuned already" in output()


@pytest.mark.parametrize("inner", [".", "inner"])
def test_a_folder_that_may_not_be_written_is_refused(folder, inner):
    with locked(folder), pytest.raises(StartupError, match=r"Cannot write to .*: Permission denied"):
        tune._table_to_add_to(folder / inner, CARD)


def test_without_a_gpu_it_says_so(folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match="needs a GPU"):
        tune.main([str(folder)])
