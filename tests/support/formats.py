"""Rewrites an unquantised checkpoint with each publisher's tensor names, types and config."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from safetensors.torch import save_file

from moeserve_kernels.formats.quantize import quantize_fp8, quantize_mxfp4, quantize_nvfp4

PROJECTION = re.compile(r"(.*(_proj|_proj_with_mqa|_proj_qkvz?|_proj_z|put_linear))\.weight")
STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
INPUT_PEAK = 24.0


def native(matrix, block=(128, 128), power_of_two=False):
    weight = quantize_fp8(matrix, block, power_of_two)
    return weight, {"weight": weight.values, "weight_scale_inv": weight.scales}


def exponents(matrix, block):
    weight, _ = native(matrix, block, power_of_two=True)
    return weight, {"weight": weight.values, "scale": weight.scales.to(torch.float8_e8m0fnu)}


def rounded_scales(matrix, block):
    weight = quantize_fp8(matrix, block)
    weight = replace(weight, scales=weight.scales.bfloat16().float())
    return weight, {"weight": weight.values, "weight_scale": weight.scales.bfloat16()}


def per_tensor(matrix):
    weight = quantize_fp8(matrix, tuple(matrix.shape))
    scales = {"weight_scale": weight.scales.reshape(()), "input_scale": torch.tensor(INPUT_PEAK / 448)}
    return weight, {"weight": weight.values} | scales


def four_axes(matrix):
    weight = quantize_fp8(matrix)
    return weight, {"weight": weight.values, "weight_scale": weight.scales[:, None, :, None]}


def modelopt_nvfp4(matrix):
    weight = quantize_nvfp4(matrix)
    scales = {"weight_scale_2": weight.row_scales[0], "input_scale": torch.tensor(INPUT_PEAK / 2688)}
    return weight, {"weight": weight.packed, "weight_scale": weight.scales} | scales


def packed_nvfp4(matrix):
    weight = quantize_nvfp4(matrix)
    scales = {"weight_scale": weight.scales, "weight_global_scale": 1 / weight.row_scales[:1]}
    return weight, {"weight_packed": weight.packed} | scales


def mxfp4(matrix):
    weight = quantize_mxfp4(matrix)
    return weight, {
        "weight": weight.packed.view(torch.int8),
        "scale": weight.scales.view(torch.float8_e8m0fnu),
    }


def fp8_config(size=128, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [size, size]} | more


def compressed_tensors_config(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}, "ignore": ["lm_head"]}


def modelopt_config(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


@dataclass(frozen=True)
class Format:
    encode: Callable
    config: dict = field(default_factory=dict)
    side_file: dict = field(default_factory=dict)
    encode_experts: Callable | None = None


QUANTIZED = {
    "fp8": Format(native, fp8_config()),
    "fp8-ue8m0": Format(lambda matrix: native(matrix, power_of_two=True), fp8_config(scale_fmt="ue8m0")),
    "fp8-32": Format(lambda matrix: exponents(matrix, (32, 32)), fp8_config(32, scale_fmt="ue8m0")),
    "mxfp4": Format(
        lambda matrix: exponents(matrix, (128, 128)),
        fp8_config(scale_fmt="ue8m0", expert_dtype="fp4"),
        encode_experts=mxfp4,
    ),
    "nvfp4": Format(modelopt_nvfp4, side_file={"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}),
    "modelopt-fp8": Format(per_tensor, modelopt_config("FP8")),
    "modelopt-fp8-block": Format(four_axes, modelopt_config("fp8_pb_wo")),
    "ct-fp8-block": Format(
        lambda matrix: rounded_scales(matrix, (128, 128)),
        compressed_tensors_config(num_bits=8, block_structure=[128, 128]),
    ),
    "ct-fp8-channel": Format(
        lambda matrix: rounded_scales(matrix, (1, matrix.shape[1])), compressed_tensors_config(num_bits=8)
    ),
    "ct-nvfp4": Format(packed_nvfp4, compressed_tensors_config(num_bits=4, group_size=16)),
}
FORMATS = ("bf16", "float32", *QUANTIZED)


def quantize_checkpoint(folder, tensors, name):
    """Overwrite the folder's weights and config, and return each changed tensor dequantised."""
    format, written, dequantized = QUANTIZED[name], {}, {}
    config = json.loads((folder / "config.json").read_text())

    def store(module, matrix):
        encode = format.encode_experts if format.encode_experts and ".experts." in module else format.encode
        weight, parts = encode(matrix)
        written.update({f"{module}.{part}": value.clone() for part, value in parts.items()})
        return weight.dequantize()

    for key, value in tensors.items():
        if value.dim() == 3 and (PROJECTION.fullmatch(key) or STACK.fullmatch(key)):
            transposed = config["model_type"].startswith("llama4")
            stack = _store_each_expert(store, key, value.mT if transposed else value)
            dequantized[key] = stack.mT.contiguous() if transposed else stack
        elif match := PROJECTION.fullmatch(key):
            dequantized[key] = store(match[1], value)
        else:
            written[key] = value
    save_file(written, folder / "model.safetensors", {"format": "pt"})
    if format.config:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": format.config}))
    if format.side_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": format.side_file}))
    return dequantized


def _store_each_expert(store, key, stack):
    """The quantisation tools split a stack into a module for each expert and projection."""
    experts = re.sub(r"\.(experts\.\w+|\w+_linear\.weight)$", ".experts", key)
    names = ("gate_proj", "up_proj") if re.search("gate_up_proj|input_linear", key) else ("down_proj",)
    return torch.stack(
        [
            torch.cat(
                [
                    store(f"{experts}.{index}.{name}", matrix.contiguous())
                    for name, matrix in zip(names, expert.chunk(len(names)), strict=True)
                ]
            )
            for index, expert in enumerate(stack)
        ]
    )
