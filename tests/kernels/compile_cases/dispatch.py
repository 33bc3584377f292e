"""DeepSeek-V3's tokens on eight ranks, in both modes."""

import torch

from moeserve_kernels.dispatch import LocatorSpec
from moeserve_kernels.dispatch.triton_locator import TritonLocator
from moeserve_kernels.dispatch.triton_packer import TritonPacker
from tests.kernels.test_dispatch import DEEPSEEK_EP8, random_batch


def launch_all(target):
    packer, (rows, routing) = TritonPacker(DEEPSEEK_EP8, target), random_batch(DEEPSEEK_EP8, 2, target)
    locate = TritonLocator(LocatorSpec(torch.zeros(256, 1, dtype=torch.int32), 8, range(256)), target)
    locate(routing.experts, torch.zeros(256, dtype=torch.int64))
    packer.pack(rows, routing)
    packets, slots, _ = packer.pack(rows, routing, capacity=2)
    packer.unpack(packets)
    packer.combine(rows.plain, slots, rows.plain)
