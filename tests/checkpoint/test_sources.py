"""Shares of a weight, in every format and from both sources."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.checkpoint import reader
from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.cuts import SplitBlockError
from moeserve.checkpoint.quantization import Quantization
from moeserve.checkpoint.stored import StoredWeights
from moeserve.config.model import ModelSettings
from moeserve.loader.model_loader import ModelLoader
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.quantize import quantize_fp8
from tests.support.checkpoints import FORMATS, write_checkpoint

EXPERTS = "model.layers.0.mlp.experts"
SHAPE = 320, 128  # of a gate: two and a half blocks


@pytest.fixture(scope="module", params=FORMATS)
def checkpoint(request, tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": SHAPE[0]}
    return write_checkpoint(tmp_path_factory.mktemp("sources"), format=request.param, **sizes)


@pytest.fixture
def opened(device):
    def open_source(folder, **settings):
        return ModelLoader(ModelSettings(str(folder), **settings)).weights(Target.detect(device).exact())

    return open_source


@pytest.mark.parametrize("rows", [slice(0, 128), slice(128, 320)])
def test_a_share_of_the_experts(checkpoint, opened, rows, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 5000)  # so that threads and several windows take part
    monkeypatch.setattr(reader, "WINDOW_BYTES", 23_000)
    chosen = [2, 0, 2]
    with opened(checkpoint.folder) as source:
        source.skip("*")
        gate, up, down = (
            weight.dequantize().cpu() for weight in source.experts(EXPERTS, 3, SHAPE, chosen, rows)
        )

    def whole(name):
        return torch.stack([checkpoint.dequantized[f"{EXPERTS}.{i}.{name}.weight"] for i in chosen])

    torch.testing.assert_close(gate, whole("gate_proj")[:, rows], rtol=1e-6, atol=0)
    torch.testing.assert_close(up, whole("up_proj")[:, rows], rtol=1e-6, atol=0)
    torch.testing.assert_close(down, whole("down_proj")[:, :, rows], rtol=1e-6, atol=0)


def test_rows_may_start_inside_a_block(checkpoint, opened):
    name, rows = "model.layers.0.self_attn.q_proj", slice(100, 200)
    with opened(checkpoint.folder) as source:
        source.skip("*")
        weight = source.linear(name, (256, 128), rows).dequantize().cpu()
        widened = source.tensor(f"{name}.weight", (256, 128), torch.float32, rows).cpu()
    torch.testing.assert_close(weight, checkpoint.dequantized[f"{name}.weight"][rows], rtol=1e-6, atol=0)
    assert torch.equal(weight, widened)


def test_the_config_predicts_the_formats_and_the_cuts_that_fail(checkpoint, opened):
    def outcomes(load_format):
        with opened(checkpoint.folder, load_format=load_format) as source:
            source.skip("*")
            weights = [*source.experts(EXPERTS, 3, SHAPE, [0]), source.linear("lm_head", (320, 128))]
            found = [weight.format.removeprefix("b").replace("16", "32") for weight in weights]
            for width in (8, 16, 32, 64):
                try:
                    source.experts(EXPERTS, 3, SHAPE, [0], slice(0, width))
                except SplitBlockError:
                    found.append(width)
            return found

    assert outcomes("dummy") == outcomes("auto")


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_dummy_shares_are_parts_of_one_model(tmp_path, opened, quantization):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1).folder
    (folder / "model.safetensors").unlink()

    def down(chosen, rows, seed=0):
        with opened(folder, load_format="dummy", quantization=quantization, seed=seed) as source:
            return source.experts(EXPERTS, 3, SHAPE, chosen, rows)[2].dequantize()

    whole = down([0, 1, 2], slice(None))
    assert torch.equal(down([2], slice(128, 256)), whole[2:, :, 128:256])
    assert not torch.equal(whole[0], whole[1])
    assert not torch.equal(down([0], slice(None), seed=1), whole[:1])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("width", "channels"), [(32, 64), (32, 32), (48, 64)])
def test_stacked_experts_lie_either_way_round(tmp_path, device, transposed, width, channels):
    gate_up, down = torch.randn(3, 2 * width, channels), torch.randn(3, channels, width)
    stacks = {"x.gate_up_proj": gate_up, "x.down_proj": down}
    save_file(
        {n: (w.mT if transposed else w).contiguous() for n, w in stacks.items()}, tmp_path / "a.safetensors"
    )
    source = StoredWeights(Catalog(tmp_path), Quantization(), Target.detect(device).exact())
    weights = source.experts("x", 3, (width, channels), [2, 1], slice(16, 32))
    source.finish()
    source.close()
    expected = gate_up[[2, 1], 16:32], gate_up[[2, 1], width + 16 : width + 32], down[[2, 1], :, 16:32]
    assert all(torch.equal(weight.values.cpu(), part) for weight, part in zip(weights, expected, strict=True))


def test_stacked_fp8_experts_whose_halves_share_a_block(tmp_path, opened):
    folder = write_checkpoint(tmp_path, format="fp8", num_hidden_layers=1).folder
    tensors = {k: v for k, v in load_file(folder / "model.safetensors").items() if ".experts." not in k}
    stacks = {
        "gate_up_proj": quantize_fp8(torch.randn(8, 384, 128)),
        "down_proj": quantize_fp8(torch.randn(8, 128, 192)),
    }
    for name, weight in stacks.items():
        tensors |= {f"{EXPERTS}.{name}": weight.values, f"{EXPERTS}.{name}_scale_inv": weight.scales}
    save_file(tensors, folder / "model.safetensors")
    with opened(folder) as source:
        source.skip("*")
        gate, up, down = (
            weight.dequantize().cpu() for weight in source.experts(EXPERTS, 8, (192, 128), range(8))
        )
    assert torch.equal(torch.cat((gate, up), dim=1), stacks["gate_up_proj"].dequantize())
    assert torch.equal(down, stacks["down_proj"].dequantize())
