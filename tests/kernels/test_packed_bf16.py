"""BF16 weights in 12 bits. Without a GPU the kernel is emulated."""

import pytest
import torch

from moeserve.engine.startup.packing import PackingSelector
from moeserve.parallel.group import Group
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm import LINEAR, Linear, LinearSpec, hopper_bf16
from moeserve_kernels.ops.gemm.hopper_bf16 import HopperBf16Linear
from tests.kernels.test_gemm import fill_free_memory_with_nan, with_outliers
from tests.support.matching import assert_matches

pytestmark = pytest.mark.usefixtures("hopper")
gpu = pytest.mark.gpu


class Packed(HopperBf16Linear):
    def __init__(self, spec, target):
        super().__init__(spec, target)
        assert self.pack()


def test_every_weight_comes_back_exactly(target):
    """Rows of all sizes, each spread over 30 octaves, with a row of zeros and some lone ones."""
    generator = torch.Generator().manual_seed(0)
    octaves = torch.randint(-15, 15, (21, 64), generator=generator) + torch.arange(-50, 55, 5)[:, None]
    weight = (1 + torch.rand(21, 64, generator=generator)) * 2.0**octaves
    weight *= torch.randint(-3, 4, weight.shape, generator=generator).sign()
    weight[7] = 0
    weight = weight.bfloat16().to(target.device)
    linear = Packed(LinearSpec(DenseWeight(weight), float32_output=True), target)
    one_hot = torch.eye(64, dtype=torch.bfloat16, device=target.device)
    assert torch.equal(torch.cat([linear(rows) for rows in one_hot.split(8)]), weight.float().T)


@pytest.mark.parametrize(
    ("outputs", "inputs", "counts"),
    [
        (40, 1216, [3]),
        pytest.param(16480, 2560, [1, 8, 9, 16], marks=gpu),
        pytest.param(2560, 6144, [1, 8, 9, 16], marks=gpu),
        pytest.param(300_001, 5120, [1, 16], marks=gpu, id="past 2^31"),
    ],
)
def test_it_matches(target, outputs, inputs, counts):
    spec = LinearSpec(random_weight("bf16", outputs, inputs, device=target.device), outputs % 2 == 1)
    if target.device.type == "cuda":
        fill_free_memory_with_nan()

    def run(linear):
        return torch.cat([linear(with_outliers(linear.target, tokens, inputs)) for tokens in counts])

    assert_matches(Packed, Linear, spec, target, run)


@pytest.mark.parametrize(("fault", "packed"), [(False, [1, 0, 0, 1]), (True, [0, 0, 0, 0])])
def test_start_up_packs_what_fits_and_passes_its_check(target, monkeypatch, fault, packed):
    monkeypatch.setattr(hopper_bf16, "SMALLEST_PACKED_BYTES", 0)
    for kernel in Linear, HopperBf16Linear:
        monkeypatch.setattr(kernel, "largest_probe", 1)
    if fault:
        pack = hopper_bf16.pack
        monkeypatch.setattr(hopper_bf16, "pack", lambda weight: pack(weight.flip(0)))
    weights = [random_weight("bf16", rows, 192, device=target.device) for rows in (16, 16, 32, 32)]
    weights[2].values[0, 1:] = 0  # too many escapes
    selector = PackingSelector(target)
    layers = [selector.build(LINEAR, LinearSpec(weight)) for weight in weights]
    spent = selector.pack(spare=10 * 50 * 288, ranks=Group())
    assert [layer.few_tokens.packed is not None for layer in layers] == packed
    assert spent == (0 if fault else 48 * 288)
