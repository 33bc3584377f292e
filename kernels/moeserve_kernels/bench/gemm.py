"""Dense products and experts, at Qwen3-30B-A3B's and DeepSeek-V3's shapes."""

from collections.abc import Iterator
from functools import partial

import torch

from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.activations import in_format
from moeserve_kernels.ops.gemm import LINEAR, LinearSpec
from moeserve_kernels.ops.moe.experts import EXPERTS, ExpertsSpec
from moeserve_kernels.ops.moe.routing import Routing

BYTES_A_WEIGHT = {"fp8": 1.0, "nvfp4": 0.5625}
DENSE = {"qwen3-30b qkv": (5120, 2048), "qwen3-30b out": (2048, 4096), "deepseek-v3 out": (7168, 16384)}
# Experts, their width, and channels. DeepSeek's are the share of one rank in eight.
ROUTED = {"qwen3-30b": (128, 768, 2048), "deepseek-v3": (32, 2048, 7168)}
TOP_K = 8


def linear_cases(selector: Selector) -> Iterator[Case]:
    target = selector.target
    for name, (outputs, inputs) in DENSE.items():
        for format, size in BYTES_A_WEIGHT.items():
            nbytes = outputs * inputs * size
            weights = (
                random_weight(format, outputs, inputs, device=target.device) for _ in range(rotations(nbytes))
            )
            linears = [selector.build(LINEAR, LinearSpec(weight)) for weight in weights]
            fp8 = linears[0].input_format is not None
            for tokens in (1, 32, 8192):
                x = in_format(probe_rows(target, tokens, inputs), linears[0].input_format)
                calls = [partial(linear, x) for linear in linears[: 4 if tokens > 1024 else None]]
                flops = 2 * tokens * outputs * inputs
                yield Case(
                    f"{name} {format}, {tokens} token{'s' * (tokens > 1)}",
                    linears[0].name,
                    calls,
                    nbytes,
                    flops,
                    fp8,
                )


def experts_cases(selector: Selector) -> Iterator[Case]:
    """Whole layers under uniform routing: sorting, both products and the weighted sum."""
    target = selector.target
    for name, (count, width, channels) in ROUTED.items():
        for format, size in BYTES_A_WEIGHT.items():
            shapes = (width, channels), (width, channels), (channels, width)
            gate, up, down = (random_weight(format, count, *shape, device=target.device) for shape in shapes)
            experts = selector.build(EXPERTS, ExpertsSpec(gate, up, down, top_k=TOP_K))
            values = 3 * width * channels
            for tokens in (1, 8, 32, 256, 8192):
                x = in_format(probe_rows(target, tokens, channels), experts.input_format)
                draws = torch.rand(
                    rotations(min(tokens * TOP_K, count) * values * size), tokens, count, device=target.device
                )
                routings = [
                    Routing(best.indices.int(), best.values) for best in (d.topk(TOP_K) for d in draws)
                ]
                touched = sum(len(routing.experts.unique()) for routing in routings) / len(routings)
                yield Case(
                    f"{name} {format}, {tokens} token{'s' * (tokens > 1)}",
                    experts.name,
                    [partial(experts, x, routing) for routing in routings],
                    touched * values * size,
                    2 * tokens * TOP_K * values,
                    fp8=experts.input_format is not None,
                )
