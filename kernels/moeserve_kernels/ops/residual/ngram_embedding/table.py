"""A table that stays in host memory, where a GPU can read its rows directly."""

import mmap
import weakref
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class HostTable:
    """Each tensor has a mapping of its own. Ranks that map one file share one copy of it."""

    values: Tensor  # [rows, channels]: E4M3, bfloat16 or float32
    scales: Tensor | None = None  # [rows, groups] uint8 exponents
    scale: float = 1.0  # of every value
    further: tuple[Tensor, ...] = ()  # more shards like `values`, with no `scales`; the last may be shorter

    @property
    def shards(self) -> tuple[Tensor, ...]:
        return (self.values, *self.further)

    @property
    def rows(self) -> int:
        return sum(map(len, self.shards))

    @property
    def group(self) -> int:
        return self.values.shape[1] // (1 if self.scales is None else self.scales.shape[1])

    @cached_property
    def device_addresses(self) -> tuple[list[int], int | None]:
        """Of the shards and the scales. The first use pins them, for as long as the table lives."""
        return list(map(self._pin, self.shards)), None if self.scales is None else self._pin(self.scales)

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
