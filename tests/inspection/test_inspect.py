import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moeserve.cli import main
from moeserve.cli.flags import parse_settings
from moeserve.cli.inspection.cards import find_card
from moeserve.config.model import ModelSettings
from moeserve.engine.startup.footprint import Footprints, choose_layout
from moeserve.loader.model_loader import ModelLoader, load_model
from moeserve.loader.preview import held_bytes, preview
from moeserve.loader.splits import layout_meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import write_checkpoint

OFFICIAL = Path(__file__).parents[1] / "fixtures" / "official"
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40960,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture
def inspect(capsys):
    def run(folder, *flags):
        assert main(["inspect", str(folder), "--gpu", "H100", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    return tmp_path


def test_a_config_is_enough(qwen, inspect):
    report = inspect(qwen, "--kv-cache-dtype", "fp8")
    assert (round(report["parameters"] / 1e8), round(report["active_parameters"] / 1e8)) == (305, 34)
    assert {"modules": "model.layers.*.mlp.experts", "format": "fp8 128x128", "count": 48} in report[
        "formats"
    ]
    assert "reference" not in {choice["kernel"] for choice in report["kernels"]}
    memory = report["memory"]
    assert memory["weight_bytes"] == pytest.approx(31.2e9, rel=0.01)
    assert memory["cache_bytes_per_token"] == 48 * 2 * 4 * 128
    assert memory["fits"] and report["smallest"] == memory


def test_redundant_experts_count_on_the_rank_that_holds_most(qwen, inspect):
    def weights(flags=""):
        line = f"-dp 4 -ep --hf-overrides.num_hidden_layers 1 {flags}"
        return inspect(qwen, *line.split())["memory"]["weight_bytes"]

    held = [[*range(32 * rank, 32 * rank + 32), *([0, 1, 2] if rank == 1 else [])] for rank in range(4)]
    placement = qwen / "placement.json"
    placement.write_text(json.dumps({"version": 1, "layers": {"model.layers.0.mlp.experts": held}}))
    plain, expert, five = weights(), 3 * 768 * 2048, "--enable-eplb --eplb-config.num_redundant_experts 5"
    assert weights(five) - plain == pytest.approx(2 * expert, rel=0.01)
    assert weights(f"--expert-placement {placement}") - plain == pytest.approx(3 * expert, rel=0.01)
    assert weights(f"{five} --record-expert-load {qwen}") == plain


def test_exchanges_take_their_memory_from_the_cache(qwen, inspect):
    def memory(flags):
        return inspect(qwen, "--gpu=H200", "--hf-overrides.num_hidden_layers=1", *flags.split())["memory"]

    lone, long, short = map(memory, ("", "-dp 8 -ep", "-dp 8 -ep --max-num-batched-tokens 512"))
    assert not lone["exchange_bytes"]
    # Each of a round's 32,768 slots has a packet, a reply, and a result from each of eight experts.
    assert long["exchange_bytes"] > 32768 * 2048 * (1 + 2 + 8 * 2) > 3 * short["exchange_bytes"]
    assert short["cache_bytes"] - long["cache_bytes"] == long["exchange_bytes"] - short["exchange_bytes"]


def test_the_portable_kernels_are_those_that_ada_gets(qwen, inspect):
    def kernels(*flags):
        report = inspect(qwen, "--hf-overrides.num_hidden_layers", "1", *flags)
        return [choice["kernel"] for choice in report["kernels"]]

    assert kernels("--kernel-backend", "portable") == kernels("--gpu", "L40S") != kernels()


def test_a_b300_has_a_b200s_kernels_and_more_room(qwen, inspect):
    old, new = (
        inspect(qwen, f"--gpu={name}", "--hf-overrides.num_hidden_layers=1") for name in ("B200", "B300")
    )
    assert new["kernels"] == old["kernels"]
    assert new["memory"]["cache_tokens"] > 1.4 * old["memory"]["cache_tokens"]


def test_the_text_names_the_flags_of_the_smallest_layout(qwen, capsys):
    assert main(["inspect", str(qwen), "--gpu", "rtx 4090"]) == 0
    text = capsys.readouterr().out
    assert "1 GPU (does not fit)" in text
    assert "2 GPUs: --tensor-parallel-size 2 --enable-expert-parallel" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", "V100"], "H200"),
        (["--gpu-memory", "nan"], "positive"),
        (
            ["-tp", "4", "--no-enable-expert-parallel", "--hf-overrides.num_hidden_layers", "1"],
            "may be 1, 2, or 4 with --enable-expert-parallel",
        ),
        (["--moe-backend", "absent"], "no experts kernel"),
    ],
)
def test_refusals(qwen, capsys, flags, cause):
    assert main(["inspect", str(qwen), *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "sharded"),
    [
        ("-dp 4", False),  # 29 of 69 GiB
        ("-dp 4 --gpu L40S", True),
        ("-dp 4 --kv-cache-memory-bytes 50G", True),
        ("-dp 4 --nnodes 2", True),
        ("-dp 4 --gpu L40S --no-enable-expert-parallel", False),
        ("-tp 2", False),
        ("-tp 4", True),  # a quarter of an expert's 768 is no whole number of blocks
    ],
)
def test_the_experts_are_sharded_where_they_must_be(qwen, flags, sharded):
    settings = parse_settings([str(qwen), *flags.replace("--gpu L40S", "").split()])
    loader, card = ModelLoader.of(settings), find_card("L40S" if "L40S" in flags else "H100")
    assert (
        choose_layout(settings, loader, Footprints(settings, loader, card)).enable_expert_parallel == sharded
    )


