"""Moves tokens between the per-slot tables and a step's flat batch, in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target

# Stands in the history where a drafter had no guess. Its row is padding, and it is never accepted.
NO_DRAFT = -1


@dataclass(frozen=True)
class BatcherSpec:
    page_size: int


class SlotTables(NamedTuple):
    """All int32. Slot 0 is padding, and its entries stay zero."""

    history: Tensor  # [slots, positions]: the known tokens, then the drafts
    lengths: Tensor  # [slots]: known tokens; a decode has not yet computed the last of them
    page_table: Tensor  # [slots, pages]
    rope_shifts: Tensor  # [slots]: from a position to its row in RoPE's table


class Gathered(NamedTuple):
    token_ids: Tensor  # [tokens], as are the next four
    token_slots: Tensor
    positions: Tensor
    rope_positions: Tensor
    cache_rows: Tensor
    decode_lengths: Tensor  # [decodes]


class Batcher(Kernel[BatcherSpec]):
    capturable = True

    def __init__(self, spec: BatcherSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.page_size = spec.page_size

    def gather(
        self, tables: SlotTables, decode_slots: Tensor, width: int, chunk_tokens: Tensor, skip: int = 0,
        placeholder: int | None = None,
    ) -> Gathered:  # fmt: skip
        """Lay out `width` tokens for each decode, from `skip` past its newest, and then the chunks' tokens.

        `chunk_tokens` is [tokens, 2]: a slot and a position. A `placeholder` takes the place of every draft.
        """
        lengths = torch.where(decode_slots != 0, tables.lengths[decode_slots] - 1 + skip + width, 0)
        offsets = torch.arange(-width, 0, dtype=torch.int32, device=lengths.device)
        slots = torch.cat((decode_slots[:, None].expand(-1, width).flatten(), chunk_tokens[:, 0]))
        positions = torch.cat(((lengths[:, None] + offsets).clamp(min=0).flatten(), chunk_tokens[:, 1]))
        tokens = tables.history[slots, positions]
        if placeholder is not None:
            drafts = tokens[: len(decode_slots) * width].view(-1, width)[:, 1:]
            drafts.copy_((decode_slots[:, None] != 0) * placeholder)
        rows = (
            tables.page_table[slots, positions // self.page_size] * self.page_size
            + positions % self.page_size
        )
        live_slots, rope_positions = torch.where(tokens >= 0, slots, 0), positions + tables.rope_shifts[slots]
        return Gathered(tokens.clamp(min=0), live_slots, positions, rope_positions, rows, lengths)

    def accept(
        self,
        tables: SlotTables,
        slots: Tensor,
        num_decodes: int,
        width: int,
        chosen: Tensor,
        accepted: Tensor,
    ) -> None:
        """Extend each of `slots` by the drafts that `chosen` confirms, and by one more token.

        `chosen` has `width` tokens for each of the first `num_decodes` sequences, then one for each.
        `accepted` receives each sequence's number of confirmed drafts.
        """
        split = num_decodes * width
        groups = (
            (slots[:num_decodes], chosen[:split].view(-1, width), accepted[:num_decodes]),
            (slots[num_decodes:], chosen[split:, None], accepted[num_decodes : len(slots)]),
        )
        for group, tokens, counts in groups:
            lengths, live = tables.lengths[group], group != 0
            ahead = torch.arange(tokens.shape[1] - 1, device=tokens.device)
            matches = tables.history[group[:, None], lengths[:, None] + ahead] == tokens[:, :-1]
            confirmed = matches.cumprod(dim=1).sum(dim=1) * live
            tables.history[group, lengths + confirmed] = (
                tokens.gather(1, confirmed[:, None])[:, 0].clamp(min=0) * live
            )
            tables.lengths[group] = (lengths + confirmed + live).int()
            counts.copy_(confirmed)
