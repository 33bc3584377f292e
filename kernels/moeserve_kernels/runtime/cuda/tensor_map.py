"""TMA descriptors, which a kernel takes by value."""

from functools import cached_property
from typing import Any

from torch import Tensor

from moeserve_kernels.runtime.cuda.compiler import checked

BOX_BYTES = 128


class TensorMap:
    """A row-major matrix, read in boxes of `box_rows` rows by 128 bytes with the 128-byte swizzle.

    Columns are counted in bytes. Rows past the end read as zeros. If it `prefetches`, L2 fetches 256 bytes of
    a row at a time. That slows a kernel which asks for the other half at once anyway.
    """

    def __init__(self, matrix: Tensor, box_rows: int = 128, prefetches: bool = True) -> None:
        self.matrix, self.box_rows, self._prefetches = matrix, box_rows, prefetches

    @cached_property
    def encoded(self) -> Any:
        from cuda.bindings import driver

        matrix, long, short = self.matrix, driver.cuuint64_t, driver.cuuint32_t
        promotions = driver.CUtensorMapL2promotion
        return checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2,
                matrix.data_ptr(),
                [long(matrix.shape[1] * matrix.itemsize), long(len(matrix))],
                [long(matrix.stride(0) * matrix.itemsize)],
                [short(BOX_BYTES), short(self.box_rows)],
                [short(1), short(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                promotions.CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                if self._prefetches
                else promotions.CU_TENSOR_MAP_L2_PROMOTION_NONE,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
