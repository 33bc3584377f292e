from dataclasses import replace
from itertools import product

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Activations, Fp8Format, quantize_rows
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.formats.weights import Fp4Weight
from moeserve_kernels.ops.gemm import (
    GROUPED_LINEAR,
    LINEAR,
    MLP,
    GroupedLinear,
    GroupedLinearSpec,
    Linear,
    LinearSpec,
    Mlp,
    MlpSpec,
)
from moeserve_kernels.ops.gemm.base import GemmLoad
from moeserve_kernels.ops.gemm.cpu import CpuGroupedLinear
from moeserve_kernels.ops.gemm.reference import round_to_nvfp4
from moeserve_kernels.ops.gemm.triton_fp4_inputs import quantize_fp4
from moeserve_kernels.ops.gemm.triton_linear import (
    NativeFp4Linear,
    TritonGroupedLinear,
    TritonLinear,
    TritonMlp,
)
from tests.support.matching import assert_matches

FORMATS = ["bf16", "fp8", "fp8-ue8m0", "fp8-channel", "fp8-32", "nvfp4", "mxfp4"]


def with_outliers(target, tokens, channels):
    x = probe_rows(target, tokens, channels)
    x[:, 5::97] *= 64
    return x


def fill_free_memory_with_nan():
    """So that what torch allocates next on the GPU, large or small, starts as NaN in every format."""
    torch.cuda.empty_cache()
    for size, count in ((2**30, 1), (2**19, 64)):
        [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for _ in range(count)]


def mlp_spec(format, width, channels, device, limit=None):
    shapes = (width, channels), (width, channels), (channels, width)
    return MlpSpec(*(random_weight(format, *s, device=device, seed=i) for i, s in enumerate(shapes)), limit)


@pytest.mark.parametrize("tokens", [1, 3, 130])
@pytest.mark.parametrize("format", FORMATS)
def test_linear_with_partial_blocks(target, format, tokens):
    spec = LinearSpec(random_weight(format, 200, 320, device=target.device))
    assert_matches(TritonLinear, Linear, spec, target, lambda k: k(with_outliers(k.target, tokens, 320)))


def test_fp8_weights_take_unquantised_rows_and_give_float32(target):
    spec = LinearSpec(random_weight("fp8", 128, 256, device=target.device), float32_output=True)
    target = replace(target, quantize_activations=False)
    assert_matches(TritonLinear, Linear, spec, target, lambda k: k(probe_rows(k.target, 5, 512)[:, :256]))


@pytest.mark.parametrize(("tokens", "limit"), [(2, None), (257, 0.5)])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8-32", "nvfp4"])
def test_mlp(target, format, tokens, limit):
    spec = mlp_spec(format, 192, 128, target.device, limit)
    assert_matches(TritonMlp, Mlp, spec, target, lambda k: k(probe_rows(k.target, tokens, 128)))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_split_k_leaves_its_counters_ready_for_the_next_call(target, format):
    target, spec = replace(target, num_sms=16), mlp_spec(format, 96, 1024, target.device)
    assert TritonMlp(spec, target).gate_up.tile(GemmLoad(4, 4)).splits == 2
    assert_matches(
        TritonMlp,
        Mlp,
        spec,
        target,
        lambda k: torch.cat([k(probe_rows(k.target, 3, 1024, seed=i)) for i in range(2)]),
    )


def test_the_gemv_reads_blackwells_layout_too(target):
    target = replace(target, capability=100)
    weight = random_weight("nvfp4", 40, 256, device=target.device, input_scale=0.01)
    x = probe_rows(target, 1, 256)
    ours = NativeFp4Linear(LinearSpec(weight, float32_output=True), target)(x)
    torch.testing.assert_close(ours, x.float() @ weight.dequantize().T, rtol=1e-4, atol=1e-4)


def test_a_grouped_linear_is_a_block_diagonal_matrix():
    target, weight = Target(torch.device("cpu"), torch.float32), random_weight("bf16", 48, 24)
    x = probe_rows(target, 5, 72)
    expected = x @ torch.block_diag(*weight.dequantize().chunk(3)).T
    for kernel in (GroupedLinear, CpuGroupedLinear):
        torch.testing.assert_close(kernel(GroupedLinearSpec(weight, 3), target)(x), expected)


@pytest.mark.parametrize(
    ("format", "outputs", "inputs", "tokens"),
    [
        ("bf16", 48, 96, 3),
        ("fp8", 32, 64, 3),
        ("fp8-32", 32, 64, 1),
        ("fp8", 128, 256, 70),
        ("fp8-32", 64, 96, 3),
    ],
)
def test_grouped_linear(target, format, outputs, inputs, tokens):
    weight = random_weight(format, 3 * outputs, inputs, device=target.device)
    spec = GroupedLinearSpec(weight, 3, Fp8Format(32, True) if format == "fp8-32" else None)
    assert_matches(
        TritonGroupedLinear,
        GroupedLinear,
        spec,
        target,
        lambda k: k(with_outliers(k.target, tokens, 3 * inputs)),
    )


