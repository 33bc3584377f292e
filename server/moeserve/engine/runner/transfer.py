"""Copies between the host and the device that never make the host wait.

Every copy takes a fresh pinned buffer. Torch recycles one only after the copy that used it has run, so any
number of steps may be in flight.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

# Triton compiles a kernel anew for a pointer that is not a multiple of this.
ALIGNMENT = 16

_TYPES = {"i4": torch.int32, "i8": torch.int64}


def ints(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int32)


def aligned_starts(sizes: Sequence[int], unit: int = ALIGNMENT) -> list[int]:
    """Where each of some blocks starts if they follow each other, and then where they end."""
    return list(accumulate((-(-size // unit) * unit for size in sizes), initial=0))


def upload(device: torch.device, *arrays: np.ndarray, into: Tensor | None = None) -> list[Tensor]:
    """Send int32 and int64 arrays in one copy: to new memory, or to the start of the bytes `into`."""
    starts = aligned_starts([array.nbytes for array in arrays])
    staging = torch.empty(starts[-1] + ALIGNMENT, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = staging.numpy()
    for array, start in zip(arrays, starts, strict=False):
        host[start : start + array.nbytes] = array.ravel().view(np.uint8)
    sent = (
        torch.empty(len(staging), dtype=torch.uint8, device=device) if into is None else into[: len(staging)]
    )
    sent.copy_(staging, non_blocking=True)
    return [
        sent[start : start + array.nbytes].view(_TYPES[array.dtype.str[1:]]).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which is valid once a later `CopyEvent` has passed."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=True)


class CopyEvent:
    """The point that the device's queue has reached now."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def passed(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU, memory is taken only as it is written to."""
    size = *shape[:-1], shape[-1] * dtype.itemsize
    if device.type == "cpu" and all(size):  # an empty array has strides of 0, which forbid other views
        return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype)
    return torch.zeros(size, dtype=torch.uint8, device=device).view(dtype)
