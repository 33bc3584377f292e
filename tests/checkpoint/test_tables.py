import pytest
import torch
from safetensors.torch import save_file

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.dummy import DummyWeights
from moeserve.checkpoint.quantization import Quantization
from moeserve.checkpoint.stored import StoredWeights
from moeserve.errors import StartupError
from moeserve_kernels.core.target import Target

CPU = Target.detect("cpu")
VALUES = torch.randn(100, 64).to(torch.float8_e4m3fn)
EXPONENTS = torch.randint(120, 130, (100, 2), dtype=torch.uint8)


def source(folder, **tensors):
    save_file({f"table.{part}": value for part, value in tensors.items()}, folder / "model.safetensors")
    return StoredWeights(Catalog(folder), Quantization(), CPU)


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
