"""Builds a step's batch from tables that live on the device, and writes its tokens back to them."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation
from moeserve_kernels.ops.step.batching.reference import NO_DRAFT, Batcher, BatcherSpec, SlotTables
from moeserve_kernels.ops.step.batching.triton_batching import TritonBatcher

__all__ = ["BATCHER", "NO_DRAFT", "Batcher", "BatcherSpec", "SlotTables"]


def _probe(batcher: Batcher, spec: BatcherSpec) -> list[Tensor]:
    def ints(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=batcher.target.device)

    history = [
        [0] * 8,
        [1, 2, 3, 4, 5, 6, 7, 8],
        [9, 10, 11, NO_DRAFT, 0, 0, 0, 0],
        [12, 13, 0, 0, 0, 0, 0, 0],
    ]
    pages = [[slot * (page + 7) for page in range(8)] for slot in range(4)]
    tables = SlotTables(ints(history), ints([0, 5, 2, 2]), ints(pages), ints([0, -3, 0, 40]))
    gathered = batcher.gather(tables, ints([2, 1, 0]), 3, ints([[3, 0], [3, 1]]))
    block = batcher.gather(tables, ints([2, 0]), 3, ints([[3, 1]]), placeholder=30)
    accepted = ints([9, 9, 9, 9])
    batcher.accept(tables, ints([2, 1, 0, 3]), 3, 3, ints([11, 20, 0, 6, 7, 21, 0, 0, 0, 22]), accepted)
    return [result.float() for result in (*gathered, *block, *tables, accepted)]


BATCHER = Operation("batching", (TritonBatcher,), Batcher, lambda spec: f"pages of {spec.page_size}", _probe)
