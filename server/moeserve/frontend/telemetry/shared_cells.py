"""Numbers that add up over all API processes."""

import mmap
import os
from pathlib import Path

_ROW_CELLS = 1024
_CELL_BYTES = 8


class SharedCells:
    """A table of floats in a mapped file. A process writes only its own row, so nothing needs a lock.

    Every process must reserve the same cells in the same order.
    """

    def __init__(self, path: Path, row: int, rows: int) -> None:
        size = rows * _ROW_CELLS * _CELL_BYTES
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(descriptor, size)
            self._table = memoryview(mmap.mmap(descriptor, size)).cast("d")
        finally:
            os.close(descriptor)
        self.own = self._table[row * _ROW_CELLS : (row + 1) * _ROW_CELLS]
        self._reserved = 0

    def reserve(self, count: int = 1) -> int:
        """The index of the first of so many new cells."""
        first = self._reserved
        self._reserved += count
        assert self._reserved <= _ROW_CELLS
        return first

    def total(self, cell: int) -> float:
        return sum(self._table[cell::_ROW_CELLS])

    def totals(self) -> list[float]:
        starts = range(0, len(self._table), _ROW_CELLS)
        rows = [self._table[start : start + self._reserved] for start in starts]
        return [sum(column) for column in zip(*rows, strict=True)]
