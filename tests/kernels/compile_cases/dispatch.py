"""DeepSeek-V3's tokens on eight ranks, in both modes."""

import torch

from moeserve_kernels.ops.moe.dispatch import ExpertMapSpec
from moeserve_kernels.ops.moe.dispatch.triton_expert_map import TritonExpertMap
from moeserve_kernels.ops.moe.dispatch.triton_permute import TritonPermute
from tests.kernels.test_dispatch import DEEPSEEK_EP8, random_batch


def launch_all(target):
    permute, (rows, routing) = TritonPermute(DEEPSEEK_EP8, target), random_batch(DEEPSEEK_EP8, 2, target)
    locate = TritonExpertMap(ExpertMapSpec(torch.zeros(256, 1, dtype=torch.int32), 8, range(256)), target)
    locate(routing.experts, torch.zeros(256, dtype=torch.int64))
    permute.pack(rows, routing)
    packets, slots, _ = permute.pack(rows, routing, capacity=2)
    permute.unpack(packets)
    permute.combine(rows.plain, slots, rows.plain)
