"""Turns a layout and the state on the device into what the model takes."""

from dataclasses import dataclass

from torch import Tensor

from moeserve.engine.runner.layout import Layout
from moeserve.engine.runner.pools import Pools
from moeserve.engine.runner.state import SlotState
from moeserve.layers.batch import Batch
from moeserve_kernels.formats.paging import Decodes
from moeserve_kernels.ops.step.batching import Batcher


@dataclass(frozen=True)
class ForwardOutput:
    """A step whose forward pass has been launched."""

    layout: Layout
    batch: Batch
    hidden: Tensor
    decode_slots: Tensor

    @property
    def sampling_slots(self) -> Tensor:
        """The sequences that yield tokens, padding included."""
        return self.layout.prefill.sampling_slots if self.layout.prefill else self.decode_slots

    def sampled(self, by_token: Tensor) -> Tensor:
        """The rows that are sampled from: all of each decode's, then the last of each finished prompt."""
        prefill = self.layout.prefill
        return by_token.index_select(0, prefill.sampled_tokens) if prefill else by_token


class Batches:
    def __init__(self, batcher: Batcher, state: SlotState, pools: Pools) -> None:
        self._batcher, self._state, self._pools = batcher, state, pools
        self._no_chunk_tokens = state.decode_slots.new_empty(0, 2)

    def build(self, layout: Layout, decode_slots: Tensor, skip: int = 0) -> Batch:
        """Each decode starts `skip` positions past its newest token."""
        prefill, tables = layout.prefill, self._state.tables
        chunk_tokens = prefill.tokens if prefill else self._no_chunk_tokens
        gathered = self._batcher.gather(tables, decode_slots, layout.width, chunk_tokens, skip)
        return Batch(
            positions=gathered.positions,
            rope_positions=gathered.positions,
            cache_rows=gathered.cache_rows,
            page_table=tables.page_table,
            decodes=Decodes(decode_slots, gathered.decode_lengths, layout.width) if layout.decodes else None,
            chunks=prefill.chunks if prefill else None,
            token_ids=gathered.token_ids,
            token_slots=gathered.token_slots,
            history=tables.history,
            caches=self._pools.by_name,
            max_rank_tokens=layout.max_rank_tokens,
            fixed_shapes=layout.fixed_shapes,
        )
