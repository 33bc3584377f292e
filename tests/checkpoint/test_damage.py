"""A damaged or unsupported checkpoint stops the load with one sentence that names the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.errors import StartupError
from tests.support.checkpoints import forward_logprobs, load_exact, write_checkpoint

UP = "model.layers.1.mlp.experts.3.up_proj"
QUERIES = "model.layers.0.self_attn.q_proj"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    formats = ("bf16", "fp8", "nvfp4", "ct-nvfp4")
    return {format: write_checkpoint(tmp_path_factory.mktemp("damage"), format=format) for format in formats}


@pytest.fixture
def copy(originals, tmp_path):
    return lambda format="fp8": shutil.copytree(originals[format].folder, tmp_path / "copy")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load_exact(folder, **settings)
    message = str(caught.value)
    assert message.endswith(".") and "\n" not in message
    return message


def split_in_two(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return files


@pytest.mark.parametrize(
    ("format", "name", "value"),
    [
        ("fp8", "model.norm.weight", None),
        ("fp8", "lm_head.weight", None),
        ("fp8", f"{UP}.weight", None),
        ("fp8", f"{UP}.weight_scale_inv", None),
        ("fp8", f"{QUERIES}.weight_scale_inv", None),
        ("nvfp4", f"{UP}.weight_scale_2", None),
        ("nvfp4", f"{QUERIES}.weight_scale_2", None),
        ("ct-nvfp4", f"{QUERIES}.weight_global_scale", None),
        ("fp8", "model.norm.weight", torch.ones(127)),
        ("fp8", f"{QUERIES}.weight", torch.ones(128, 256).to(torch.float8_e4m3fn)),
        ("fp8", f"{QUERIES}.weight_scale_inv", torch.ones(4, 2)),
        ("fp8", f"{QUERIES}.weight_scale_inv", torch.ones(1, 1)),
        ("fp8", f"{UP}.weight_scale_inv", torch.ones(2, 1)),
        ("nvfp4", f"{QUERIES}.weight_scale", torch.ones(256, 4).to(torch.float8_e4m3fn)),
        ("nvfp4", f"{QUERIES}.weight_scale", torch.ones(256, 8)),
        ("fp8", f"{QUERIES}.weight", torch.ones(256, 128).to(torch.float8_e5m2)),
        ("fp8", f"{QUERIES}.weight", torch.ones(256, 128, dtype=torch.int8)),
        ("fp8", f"{UP}.weight", torch.ones(64, 128).bfloat16()),
        ("fp8", "model.embed_tokens.weight", torch.ones(320, 128).to(torch.float8_e4m3fn)),
        ("fp8", f"{UP}.weight_scale_inv", torch.full((1, 1), torch.nan)),
        ("ct-nvfp4", f"{UP}.weight_global_scale", torch.zeros(1)),
        ("fp8", f"{QUERIES}.bias", torch.ones(256)),
        ("fp8", f"{QUERIES}.weight_scale", torch.ones(2, 1)),
        ("fp8", "model.layers.1.mlp.experts.8.up_proj.weight", torch.ones(64, 128)),
        ("nvfp4", f"{QUERIES}.pre_quant_scale", torch.ones(128)),
        ("bf16", f"{QUERIES}.weight_scale_inv", torch.ones(2, 1)),
    ],
)
def test_a_missing_misshapen_or_unused_tensor_is_named(copy, format, name, value):
    path = copy(format) / "model.safetensors"
    tensors = load_file(path) | {name: value}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, path)
    assert name in refusal(path.parent)


@pytest.mark.parametrize(
    ("format", "name", "value"),
    [
        ("bf16", f"{UP}.weight", torch.nan),
        ("bf16", f"{QUERIES}.weight", -torch.inf),
        ("bf16", "model.layers.1.mlp.gate.weight", torch.inf),
        ("bf16", "model.embed_tokens.weight", torch.nan),
        ("bf16", "model.norm.weight", torch.inf),
        ("fp8", f"{UP}.weight", torch.nan),
        ("fp8", f"{QUERIES}.weight", -torch.nan),
        ("nvfp4", f"{UP}.weight_scale", torch.nan),
    ],
)
def test_one_value_that_is_not_finite_is_named(copy, format, name, value):
    path = copy(format) / "model.safetensors"
    tensors = load_file(path)
    values = tensors[name].float()
    values.view(-1)[-3] = value
    save_file(tensors | {name: values.to(tensors[name].dtype)}, path)
    assert f"{name} holds an infinity or a NaN" in refusal(path.parent)
    if format == "bf16":
        assert name in refusal(path.parent, quantization="fp8")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html></html>", "not a safetensors file"),
        (lambda data: data[:20] + b"\xff\0" + data[22:], "damaged header"),
        (lambda data: data.replace(b'"shape":[128]', b'"shape":[129]', 1), "damaged header"),
        (lambda data: data.replace(b'"BF16"', b'"C128"', 1), "C128"),
    ],
)
def test_a_damaged_file(copy, damage, cause):
    path = copy() / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(path.parent)
    assert cause in message and path.name in message


def test_shards_load_with_or_without_their_index_and_through_links(copy, originals, tmp_path):
    folder, tokens = copy(), list(range(4, 20))
    split_in_two(folder)
    (folder / "part-0.safetensors").rename(tmp_path / "blob")
    (folder / "part-0.safetensors").symlink_to(tmp_path / "blob")
    (folder / "._part-1.safetensors").write_text("what macOS leaves on a copied folder")
    expected = originals["fp8"].logprobs(tokens)
    torch.testing.assert_close(forward_logprobs(load_exact(folder), tokens), expected, atol=1e-3, rtol=0)
    (folder / INDEX).unlink()
    torch.testing.assert_close(forward_logprobs(load_exact(folder), tokens), expected, atol=1e-3, rtol=0)


def test_a_missing_shard(copy):
    split_in_two(folder := copy())
    (folder / "part-1.safetensors").unlink()
    assert "part-1.safetensors" in refusal(folder)


def test_an_index_left_from_another_checkpoint(copy, originals):
    split_in_two(folder := copy())
    for shard in folder.glob("part-*"):
        shard.unlink()
    assert "download it again" in refusal(folder)
    shutil.copy(originals["fp8"].folder / "model.safetensors", folder)
    assert "delete the index" in refusal(folder)


def test_two_files_that_hold_the_same_tensor(copy):
    split_in_two(folder := copy())
    (folder / INDEX).unlink()
    shutil.copy(folder / "part-0.safetensors", folder / "old.safetensors")
    assert "in both" in refusal(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_point_outside_its_folder(copy, tmp_path, absolute):
    files = split_in_two(folder := copy())
    moved = (folder / "part-0.safetensors").rename(tmp_path / "part-0.safetensors")
    outside = str(moved) if absolute else f"../{moved.name}"
    files = {name: outside if file == moved.name else file for name, file in files.items()}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    assert "outside the checkpoint's folder" in refusal(folder)


def test_other_kinds_of_weight_file(copy):
    folder = copy("bf16")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal(folder)
    (folder / "pytorch_model.bin").unlink()
    assert "--load-format dummy" in refusal(folder)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"use_sliding_window": True, "sliding_window": 64}, "sliding_window"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scalling": {"type": "yarn", "factor": 2}}, "nearest is rope_scaling"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"num_key_value_heads": None}, "num_key_value_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"quantization_config": "fp8"}, "quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
    ],
)
def test_a_config_that_cannot_be_served(originals, overrides, cause):
    assert cause in refusal(originals["fp8"].folder, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"config_groups": {"a": {"weights": {"num_bits": 4, "type": "int", "group_size": 16}}}},
            "4-bit int",
        ),
        ({"config_groups": {"a": {"weights": {"num_bits": 8, "type": "int"}}}}, "8-bit int"),
        ({"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "transform"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_compressed_tensors_that_cannot_be_served(originals, settings, cause):
    overrides = {"quantization_config": {"quant_method": "compressed-tensors"} | settings}
    assert cause in refusal(originals["ct-nvfp4"].folder, hf_overrides=overrides)