# transformers leaves DeepSeek's partial block unquantised without saying so, which no config can foresee.
UNDECLARED = {"deepseek_v3.fp8-block", "deepseek_v3.fp8-block-ue8m0"}


@pytest.mark.parametrize(
    "case", sorted({path.name for path in OFFICIAL.iterdir() if path.is_dir()} - UNDECLARED)
)
def test_the_config_alone_foresees_what_the_tools_wrote(tmp_path, inspect, case):
    shutil.copytree(OFFICIAL / case, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    foreseen, found = inspect(tmp_path), inspect(OFFICIAL / case)
    assert (foreseen["formats_from"], found["formats_from"]) == ("config", "tensors")
    assert foreseen["formats"] == found["formats"]
    assert foreseen["memory"] == found["memory"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("family", "format"), [("granitemoe", "bf16"), ("qwen3_moe", "fp8"), ("deepseek_v3", "nvfp4")]
)
def test_memory_is_what_loading_takes(tmp_path, inspect, family, format, ranks):
    """An H100's kernels lay out real weights on the CPU. benchmarks/loading.py asks a GPU's allocator."""
    write_checkpoint(tmp_path, family, format)
    settings, meshes = ModelSettings(str(tmp_path)), layout_meshes(ranks, ranks, last=True)
    h100 = Target(torch.device("meta"), capability=90, num_sms=132)
    choices = preview(ModelLoader(settings), Selector(h100), meshes).selector.choices
    loaded = load_model(
        settings, Selector(replace(h100, device=torch.device("cpu")), choices=choices), meshes
    )
    (tmp_path / "model.safetensors").unlink()
    report = inspect(tmp_path, "-tp", str(ranks), "-ep")
    assert report["memory"]["weight_bytes"] == pytest.approx(held_bytes(loaded, "cpu"), rel=0.01)


def test_views_and_closures_count_once():
    table = torch.zeros(100, 10)
    assert (
        held_bytes([table[:5], {"again": table.T}, lambda: table, torch.zeros(3, device="meta")], "cpu")
        == 4000
    )


# Worked out from each config: billions of parameters, GB of weights, KiB of cache a token, H200s needed.
PUBLISHED = {
    "Qwen--Qwen3-30B-A3B": (30.5, 61.1, 96, 1),
    "Qwen--Qwen3-30B-A3B-FP8": (30.5, 31.2, 96, 1),
    "Qwen--Qwen3-235B-A22B-FP8": (235, 236.4, 188, 2),
    "RedHatAI--Qwen3-30B-A3B-FP8-BLOCK": (30.5, 31.2, 96, 1),
    "RedHatAI--Qwen3-30B-A3B-NVFP4": (30.5, 18.1, 96, 1),
    "nvidia--Qwen3-30B-A3B-NVFP4": (30.5, 18.1, 96, 1),
    "nvidia--Qwen3-235B-A22B-NVFP4": (235, 134.1, 188, 2),
    "Qwen--Qwen3.5-35B-A3B": (35.1, 70.2, 20, 1),  # with the vision tower
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (35.1, 21.9, 20, 1),
    "Qwen--Qwen3.8-Flash-Next": (126, 251.5, 24.75, 2),
    "deepseek-ai--DeepSeek-V2-Lite": (15.7, 31.4, 30.4, 1),
    "deepseek-ai--DeepSeek-V3": (671, 673.2, 68.6, 8),
    "deepseek-ai--DeepSeek-R1": (671, 673.2, 68.6, 8),
    "nvidia--DeepSeek-V3-0324-NVFP4": (671, 396.8, 68.6, 4),
    "nvidia--DeepSeek-V3.1-NVFP4": (671, 386.5, 68.6, 4),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": (108, 215.5, 192, 2),
    "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": (108, 112.9, 192, 1),
}


@pytest.fixture
def published(tmp_path):
    """The folder has <org>--<model>.json, and ModelOpt's side file as <org>--<model>.hf_quant_config.json."""
    if "MOESERVE_TEST_CONFIGS" not in os.environ:
        pytest.skip("needs MOESERVE_TEST_CONFIGS")

    def folder_of(name):
        for path in Path(os.environ["MOESERVE_TEST_CONFIGS"]).iterdir():
            for suffix, file in ((".json", "config.json"), (".hf_quant_config.json", "hf_quant_config.json")):
                if path.name.replace(".reconstructed", "") == name + suffix:
                    shutil.copy(path, tmp_path / file)
        return tmp_path

    return folder_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "experts", "attention"),
    [
        ("deepseek-ai--DeepSeek-V4-Flash", 284, "mxfp4 ue8m0", "fp8 128x128 ue8m0"),
        ("deepseek-ai--DeepSeek-V4.1-Flash", 552, "mxfp4 ue8m0", "fp8 32x32 ue8m0"),
        ("nvidia--DeepSeek-V4-Flash-NVFP4", 284, "nvfp4", "fp8 128x128 ue8m0"),
        ("RedHatAI--DeepSeek-V4-Flash-NVFP4-FP8", 284, "nvfp4", "fp8 128x128"),
    ],
)
def test_published_mixtures_of_formats(published, inspect, name, parameters, experts, attention):
    report = inspect(published(name), "--gpu", "H200")
    formats = {
        entry["modules"].removeprefix("model.layers.*."): entry["format"] for entry in report["formats"]
    }
    assert report["parameters"] / 1e9 == pytest.approx(parameters, rel=0.005)
    assert (formats["ffn.experts"], formats["attn.wkv"]) == (experts, attention)
    assert formats["attn.compressor.wkv"] == "bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(published, inspect, name):
    parameters, weights, cache, gpus = PUBLISHED[name]
    report = inspect(published(name), "--gpu", "H200")
    layout = report["smallest"]["layout"]
    assert report["parameters"] / 1e9 == pytest.approx(parameters, rel=0.005)
    assert report["memory"]["weight_bytes"] / 1e9 == pytest.approx(weights, rel=0.01)
    assert report["memory"]["cache_bytes_per_token"] / 1024 == pytest.approx(cache, rel=0.005)
    assert layout["data_parallel_size"] * layout["tensor_parallel_size"] == gpus


@pytest.mark.slow
def test_flash_next_in_fp8_fits_four_tensor_parallel_ranks(published, inspect):
    path = published("Qwen--Qwen3.8-Flash-Next-FP8") / "config.json"
    config = json.loads(path.read_text())
    # The published list names these modules one by one, and a copy may hold only a sample of it.
    config["quantization_config"]["modules_to_not_convert"] = [
        "*_attn.*",
        "*.shared_expert.*",
        "*.ple.*_proj",
    ]
    path.write_text(json.dumps(config))
    report = inspect(path.parent, "-tp", "4", "-ep")
    assert report["memory"]["fits"] and "reference" not in {choice["kernel"] for choice in report["kernels"]}
    assert report["host_table_bytes"] / 1e9 == pytest.approx(51.2, rel=0.005)
    # In each of 12 layers: one of the two key heads, and a quarter of an index key.
    assert report["memory"]["cache_bytes_per_token"] == 12 * (1024 + 64)
