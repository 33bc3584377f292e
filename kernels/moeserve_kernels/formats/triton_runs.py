# mypy: allow-untyped-defs
"""`Runs.of` for one token, as a device function."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.formats.paging import PagedBatch

RUN_ARGUMENTS = ["decode_slots", "decoded", "width", "chunk_slots", "starts", "chunks"]


def run_arguments(batch: PagedBatch) -> tuple[Tensor | int, ...]:
    """For `find_run`. What the step lacks is never read, so any tensor stands in and one variant serves."""
    decodes, chunks, unused = batch.decodes, batch.chunks, batch.positions
    return (
        *((decodes.slots, decodes.num_tokens, decodes.width) if decodes else (unused, 0, 1)),
        *((chunks.slots, chunks.starts, len(chunks.slots)) if chunks else (unused, unused, 0)),
    )


@triton.jit
def find_run(token, decode_slots, decoded, width, chunk_slots, starts, chunks):
    """The token's slot and sequence, and how many of that sequence's tokens come before and after it."""
    if token < decoded:
        sequence, before = token // width, token % width
        slot, after = tl.load(decode_slots + sequence), width - 1 - before
    else:
        chunk = 0
        for first in range(0, chunks, 32):
            ending = first + 1 + tl.arange(0, 32)
            chunk += tl.sum((tl.load(starts + ending, ending < chunks, token + 1) <= token).to(tl.int32))
        sequence, before = decoded // width + chunk, token - tl.load(starts + chunk)
        slot, after = tl.load(chunk_slots + chunk), tl.load(starts + chunk + 1) - 1 - token
    return slot, sequence, before, after
