"""The CUDA kernels, at Qwen3-30B-A3B's widths."""

import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.ops.attention.gqa.hopper_attention import HopperAttention
from moeserve_kernels.ops.gemm import LinearSpec, MlpSpec
from moeserve_kernels.ops.gemm.base import ExpertGroups
from moeserve_kernels.ops.gemm.hopper_bf16 import HopperBf16Linear
from moeserve_kernels.ops.gemm.hopper_linear import HopperLinear, HopperMlp
from moeserve_kernels.ops.gemm.hopper_tiles import PersistentTile
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from moeserve_kernels.ops.moe.persistent import HopperPersistentMoe, PersistentMoeSpec
from moeserve_kernels.ops.moe.routing import RouterSpec, RoutingRule
from moeserve_kernels.ops.moe.routing.cuda_router import CudaRouter
from moeserve_kernels.ops.residual.norm.reference import probe_norm
from tests.kernels.test_attention import QWEN3_30B, attention_spec, run_steps
from tests.kernels.test_experts import experts_spec, run_on


def launch_all(target):
    if target.capability != 90:
        return
    run_steps((9, 9), [([(1, 9)], [(2, 0, 9)])])(HopperAttention(attention_spec(target, **QWEN3_30B), target))
    for format in ("fp8", "nvfp4"):
        spec = experts_spec(format, 8, 768, 2048, 8, "cpu")
        experts = HopperExperts(spec, target)
        for tokens in (1, 8, 2048):
            run_on(tokens, spec)(experts)
        tile = (
            PersistentTile(16, 128, 2, 2, by_warp=True) if format == "nvfp4" else PersistentTile(16, 128, 2)
        )
        groups = ExpertGroups(torch.zeros(8, 8, dtype=torch.int32))
        experts.chained(probe_rows(target, 8, 2048), groups, tile)
        dense = HopperMlp(MlpSpec(spec.gate[0], spec.up[0], spec.down[0]), target)
        for tokens in (1, 64):
            dense(probe_rows(target, tokens, 2048))
        x, live = probe_rows(target, 1, 2048), torch.ones(1, dtype=torch.int32)
        route = CudaRouter(RouterSpec(probe_rows(target, 8, 2048), RoutingRule(8)), target)
        HopperPersistentMoe(PersistentMoeSpec(route, experts, spec), target)(x, live)
        qkv = LinearSpec(random_weight(format, 2048, 2048), follows_norm=True)
        HopperLinear(qkv, target).after_norm(probe_norm(target, x))
    spec = experts_spec("mxfp4-ue8m0", 8, 768, 2048, 8, "cpu")
    run_on(2048, spec)(HopperExperts(spec, target))
    unquantized = HopperBf16Linear(LinearSpec(random_weight("bf16", 768, 2048)), target)
    for tokens in (1, 64):
        unquantized(probe_rows(target, tokens, 2048))
