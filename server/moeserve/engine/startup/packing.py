"""Spends a little of the cache's memory on packed copies of large BF16 weights, which decodes read faster."""

import logging
from dataclasses import dataclass, field

from moeserve.engine.runner.roofline import WeighingSelector
from moeserve.parallel.mesh import Group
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

    # An entry for every dense layer, so that all ranks' lists line up.
    packable: list[tuple[HopperBf16Linear, LinearSpec] | None] = field(default_factory=list)

    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        kernel = super().build(operation, spec)
        if isinstance(spec, LinearSpec):
            self.packable.append(
                (kernel, spec) if isinstance(kernel, HopperBf16Linear) and kernel.packed_bytes else None
            )
        return kernel

    def pack(self, spare: int, ranks: Group) -> int:
        """The largest first, and self-checks each shape again. Returns the bytes that it took.

        `ranks` pack the same layers however their shards differ, since packing changes a layer's rounding.
        """
        spent, failures = 0, dict[str, str | None]()
        sizes = ranks.minimum(*(layer[0].packed_bytes if layer else 0 for layer in self.packable))
        for size, layer in sorted(zip(sizes, self.packable, strict=True), key=lambda each: -each[0]):
            if not (size and layer) or spent + size > spare * PACKED_SHARE:
                continue
            (kernel, spec), shape = layer, LINEAR.describe(layer[1])
            packed = not failures.get(shape) and kernel.pack()
            if packed and shape not in failures:
                failures[shape] = failure = mismatch(LINEAR, kernel, spec)
                if failure:
                    logger.warning("Packed weights of %s failed their self-check: %s.", shape, failure)
            if ranks.minimum(int(packed and not failures[shape]))[0]:
                spent += size
            else:
                kernel.unpack()
        self.packable.clear()
        return spent
