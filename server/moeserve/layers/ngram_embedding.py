"""Tables of hashed n-grams, whose rows are added to a residual of several streams."""

from collections.abc import Iterator, Sequence
from itertools import count
from math import isqrt

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_HASH, NgramHashSpec


def primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % factor for factor in range(2, isqrt(n) + 1)))


class NgramRows:
    """Hashes the n-grams that end at each token to rows of a table. `NgramHashSpec` has the arguments."""

    def __init__(
        self, build: Builder, multipliers: Sequence[int] | Tensor, primes: Sequence[int], missing: int,
        ends_text: bool = False, classes: Tensor | None = None,
    ) -> None:  # fmt: skip
        factors, lengths = (torch.as_tensor(x, device=build.target.device) for x in (multipliers, primes))
        spec = NgramHashSpec(factors, lengths.view(len(factors) - 1, -1), missing, ends_text, classes)
        self.hash = build.kernel(NGRAM_HASH, spec)

    def __call__(self, batch: Batch, barred: Tensor | None = None) -> Tensor:
        """An n-gram stops at the first token that is `barred`: bool [tokens, n], newest first."""
        reach = batch.positions
        if barred is not None:
            reach = reach.minimum((barred.cumsum(dim=1) == 0).sum(dim=1, dtype=torch.int32) - 1)
        return self.hash(batch.history, batch.token_slots, batch.positions, reach)
