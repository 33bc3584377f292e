"""Where a step's tokens sit: on the token axis, in their sequences, and in the paged cache."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Decodes:
    """Sequences with `width` queries each, first on the token axis. Only the device knows their lengths."""

    slots: Tensor  # [sequences] int32: rows of the page table
    lengths: Tensor  # [sequences] int32: the context with this step's tokens in it; 0 for padding
    width: int = 1

    @property
    def num_tokens(self) -> int:
        return self.slots.shape[0] * self.width


@dataclass(frozen=True)
class Chunks:
    """Runs of prompt tokens, after the decodes. The host knows their lengths too."""

    slots: Tensor  # [sequences] int32
    lengths: Tensor  # [sequences] int32: the context with the chunk in it
    starts: Tensor  # [sequences + 1] int32: offsets on the whole step's token axis
    host_slots: tuple[int, ...]
    host_lengths: tuple[int, ...]
    host_starts: tuple[int, ...]

    @property
    def longest(self) -> int:
        return max(end - start for start, end in zip(self.host_starts, self.host_starts[1:], strict=False))


@dataclass(frozen=True)
class Span:
    slot: int
    tokens: slice  # on the token axis
    length: int


@dataclass(frozen=True)
class PagedBatch:
    positions: Tensor  # [tokens] int32
    cache_rows: Tensor  # [tokens] int32: page * page size + offset; padding points into page 0
    page_table: Tensor  # [slots, pages] int32; entries past a sequence's length may be stale
    decodes: Decodes | None
    chunks: Chunks | None

    def spans(self) -> list[Span]:
        """Every sequence but padding. It reads the device, so only torch references may call it."""
        spans = []
        if decodes := self.decodes:
            for i, (slot, length) in enumerate(
                zip(decodes.slots.tolist(), decodes.lengths.tolist(), strict=True)
            ):
                spans.append(Span(slot, slice(i * decodes.width, (i + 1) * decodes.width), length))
        if chunks := self.chunks:
            for i, (slot, length) in enumerate(zip(chunks.host_slots, chunks.host_lengths, strict=True)):
                spans.append(Span(slot, slice(*chunks.host_starts[i : i + 2]), length))
        return [span for span in spans if span.length]
