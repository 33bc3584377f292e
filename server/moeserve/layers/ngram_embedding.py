"""Tables of hashed n-grams, whose rows are added to a residual of several streams."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from math import isqrt

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder


def primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % factor for factor in range(2, isqrt(n) + 1)))


class NgramHash:
    """Hashes n-grams (n >= 2) to rows. Each n and head has its own range of rows, of prime length."""

    def __init__(self, build: Builder, multipliers: Sequence[int] | Tensor, primes: Sequence[int]) -> None:
        """Multipliers go by token, newest first, and primes by n and then by head."""
        device, kinds = build.target.device, len(multipliers) - 1
        self.multipliers = torch.as_tensor(multipliers, device=device)
        self.primes = torch.tensor(primes, device=device).view(kinds, -1)
        self.offsets = torch.tensor(list(accumulate(primes[:-1], initial=0)), device=device).view(kinds, -1)

    def __call__(self, recent: Tensor) -> Tensor:
        """From int64 ids [tokens, n], newest first, to rows of the table [tokens, primes]."""
        mixed = list(accumulate((recent * self.multipliers).unbind(dim=1), torch.bitwise_xor))
        return (torch.stack(mixed[1:], dim=1)[..., None] % self.primes + self.offsets).flatten(1)


def recent_tokens(batch: Batch, length: int, missing: int) -> Tensor:
    """[tokens, length]: each token and those before it, newest first, with `missing` before the start."""
    positions = batch.positions[:, None] - torch.arange(length, device=batch.positions.device)
    return torch.where(
        positions >= 0, batch.history[batch.token_slots[:, None], positions.clamp(min=0)], missing
    )
