"""Dense GEMMs, routers and experts, at the shapes of the models that we serve."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.activations import Fp8Format, in_format
from moeserve_kernels.formats.weights import Weight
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
from moeserve_kernels.ops.moe.experts import EXPERTS, ExpertsSpec
from moeserve_kernels.ops.moe.persistent import PERSISTENT_MOE, PersistentMoeSpec
from moeserve_kernels.ops.moe.routing import ROUTER, RouterSpec, Routing, RoutingRule
from moeserve_kernels.ops.residual.norm.reference import probe_norm
from moeserve_kernels.tuning.traffic import SKEW

BYTES_A_WEIGHT = {"bf16": 2.0, "fp8": 1.0, "fp8-ue8m0": 1.0, "nvfp4": 0.5625, "mxfp4-ue8m0": 0.53125}
FP8_AND_NVFP4 = "fp8", "nvfp4"
# Outputs, inputs, input groups and formats. V4.1's 32x32 scales are folded into 128x128 as it loads.
DENSE = {
    "qwen3-30b qkv": (5120, 2048, 1, FP8_AND_NVFP4),
    "qwen3-30b out": (2048, 4096, 1, FP8_AND_NVFP4),
    "qwen3.5-35b qkvz": (12288, 2048, 1, ("fp8",)),
    "deepseek-v3 out": (7168, 16384, 1, FP8_AND_NVFP4),
    "deepseek-v4.1 wq_a and wkv": (1792, 5120, 1, ("fp8-ue8m0",)),
    "deepseek-v4.1 wq_b": (32768, 1280, 1, ("fp8-ue8m0",)),
    "deepseek-v4.1 wo_a, 8 groups,": (8192, 4096, 8, ("fp8-ue8m0",)),
    "deepseek-v4.1 wo_b": (5120, 8192, 1, ("fp8-ue8m0",)),
    "flash-next qkvz": (16384, 2560, 1, ("bf16",)),
    "flash-next out": (2560, 6144, 1, ("bf16",)),
    "deepseek-v4 compressor": (1024, 4096, 1, ("bf16",)),
}
# Width, hidden size and format.
SHARED_EXPERTS = {"deepseek-v4.1": (2304, 5120, "fp8-ue8m0"), "flash-next": (640, 2560, "bf16")}
DENSE_TOKENS = 1, 32, 256, 1024, 8192
# Experts, their width, hidden size, top-k and formats. DeepSeek's and Flash-Next's are one rank's experts.
ROUTED = {
    "qwen3-30b": (128, 768, 2048, 8, FP8_AND_NVFP4),
    "qwen3.5-35b": (256, 512, 2048, 8, ("fp8",)),
    "flash-next": (64, 640, 2560, 10, ("fp8",)),
    "deepseek-v3": (32, 2048, 7168, 8, (*FP8_AND_NVFP4, "mxfp4-ue8m0")),
    "deepseek-v4.1": (32, 2304, 5120, 6, ("mxfp4-ue8m0",)),
}
ROUTERS = {
    "qwen3-30b": (128, 2048, RoutingRule(8)),
    "deepseek-v3": (256, 7168, RoutingRule(8, "sigmoid", groups=8, top_groups=4)),
}
EXPERT_LOADS = (1, False), *product((8, 32, 256, 1024, 8192), (False, True))  # tokens, and whether skewed


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count > 1)}"


def _dense(selector: Selector, weight: Weight, groups: int) -> Linear | GroupedLinear:
    if groups == 1:
        return selector.build(LINEAR, LinearSpec(weight))
    return selector.build(GROUPED_LINEAR, GroupedLinearSpec(weight, groups, Fp8Format(power_of_two=True)))


def _dense_cases(
    name: str, layers: Sequence[Linear | GroupedLinear | Mlp], channels: int, values: int, format: str
) -> Iterator[Case]:
    """Each of `layers` reads `channels` inputs, and has `values` weights."""
    first = layers[0]
    for tokens in DENSE_TOKENS:
        x = in_format(probe_rows(first.target, tokens, channels), first.input_format)
        yield Case(
            f"{name} {format}, {_tokens(tokens)}",
            first.name,
            [partial(layer, x) for layer in layers[: 4 if tokens > 1024 else None]],
            values * BYTES_A_WEIGHT[format],
            2 * tokens * values,
            fp8=first.input_format is not None,
        )


def _mlp_weights(
    format: str, *stack: int, width: int, hidden_size: int, device: torch.device
) -> tuple[Weight, Weight, Weight]:
    shapes = (width, hidden_size), (width, hidden_size), (hidden_size, width)
    gate, up, down = (random_weight(format, *stack, *shape, device=device) for shape in shapes)
    return gate, up, down


def linear_cases(selector: Selector) -> Iterator[Case]:
    device = selector.target.device
    for name, (outputs, inputs, groups, formats) in DENSE.items():
        for format in formats:
            copies = range(rotations(outputs * inputs * BYTES_A_WEIGHT[format]))
            linears = [
                _dense(selector, random_weight(format, outputs, inputs, device=device), groups)
                for _ in copies
            ]
            yield from _dense_cases(name, linears, groups * inputs, outputs * inputs, format)
    for name, (width, hidden_size, format) in SHARED_EXPERTS.items():
        values = 3 * width * hidden_size
        mlps = [
            selector.build(
                MLP, MlpSpec(*_mlp_weights(format, width=width, hidden_size=hidden_size, device=device))
            )
            for _ in range(rotations(values * BYTES_A_WEIGHT[format]))
        ]
        yield from _dense_cases(f"{name} shared expert", mlps, hidden_size, values, format)


def router_cases(selector: Selector) -> Iterator[Case]:
    """The logits and the top-k together."""
    target = selector.target
    for name, (experts, hidden_size, rule) in ROUTERS.items():
        nbytes = 2 * experts * hidden_size
        weights = (probe_rows(target, experts, hidden_size, seed=i) / 64 for i in range(rotations(nbytes)))
        routers = [selector.build(ROUTER, RouterSpec(weight, rule)) for weight in weights]
        for tokens in (1, 32, 8192):
            x, live = (
                probe_rows(target, tokens, hidden_size),
                torch.ones(tokens, dtype=torch.int32, device=target.device),
            )
            calls = [partial(router, x, live) for router in routers]
            yield Case(
                f"{name}, {_tokens(tokens)}", routers[0].name, calls, nbytes + x.nbytes, tokens * nbytes
            )


def experts_cases(selector: Selector) -> Iterator[Case]:
    """Whole layers: sorting, both GEMMs and the weighted sum."""
    target = selector.target
    for name, (count, width, hidden_size, top_k, formats) in ROUTED.items():
        for format in formats:
            weights = _mlp_weights(format, count, width=width, hidden_size=hidden_size, device=target.device)
            experts = selector.build(EXPERTS, ExpertsSpec(*weights, top_k=top_k))
            values, size = 3 * width * hidden_size, BYTES_A_WEIGHT[format]
            for tokens, skewed in EXPERT_LOADS:
                x = in_format(probe_rows(target, tokens, hidden_size), experts.input_format)
                steps = rotations(min(tokens * top_k, count) * values * size)
                routings = _routings((steps, tokens, count), top_k, SKEW * skewed, target.device)
                touched = sum(len(routing.experts.unique()) for routing in routings) / steps
                yield Case(
                    f"{name} {format}, {_tokens(tokens)}" + ", skewed" * skewed,
                    experts.name,
                    [partial(experts, x, routing) for routing in routings],
                    touched * values * size,
                    2 * tokens * top_k * values,
                    fp8=experts.input_format is not None,
                )


def persistent_moe_cases(selector: Selector) -> Iterator[Case]:
    """The norm, the router and the experts in one launch. Bytes count each token's experts apart."""
    target = selector.target
    for name, (count, width, hidden_size, top_k, formats) in ROUTED.items():
        route = RouterSpec(probe_rows(target, count, hidden_size, seed=3) / 64, RoutingRule(top_k))
        for format in formats if hidden_size < 4096 else ():
            weights = _mlp_weights(format, count, width=width, hidden_size=hidden_size, device=target.device)
            experts = ExpertsSpec(*weights, top_k=top_k)
            spec = PersistentMoeSpec(selector.build(ROUTER, route), selector.build(EXPERTS, experts), experts)
            moe = selector.build(PERSISTENT_MOE, spec)
            for tokens in range(1, moe.most_tokens + 1):
                values = tokens * top_k * 3 * width * hidden_size
                nbytes = values * BYTES_A_WEIGHT[format]
                live = torch.ones(tokens, dtype=torch.int32, device=target.device)
                # Every input chooses other experts.
                rows = probe_rows(target, rotations(nbytes), 2, tokens, hidden_size)
                norm = probe_norm(target, rows[0, 0])
                calls = [partial(moe, replace(norm, update=x, residual=old), live) for x, old in rows]
                yield Case(f"{name} {format}, {_tokens(tokens)}", moe.name, calls, nbytes, 2 * values)


def _routings(
    shape: tuple[int, int, int], top_k: int, skew: float, device: torch.device
) -> Sequence[Routing]:
    """In each step, an expert's popularity falls with a random rank to the power `skew`."""
    steps, tokens, experts = shape
    popularities = ((torch.randperm(experts, device=device) + 1.0) ** -skew for _ in range(steps))
    ids = (torch.multinomial(popularity.expand(tokens, -1), top_k).int() for popularity in popularities)
    return [Routing(topk_ids, torch.rand(tokens, top_k, device=device)) for topk_ids in ids]
