import pytest
import torch
from safetensors.torch import save_file

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.dummy import DummyWeights
from moeserve.checkpoint.quantization import Quantization, read_quantization
from moeserve.checkpoint.stored import StoredWeights
from moeserve.errors import StartupError
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.quantize import quantize_nvfp4
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_LOOKUP
from tests.support.formats import mxfp4

CPU = Target.detect("cpu")
VALUES = torch.randn(100, 64).to(torch.float8_e4m3fn)
EXPONENTS = torch.randint(120, 130, (100, 2), dtype=torch.uint8)


def source(folder, target=CPU, **tensors):
    save_file({f"table.{part}": value for part, value in tensors.items()}, folder / "model.safetensors")
    return StoredWeights(Catalog(folder), Quantization(), target)


def test_a_table_is_the_file_itself_and_not_a_copy(tmp_path):
    weights = source(tmp_path, weight=VALUES, scale=EXPONENTS.view(torch.float8_e8m0fnu))
    table = weights.host_table("table", (100, 64))
    weights.finish()
    assert torch.equal(table.values.float(), VALUES.float()) and torch.equal(table.scales, EXPONENTS)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(Catalog(tmp_path).tensors["table.scale"].offset)
        file.write(b"\x07")
    assert table.scales[0, 0] == 7


def test_fp8_values_need_their_scales(tmp_path):
    with pytest.raises(StartupError, match=r"table\.scale"):
        source(tmp_path, weight=VALUES).host_table("table", (100, 64))


def test_a_dummy_table_is_random_and_finite():
    values = DummyWeights(Quantization(), CPU).host_table("table", (100, 64)).values.float()
    assert values.abs().max() <= 2 and len(values.unique()) > 100


def fp4_table(format, channels):
    """The tensors as published, and their values. NVFP4 comes in shards, under one more scale."""
    dense = torch.randn(100, channels, generator=torch.Generator().manual_seed(0)) * torch.rand(100, 1)
    if format == "mxfp4":
        weight, parts = mxfp4(dense)
        return parts, weight.dequantize()
    weight = quantize_nvfp4(dense)
    parts = {"weight_scale_2": weight.row_scales[:1].clone()}
    for number, rows in enumerate((slice(40), slice(40, 80), slice(80, 100))):
        parts[f"shard_{number}.weight"] = weight.packed[rows].clone()
        parts[f"shard_{number}.weight_scale"] = weight.scales[rows].clone()
    return parts, weight.dequantize()


@pytest.mark.parametrize(("format", "channels"), [("mxfp4", 256), ("nvfp4", 160)])
def test_fp4_rows_are_looked_up(tmp_path, device, format, channels):
    (parts, values), target = fp4_table(format, channels), Target.detect(device)
    weights = source(tmp_path, target, **parts)
    table, rows = weights.host_table("table", (100, channels)), torch.arange(100).flip(0).view(20, 5)
    weights.finish()
    for kernel in (NGRAM_LOOKUP.reference, *NGRAM_LOOKUP.kernels):
        found = kernel(table, target)(rows.to(device)).cpu().float()
        torch.testing.assert_close(found, values[rows].flatten(1), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("format", "part", "byte"), [("mxfp4", "scale", 0xFF), ("nvfp4", "shard_2.weight_scale", 0x7F)]
)
def test_a_nan_in_a_table_is_named(tmp_path, format, part, byte):
    parts, _ = fp4_table(format, 64)
    parts[part].view(torch.uint8)[3, 1] = byte
    with pytest.raises(StartupError, match=f"table.{part} holds"):
        source(tmp_path, **parts).host_table("table", (100, 64))


@pytest.mark.parametrize("lost", ["weight_scale_2", "shard_1.weight_scale"])
def test_an_nvfp4_table_needs_all_its_scales(tmp_path, lost):
    parts, _ = fp4_table("nvfp4", 64)
    del parts[lost]
    with pytest.raises(StartupError, match=lost):
        source(tmp_path, **parts).host_table("table", (100, 64))


@pytest.mark.parametrize(
    ("config", "name", "format"),
    [
        (
            {"quantization_config": {"quant_method": "fp8", "engram_embed_quant": "mxfp4"}},
            "1.engram.embed",
            "mxfp4",
        ),
        ({"ple_embedding_dtype": "nvfp4"}, "1.ple.ngram_embedding", "nvfp4"),
    ],
)
def test_the_config_foresees_a_tables_format(config, name, format):
    table = DummyWeights(read_quantization(config, {}), CPU).host_table(name, (100, 64))
    assert (
        table.format == format
        and NGRAM_LOOKUP.reference(table, CPU)(torch.arange(100)[None]).isfinite().all()
    )
