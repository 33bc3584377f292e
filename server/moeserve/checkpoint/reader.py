"""Copies parts of stored tensors to a device: threads fill a large buffer, which crosses in one copy."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeserve.checkpoint.headers import Stored
from moeserve.errors import StartupError

THREADS = 12
PIECE_BYTES = 4 << 20  # what one thread reads in one call
WINDOW_BYTES = 128 << 20  # what crosses to the GPU in one copy


class _Piece(NamedTuple):
    """Runs of `length` bytes, `stride` apart in a file."""

    path: Path
    offset: int
    length: int
    runs: int = 1
    stride: int = 0


class Reader:
    def __init__(self) -> None:
        self._threads = min(THREADS, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._threads, "moeserve-read")
        self._descriptors: dict[Path, int] = {}

    def close(self) -> None:
        self._pool.shutdown()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def stack(self, matrices: Sequence[Stored], rows: range, columns: range, device: torch.device) -> Tensor:
        """The same rows and columns of matrices that share a shape and a type, as one tensor."""
        first = matrices[0]
        if device.type == "meta":
            return torch.empty(len(matrices), len(rows), len(columns), dtype=first.dtype, device=device)
        if first.transposed:
            rows, columns = columns, rows
        row_bytes = len(columns) * first.dtype.itemsize
        data = torch.empty(len(matrices), len(rows), row_bytes, dtype=torch.uint8, device=device)
        if data.numel():
            self._fill(data.view(-1), [piece for one in matrices for piece in _pieces(one, rows, columns)])
        stacked = data.view(first.dtype)
        return stacked.mT.contiguous() if first.transposed else stacked

    def _fill(self, data: Tensor, pieces: list[_Piece]) -> None:
        for path in {piece.path for piece in pieces} - self._descriptors.keys():
            self._descriptors[path] = os.open(path, os.O_RDONLY)
        start = 0
        for window, size in _windows(pieces):
            destination = data[start : start + size]
            start += size
            if data.is_cpu:
                self._read_window(window, destination.numpy())
            else:
                # torch recycles a pinned buffer once its copy has ended, so reading overlaps copying.
                staging = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                self._read_window(window, staging.numpy())
                destination.copy_(staging, non_blocking=True)

    def _read_window(self, pieces: list[_Piece], buffer: np.ndarray) -> None:
        jobs, start = [], 0
        for piece in pieces:
            jobs.append((piece, buffer[start : start + piece.length * piece.runs]))
            start += piece.length * piece.runs
        if len(buffer) <= PIECE_BYTES:
            self._read_all(jobs)
        else:
            list(self._pool.map(self._read_all, (jobs[i :: self._threads] for i in range(self._threads))))

    def _read_all(self, jobs: list[tuple[_Piece, np.ndarray]]) -> None:
        for piece, buffer in jobs:
            try:
                self._read(piece, buffer)
            except (OSError, ValueError) as error:
                raise StartupError(f"{piece.path} could not be read to its end: {error}.") from None

    def _read(self, piece: _Piece, buffer: np.ndarray) -> None:
        if piece.runs > 1:  # a mapping touches only the pages of this rank's columns
            span = (piece.runs - 1) * piece.stride + piece.length
            mapped = np.memmap(piece.path, np.uint8, "r", piece.offset, (span,))
            shape = piece.runs, piece.length
            np.copyto(buffer.reshape(shape), np.ndarray(shape, np.uint8, mapped, 0, (piece.stride, 1)))
            return
        done = 0
        while done < piece.length:
            if not (
                count := os.preadv(self._descriptors[piece.path], [buffer[done:].data], piece.offset + done)
            ):
                raise OSError("it has shrunk since it was opened")
            done += count


def _pieces(matrix: Stored, rows: range, columns: range) -> Iterator[_Piece]:
    """`rows` and `columns` are as the matrix lies on disk."""
    itemsize = matrix.dtype.itemsize
    stride, length = matrix.shape[0 if matrix.transposed else 1] * itemsize, len(columns) * itemsize
    start = matrix.offset + rows.start * stride + columns.start * itemsize
    if length == stride:
        total = len(rows) * stride
        for done in range(0, total, PIECE_BYTES):
            yield _Piece(matrix.path, start + done, min(PIECE_BYTES, total - done))
    else:
        step = max(PIECE_BYTES // length, 1)
        for row in range(0, len(rows), step):
            yield _Piece(matrix.path, start + row * stride, length, min(step, len(rows) - row), stride)


def _windows(pieces: list[_Piece]) -> Iterator[tuple[list[_Piece], int]]:
    window: list[_Piece] = []
    size = 0
    for piece in pieces:
        if window and size + piece.length * piece.runs > WINDOW_BYTES:
            yield window, size
            window, size = [], 0
        window.append(piece)
        size += piece.length * piece.runs
    yield window, size
