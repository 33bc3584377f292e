from dataclasses import replace

import torch

from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.attention.block_sparse import BLOCK_ATTENTION
from moeserve_kernels.ops.gated_delta_net import DELTA_NET
from moeserve_kernels.ops.moe.few_tokens import HopperFewTokenExperts
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.moe.shared_gate import SHARED_GATE, SharedGateSpec
from moeserve_kernels.ops.residual.gated_hc import GATED_HC
from moeserve_kernels.ops.step.rescoring import RESCORING, RescoringSpec
from tests.support.qwen import block_attention_spec, delta_spec, few_token_spec, gated_spec


def launch_all(target):
    cases = [
        (DELTA_NET, delta_spec(target, 2, 4, 128, drafts=2, output_format=Fp8Format())),
        (SHARED_GATE, SharedGateSpec(torch.ones(2048))),
        (BLOCK_ATTENTION, replace(block_attention_spec(target, 24, 2, 256, 512, 64, gated=True), drafts=3)),
        (GATED_HC, gated_spec(target, 2560, 320)),
        (RESCORING, RescoringSpec(2000, 2560)),
    ]
    for operation, spec in cases:
        kernel = next(kernel for kernel in operation.kernels if not kernel.refusal(spec, target))
        operation.probe(kernel(spec, target), spec)
    if target.capability == 90:
        card, routing = replace(target, num_sms=132), Routing(torch.zeros(4, 10).int(), torch.ones(4, 10))
        experts = HopperFewTokenExperts(few_token_spec(card, 2, 640, 2560, 10), card)
        experts(torch.ones(4, 2560, dtype=card.dtype), routing)
