"""Checkpoints that llm-compressor, ModelOpt and transformers wrote, against transformers."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.quantization import read_quantization
from moeserve.checkpoint.stored import StoredWeights
from moeserve.config.model import ModelSettings
from moeserve.loader.model_loader import ModelLoader, load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import forward_logprobs, load_exact

OFFICIAL = Path(__file__).parents[1] / "fixtures" / "official"
CASES = sorted(path.name for path in OFFICIAL.iterdir() if path.is_dir())
CPU = Target.detect("cpu").exact()


def worst_error(loaded, folder, device="cpu"):
    expected = np.load(folder / "expected.npz")
    actual = forward_logprobs(loaded, expected["token_ids"].tolist(), device)
    return float((actual - torch.from_numpy(expected["logprobs"])).abs().max())


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(case, device):
    assert worst_error(load_exact(OFFICIAL / case, device), OFFICIAL / case, device) < 1e-3


@pytest.mark.parametrize(
    ("block", "names", "dtypes"),
    [
        ((1, 32), ("weight", "scale"), (torch.int8, torch.float8_e8m0fnu)),
        ((1, 32), ("weight_packed", "weight_scale"), (torch.uint8, torch.uint8)),
        ((1, 32), ("weight", "weight_scale"), (torch.float8_e4m3fn, torch.uint8)),
        ((32, 32), ("weight", "scale"), (torch.float8_e4m3fn, torch.float8_e8m0fnu)),
        ((128, 128), ("weight", "scale"), (torch.float8_e4m3fn, torch.float8_e8m0fnu)),
    ],
    ids=["mxfp4", "ct-mxfp4", "mxfp8", "fp8-32", "fp8-128"],
)
def test_random_bytes_with_e8m0_scales_mean_what_they_do_to_transformers(tmp_path, block, names, dtypes):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    shape, fp4 = (256, 384), dtypes[0] != torch.float8_e4m3fn
    codes = torch.randint(256, (shape[0], shape[1] // (1 + fp4)), dtype=torch.uint8)
    values = codes.view(torch.int8) if fp4 else codes.masked_fill(codes % 128 == 127, 0).view(dtypes[0])
    exponents = torch.randint(100, 140, (shape[0] // block[0], shape[1] // block[1]), dtype=torch.uint8)
    scales = exponents.view(dtypes[1])
    save_file({f"x.{names[0]}": values.view(dtypes[0]), f"x.{names[1]}": scales}, tmp_path / "a.safetensors")
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    expected = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    with closing(StoredWeights(Catalog(tmp_path), read_quantization(declared, {}), CPU)) as source:
        for share in ((slice(None), slice(None)), (slice(40, 200), slice(128, 384))):
            assert torch.equal(source.linear("x", shape, *share).dequantize(), expected[share])


@pytest.mark.parametrize("dropped", ["hf_quant_config.json", "quantization_config"])
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mixed"])
def test_modelopt_may_be_declared_in_either_file(tmp_path, format, dropped):
    folder = shutil.copytree(OFFICIAL / f"deepseek_v3.modelopt-{format}", tmp_path / "copy")
    if dropped == "quantization_config":
        config = json.loads((folder / "config.json").read_text())
        del config[dropped]
        (folder / "config.json").write_text(json.dumps(config))
    else:
        (folder / dropped).unlink()
    assert ModelLoader(ModelSettings(str(folder))).quantization.method == "modelopt"
    assert worst_error(load_exact(folder), folder) < 1e-3


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen3_moe.ct-fp8-tensor", "k_scale", "v_scale"),
        ("qwen3_moe.modelopt-fp8", "k_proj.k_scale", "v_proj.v_scale"),
        ("deepseek_v3.ct-fp8-tensor", "k_scale", "v_scale"),
    ],
)
def test_cache_scales_are_the_checkpoints(case, key, value):
    attention, tensors = "model.layers.1.self_attn", load_file(OFFICIAL / case / "model.safetensors")
    with ModelLoader(ModelSettings(str(OFFICIAL / case))).weights(CPU) as source:
        source.skip("*")
        assert source.kv_scales(attention) == tuple(float(tensors[f"{attention}.{n}"]) for n in (key, value))


@pytest.mark.parametrize("case", ["qwen3_moe.ct-fp8-tensor", "deepseek_v3.ct-fp8-tensor"])
def test_an_fp8_cache_rounds_but_stays_close(case):
    loaded = load_model(ModelSettings(str(OFFICIAL / case)), Selector(CPU), fp8_cache=True)
    expected = np.load(OFFICIAL / case / "expected.npz")
    errors = (forward_logprobs(loaded, expected["token_ids"].tolist()).numpy() - expected["logprobs"]) ** 2
    assert 1e-3 < np.median(errors) ** 0.5 < 0.1


@pytest.mark.parametrize(
    ("case", "part", "as_multiplier"),
    [("modelopt-nvfp4", "input_scale", float), ("ct-nvfp4", "input_global_scale", lambda x: 1 / float(x))],
)
def test_a_rank_takes_the_largest_input_scale_of_all_experts(case, part, as_multiplier):
    folder, experts = OFFICIAL / f"qwen3_moe.{case}", "model.layers.0.mlp.experts"
    tensors = load_file(folder / "model.safetensors")
    scales = [as_multiplier(tensors[f"{experts}.{i}.down_proj.{part}"]) for i in range(4)]
    with ModelLoader(ModelSettings(str(folder))).weights(CPU) as source:
        source.skip("*")
        _, _, down = source.experts(experts, 4, (32, 64), [scales.index(min(scales))])
    assert down.input_scale == pytest.approx(max(scales))


def test_input_scales_are_ignored_where_the_config_says_w4a16():
    folder = OFFICIAL / "qwen3_moe.modelopt-mixed"
    experts = "model.layers.0.mlp.experts"
    blueprint = ModelLoader(ModelSettings(str(folder)))
    for algorithm, has_scale in (("NVFP4", True), ("W4A16_NVFP4", False)):
        side_file = {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {experts: {"quant_algo": algorithm}},
        }
        blueprint.quantization = read_quantization({}, side_file)
        with blueprint.weights(CPU) as source:
            source.skip("*")
            assert (source.experts(experts, 4, (32, 64), [0])[0].input_scale is not None) == has_scale
