"""Spends a little of the cache's memory on packed copies of large BF16 weights, which decodes read faster."""

import logging
from dataclasses import dataclass, field

from moeserve.engine.runner.roofline import WeighingSelector
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.ops.gemm import LINEAR, LinearSpec
from moeserve_kernels.ops.gemm.hopper_bf16 import HopperBf16Linear

logger = logging.getLogger(__name__)

# Of the memory that is spare once one sequence of the longest context fits.
PACKED_SHARE = 0.1


@dataclass
class PackingSelector(WeighingSelector):
    """Also remembers the layers that could be packed, since only after loading is it known how many fit."""

    packable: list[tuple[HopperBf16Linear, LinearSpec]] = field(default_factory=list)

    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        kernel = super().build(operation, spec)
        if isinstance(kernel, HopperBf16Linear) and isinstance(spec, LinearSpec) and kernel.packed_bytes:
            self.packable.append((kernel, spec))
        return kernel

    def pack(self, spare: int) -> int:
        """The largest first, and self-checks each shape again. Returns the bytes that it took."""
        spent, failures = 0, dict[str, str | None]()
        for kernel, spec in sorted(self.packable, key=lambda each: -each[0].packed_bytes):
            shape = LINEAR.describe(spec)
            if spent + kernel.packed_bytes > spare * PACKED_SHARE or failures.get(shape) or not kernel.pack():
                continue
            if shape not in failures:
                failures[shape] = mismatch(LINEAR, kernel, spec)
            if failures[shape]:
                logger.warning("Packed weights of %s failed their self-check: %s.", shape, failures[shape])
                kernel.unpack()
            else:
                spent += kernel.packed_bytes
        self.packable.clear()
        return spent
