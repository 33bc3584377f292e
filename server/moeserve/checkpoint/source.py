"""What layers ask of a checkpoint. Names are whole module paths; results are on the rank's device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable

ALL = slice(None)


class WeightSource(Protocol):
    tokenizer_file: Path | None  # for models that hash the text of tokens; dummy weights have none

    def has(self, name: str) -> bool:
        """Whether an optional tensor exists."""

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype, rows: slice = ALL) -> Tensor:
        """An unquantised tensor, such as a norm's weight. Only `rows` are read."""

    def linear(self, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL) -> Weight:
        """A projection of `shape` [outputs, inputs] in its own format, cut to this rank's share."""

    def experts(
        self, name: str, count: int, shape: tuple[int, int], experts: Sequence[int], rows: slice = ALL
    ) -> tuple[Weight, Weight, Weight]:
        """Gate, up and down of the given experts out of `count`, each stacked in that order.

        `shape` is one gate's, [width, channels]. `rows` cuts the width. An expert may be listed twice.
        """

    def host_table(self, name: str, shape: tuple[int, int]) -> HostTable:
        """A module's lookup table, whole or in numbered shards, left in host memory."""

    def kv_scales(self, attention: str) -> tuple[float, float]:
        """The key and value scales of an FP8 cache; 1 where the checkpoint has none."""

    def skip(self, pattern: str) -> None:
        """Declare that the tensors matching a glob are left unread on purpose."""
