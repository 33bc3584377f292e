"""DeepSeek-V3's exchanges on eight ranks."""

import torch

from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.peer.window import Window


def launch_all(target):
    if target.capability != 90:
        return
    window, x = Window(0, torch.empty(2**23, dtype=torch.uint8), [0] * 8, 1), torch.zeros(1, 7168).bfloat16()
    sums = PeerAllReduce(window, target, 512)
    sums.all_gather(sums.all_reduce(x, ""), "")
    for format in (Fp8Format(), None):
        tokens = PeerAllToAll(window, target, TokenLayout(8, 32, 8, 7168, format))
        sent = tokens.send(x, Routing(torch.zeros(1, 8, dtype=torch.int32), torch.zeros(1, 8)), 32, 1, "")
        tokens.reply(sent, x.expand(8, 8, -1), tokens.receive(sent)[1])
        tokens.combine(sent, x)
