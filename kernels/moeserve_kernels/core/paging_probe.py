"""Builds a paged batch from lengths alone, for self-checks, benchmarks and tests."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from moeserve_kernels.formats.paging import Chunks, Decodes, PagedBatch, padded_context


class ScatteredPages:
    """Gives sequences of up to these lengths their pages in a shuffled order. Sequence i has slot i + 1."""

    def __init__(self, lengths: Sequence[int], page_size: int, device: torch.device, first_page: int = 1):
        counts = [-(-length // page_size) for length in lengths]
        pages = first_page + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        self.num_pages = first_page + sum(counts)
        self._page_size, self._device = page_size, device
        self._table = torch.zeros(len(lengths) + 1, max(counts), dtype=torch.int32)
        for slot, owned in enumerate(pages.split(counts), start=1):
            self._table[slot, : len(owned)] = owned

    def batch(
        self,
        decodes: Sequence[tuple[int, int]] = (),
        chunks: Sequence[tuple[int, int, int]] = (),
        width: int = 1,
        rope_offset: int = 0,
        cuts: Sequence[tuple[int, int]] = (),
    ) -> PagedBatch:
        """`decodes` are (slot, length) and `chunks` (slot, start, end). A decode of (0, 0) is padding."""
        runs = [(slot, length - width, length) for slot, length in decodes] + list(chunks)
        positions = torch.cat([torch.arange(start, end).clamp(min=0) for _, start, end in runs])
        slots = torch.cat([torch.full((end - start,), slot) for slot, start, end in runs])
        rows = (
            self._table[slots, positions // self._page_size] * self._page_size + positions % self._page_size
        )
        decoding = chunking = None
        if decodes:
            decoding = Decodes(
                self._ints([d[0] for d in decodes]), self._ints([d[1] for d in decodes]), width
            )
        if chunks:
            chunk_slots, _, ends = zip(*chunks, strict=True)
            starts = tuple(
                accumulate((end - start for _, start, end in chunks), initial=len(decodes) * width)
            )
            bounds = range(starts[0], starts[-1]), max(ends), sum(map(padded_context, ends))
            tensors = self._ints(chunk_slots), self._ints(ends), self._ints(starts)
            chunking = Chunks(*tensors, *bounds, self._ints(cuts) if cuts else None)
        own, rotary = self._ints(positions), self._ints(positions + rope_offset)
        return PagedBatch(own, rotary, self._ints(rows), self._ints(self._table), decoding, chunking)

    def _ints(self, values: Sequence[int | tuple[int, int]] | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self._device, torch.int32)
