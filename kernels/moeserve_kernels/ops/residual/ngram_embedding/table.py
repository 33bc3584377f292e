"""A table that stays in host memory, where a GPU can read its rows directly."""

import mmap
import weakref
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class HostTable:
    """Each tensor has a mapping of its own. Ranks that map one file share one copy of it."""

    # [rows, channels] of E4M3, bfloat16 or float32, or [rows, channels / 2] uint8 pairs of E2M1, low first.
    values: Tensor
    scales: Tensor | None = None  # [rows, groups]: uint8 exponents, or E4M3
    scale: float = 1.0  # of every value
    further: tuple[Tensor, ...] = ()  # more shards like `values`; the last may be shorter
    further_scales: tuple[Tensor, ...] = ()  # theirs, if there are `scales`

    @property
    def shards(self) -> tuple[Tensor, ...]:
        return (self.values, *self.further)

    @property
    def scale_shards(self) -> tuple[Tensor, ...]:
        return () if self.scales is None else (self.scales, *self.further_scales)

    @property
    def is_fp4(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def rows(self) -> int:
        return sum(map(len, self.shards))

    @property
    def channels(self) -> int:
        return self.values.shape[1] * (2 if self.is_fp4 else 1)

    @property
    def group(self) -> int:
        return self.channels // (1 if self.scales is None else self.scales.shape[1])

    @property
    def format(self) -> str:
        if self.is_fp4:
            return "mxfp4" if self.group == 32 else "nvfp4"
        return str(self.values.dtype).removeprefix("torch.")

    @cached_property
    def device_addresses(self) -> tuple[list[int], list[int]]:
        """Of the shards and of their scales. The first use pins them, for as long as the table lives."""
        return list(map(self._pin, self.shards)), list(map(self._pin, self.scale_shards))

    def _pin(self, tensor: Tensor) -> int:
        from cuda.bindings import driver

        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = -(-(tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        mapped = driver.CU_MEMHOSTREGISTER_DEVICEMAP
        (status,) = driver.cuMemHostRegister(start, size, mapped | driver.CU_MEMHOSTREGISTER_READ_ONLY)
        if status:  # some platforms pin only what may be written
            (status,) = driver.cuMemHostRegister(start, size, mapped)
        if not status:
            weakref.finalize(self, driver.cuMemHostUnregister, start).atexit = False
            status, address = driver.cuMemHostGetDevicePointer(start, 0)
        if status:
            raise RuntimeError(f"the driver could not pin a table of {size} bytes: {status.name}")
        return int(address) + tensor.data_ptr() - start
