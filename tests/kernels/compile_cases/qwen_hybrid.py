import torch

from moeserve_kernels.block_attention import BLOCK_ATTENTION
from moeserve_kernels.delta import DELTA
from moeserve_kernels.gated_streams import GATED_STREAMS, GatedStreamsSpec
from moeserve_kernels.gating import GATING, GatingSpec
from moeserve_kernels.rows import Fp8Format
from tests.support.qwen import block_attention_spec, delta_spec


def launch_all(target):
    cases = [
        (DELTA, delta_spec(target, 2, 4, 128, drafts=2, output_format=Fp8Format())),
        (GATING, GatingSpec(4096, output_format=Fp8Format())),
        (GATED_STREAMS, GatedStreamsSpec(torch.ones(4, 2560), 1e-6, Fp8Format())),
        (BLOCK_ATTENTION, block_attention_spec(target, 24, 2, 256, 512, 64)),
    ]
    for operation, spec in cases:
        operation.probe(operation.kernels[0](spec, target), spec)
