"""M-RoPE: Qwen's three-part positions, as rows that are added to RoPE's table for one step.

Text has one position for all three parts. In an image that starts at s they are (s, s + row, s + column),
and text resumes at s + max(rows, columns).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moeserve.ipc.images import Image
from moeserve_kernels.formats.rope import Rope


class MRope:
    def __init__(self, rope: Rope, sections: Sequence[int], cell: int) -> None:
        """Frequencies are interleaved among the three parts, until each has its section of them."""
        self._table, self._cell = rope.table, cell
        self.first_spare_row = len(rope.table)
        parts = [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(rope.dims // 2)]
        self._parts = torch.tensor(parts * 2, device=rope.table.device)

    def reserve(self, rows: int) -> None:
        """Kernels hold this very tensor, so it grows in place. Call this before any graph is captured."""
        self._table.resize_(self.first_spare_row + rows, self._table.shape[1])

    def write(self, positions: Tensor) -> None:
        """Fill the first spare rows from int64 [tokens, 3]."""
        rows = self._table.gather(0, positions[:, self._parts])
        self._table.narrow(0, self.first_spare_row, len(rows)).copy_(rows)

    def shift(self, images: Sequence[Image], index: int) -> int:
        """What to add to a text token's index to get its position."""
        passed = (image for image in images if image.end <= index)
        return sum(max(image.width, image.height) // self._cell - image.tokens for image in passed)

    def positions(self, images: Sequence[Image], tokens: range) -> np.ndarray:
        """int64 [tokens, 3]."""
        indices = np.arange(tokens.start, tokens.stop, dtype=np.int64)
        shift = self.shift(images, tokens.start)
        positions = np.repeat(indices[:, None] + shift, 3, axis=1)
        for image in images:
            if tokens.start < image.end and image.start < tokens.stop:
                inside = (image.start <= indices) & (indices < image.end)
                row, column = np.divmod(indices[inside] - image.start, image.width // self._cell)
                positions[inside] = image.start + shift + np.stack((0 * row, row, column), axis=1)
                own_shift = self.shift([image], image.end)
                positions[indices >= image.end] += own_shift
                shift += own_shift
        return positions
