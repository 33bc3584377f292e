"""The memory in which a rank receives packets, and where its peers' is."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

MOST_RANKS = 8
LONGEST_WAIT_SECONDS = 86400
LATE = 1  # as in link.cuh
ALIGNMENT = 256  # of each array in a window


def window_bytes(*arrays: int) -> int:
    """For the fault word and arrays of these sizes. It is also where one more array would start."""
    return sum(-(-size // ALIGNMENT) * ALIGNMENT for size in (8, *arrays))


class Window:
    """Ranks must make the same calls on it in the same order, each on one stream at a time."""

    def __init__(self, rank: int, memory: Tensor, addresses: Sequence[int], patience: float) -> None:
        """`memory` is zeroed bytes, `addresses` has every rank's, and a wait may last `patience` seconds."""
        self.rank, self.ranks, self.memory = rank, len(addresses), memory
        self.table = torch.tensor([rank, 0, *addresses], device=memory.device)
        self.fault = memory[:8].view(torch.int64)  # not zero once any rank's exchange has failed
        self._sites: dict[int, str] = {}
        self.set_patience(patience)

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds
        self.table[1] = int(min(seconds, LONGEST_WAIT_SECONDS) * 1e9)

    def site(self, name: str) -> int:
        """The number by which packets and faults name a call site, such as a layer."""
        number = zlib.crc32(name.encode())
        self._sites[number] = name
        return number

    def explain(self, fault: int) -> str:
        kind, rank, peer = fault >> 48, fault >> 40 & 0xFF, fault >> 32 & 0xFF
        site = self._sites.get(fault & 0xFFFFFFFF, "an exchange that this rank has not reached")
        if kind == LATE:
            return f"rank {rank} waited {self._patience:g} s for rank {peer} in {site}"
        return f"rank {rank} got a packet with a wrong checksum from rank {peer} in {site}"