@pytest.mark.parametrize("format", [Fp8Format(), Fp8Format(32, power_of_two=True)], ids=str)
def test_quantiser_gives_the_reference_bytes(target, format):
    x = with_outliers(target, 11, 320)
    x[3] = 0
    ours, expected = to_format(x, format, target), quantize_rows(x, format)
    assert torch.equal(ours.scales, expected.scales)
    assert torch.equal(ours.values.view(torch.uint8), expected.values.view(torch.uint8))


def test_nvfp4_activations_round_as_the_reference_does(target):
    x = with_outliers(target, 4, 288)
    packed, scales = quantize_fp4(x, 0.125, target)
    ours = Fp4Weight(packed, scales, torch.full((4,), 0.125, device=target.device)).dequantize()
    # A GPU's fast division may settle a tie the other way.
    assert (ours != round_to_nvfp4(x, 0.125)).float().mean() < 0.01


QWEN_AND_DEEPSEEK = [(5120, 2048), (2048, 4096), (2112, 7168), (24576, 1536), (7168, 16384), (40960, 1024)]
UNQUANTIZED = [(96, 2560), (328, 10240), (2624, 4096), (16384, 2560)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "shape"),
    [*product(["fp8", "nvfp4"], QWEN_AND_DEEPSEEK), *product(["bf16"], UNQUANTIZED)],
    ids=str,
)
@pytest.mark.parametrize("kernel", LINEAR.kernels, ids=lambda kernel: kernel.name)
def test_linear_at_real_shapes(target, kernel, format, shape):
    spec = LinearSpec(random_weight(format, *shape, device=target.device))
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    assert mismatch(LINEAR, kernel(spec, target), spec) is None
    for tokens in (1, 3, 13, 45, 777):
        x = with_outliers(target, tokens, shape[1])
        fill_free_memory_with_nan()
        assert_matches(kernel, Linear, spec, target, lambda k, x=x: k(x.to(k.target.dtype)))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", GROUPED_LINEAR.kernels, ids=lambda kernel: kernel.name)
def test_deterministic_rows_do_not_depend_on_the_batch(target, kernel):
    target = replace(target, deterministic=True)
    weight = random_weight("fp8-ue8m0", 8192, 4096, device=target.device)
    spec = GroupedLinearSpec(weight, 8, Fp8Format(power_of_two=True))
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    linear, x = kernel(spec, target), probe_rows(target, 3000, 32768)
    whole = quantize_rows(linear(x), spec.output_format).dequantize()
    for tokens in (1, 7, 30, 60, 500):
        assert torch.equal(quantize_rows(linear(x[:tokens]), spec.output_format).dequantize(), whole[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("feeds", [None, Fp8Format(power_of_two=True)], ids=str)
@pytest.mark.parametrize("kernel", GROUPED_LINEAR.kernels, ids=lambda kernel: kernel.name)
def test_grouped_linear_at_deepseek_v4s_shape(target, kernel, feeds):
    spec = GroupedLinearSpec(random_weight("fp8-ue8m0", 8192, 4096, device=target.device), 8, feeds)
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    assert mismatch(GROUPED_LINEAR, kernel(spec, target), spec) is None

    def last_rows(linear):  # their inputs lie past 2^31
        x = probe_rows(linear.target, 777, 32768)
        y = linear(x.repeat(86, 1) if type(linear) is kernel else x)
        return (
            y[-777:]
            if isinstance(y, torch.Tensor)
            else Fp8Activations(y.values[-777:], y.scales[-777:], y.format)
        )

    assert_matches(kernel, GroupedLinear, spec, target, last_rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "channels"), [(18432, 7168), (10944, 2048)])
@pytest.mark.parametrize("format", ["fp8-ue8m0", "nvfp4"])
@pytest.mark.parametrize("kernel", MLP.kernels, ids=lambda kernel: kernel.name)
def test_mlp_at_real_shapes(target, kernel, format, width, channels):
    spec = mlp_spec(format, width, channels, target.device, limit=2.0)
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    assert mismatch(MLP, kernel(spec, target), spec) is None


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("kernel", LINEAR.kernels, ids=lambda kernel: kernel.name)
def test_outputs_past_2_to_the_31(target, kernel, format):
    spec = LinearSpec(random_weight(format, 151936, 256, device=target.device))
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)

    def last_rows(linear):
        x = probe_rows(linear.target, 14500, 256)
        return linear(x if type(linear) is kernel else x[-8:])[-8:]

    assert_matches(kernel, Linear, spec, target, last_rows)
