"""Qwen3-30B-A3B's layers, with few experts."""

import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.attention.gqa.triton_attention import TritonAttention
from moeserve_kernels.ops.gemm import LinearSpec
from moeserve_kernels.ops.gemm.triton_linear import TritonLinear
from moeserve_kernels.ops.moe.experts.fused import NativeFp4Experts, TritonExperts
from moeserve_kernels.ops.moe.routing.cuda_router import CudaRouter
from moeserve_kernels.ops.moe.routing.triton_router import TritonRouter
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm
from tests.kernels.test_attention import QWEN3_30B, attention_spec, run_steps
from tests.kernels.test_experts import experts_spec, run_on
from tests.kernels.test_norm import norm_spec
from tests.kernels.test_routing import router_spec


def launch_all(target):
    x = probe_rows(target, 2, 2048)
    TritonNorm(norm_spec(target, 2048, Fp8Format()), target).after_adding(x, x)
    for router in CudaRouter, TritonRouter:
        router(router_spec(target, "deepseek-v3", 2048), target)(x, torch.ones(2, dtype=torch.int32))
    linear = TritonLinear(LinearSpec(random_weight("fp8", 2048, 2048)), target)
    linear(x[:1])  # the GEMV
    linear(x)  # split-K
    run_steps((9, 9), [([(1, 9)], [(2, 0, 9)])])(TritonAttention(attention_spec(target, **QWEN3_30B), target))
    for format, tokens in (("fp8", 2048), ("bf16", 2048), ("nvfp4", 4)):
        spec = experts_spec(format, 8, 768, 2048, 8, "cpu")
        run_on(tokens, spec)(TritonExperts(spec, target))
    spec = experts_spec("nvfp4", 8, 768, 2048, 8, "cpu", input_scale=0.01)
    if NativeFp4Experts.refusal(spec, target) is None:
        run_on(4, spec)(NativeFp4Experts(spec, target))
