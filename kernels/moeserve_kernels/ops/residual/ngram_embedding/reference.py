"""Rows of a table in host memory, looked up by hashed n-grams, and their gate into the streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import E2M1_VALUES
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable

SMALLEST_MATCH = 1e-6


@dataclass(frozen=True)
class NgramHashSpec:
    """Each n from 2 on, and each head, has its own range of the table's rows, of prime length."""

    multipliers: Tensor  # [longest n] int64: by token, newest first
    primes: Tensor  # [longest n - 1, heads] int64
    missing: int  # the token that stands for those out of reach
    ends_text: bool = False  # `missing` is an end token, and no n-gram reaches past one
    classes: Tensor | None = None  # [vocabulary] int64: what is hashed in each token's place


@dataclass(frozen=True)
class NgramGateSpec:
    weight: Tensor  # [streams, channels] float32: the product of the two norms' weights
    eps: float


class NgramHash(Kernel[NgramHashSpec]):
    capturable = True

    def __init__(self, spec: NgramHashSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.offsets = spec.primes.flatten().cumsum(dim=0).view_as(spec.primes) - spec.primes

    def __call__(self, history: Tensor, slots: Tensor, positions: Tensor, reach: Tensor) -> Tensor:
        """Int64 [tokens, primes]: the rows of the n-grams that end at each token.

        `history` is [slots, positions]. A token's n-grams use at most `reach` of the tokens before it.
        """
        spec, back = self.spec, torch.arange(len(self.spec.multipliers), device=slots.device)
        recent = history[slots[:, None], (positions[:, None] - back).clamp(min=0)].long().clamp(min=0)
        recent.masked_fill_(back > reach[:, None], spec.missing)
        if spec.ends_text:
            earlier = recent[:, 1:]
            earlier.masked_fill_((earlier == spec.missing).cumsum(dim=1) > 0, spec.missing)
        hashed = recent if spec.classes is None else spec.classes[recent]
        mixed = list(accumulate((hashed * spec.multipliers).unbind(dim=1), torch.bitwise_xor))
        return (torch.stack(mixed[1:], dim=1)[..., None] % spec.primes + self.offsets).flatten(1)


class NgramLookup(Kernel[HostTable]):
    def __init__(self, table: HostTable, target: Target) -> None:
        super().__init__(table, target)
        self.table = table

    def __call__(self, rows: Tensor) -> Tensor:
        """The table's int64 `rows` [tokens, n], side by side: [tokens, n * channels]."""
        table, rows = self.table, rows.cpu()
        values = _gathered(table.shards, rows)
        if table.is_fp4:
            codes = torch.stack((values & 15, values >> 4), dim=-1).flatten(2)
            values = torch.tensor(E2M1_VALUES)[codes.int()]
        values = values.float() * table.scale
        if table.scale_shards:
            scales = _gathered(table.scale_shards, rows)
            scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
            values = values * scales.repeat_interleave(table.group, dim=2)
        return values.flatten(1).to(self.target.device, self.target.dtype)


def _gathered(shards: Sequence[Tensor], rows: Tensor) -> Tensor:
    numbers, within = rows // len(shards[0]), rows % len(shards[0])
    found = torch.empty(*rows.shape, shards[0][0].nbytes, dtype=torch.uint8)
    for number in numbers.unique().tolist():
        found[numbers == number] = shards[number].view(torch.uint8)[within[numbers == number]]
    return found.view(shards[0].dtype)


class NgramGate(Kernel[NgramGateSpec]):
    capturable = True

    def __init__(self, spec: NgramGateSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, streams: Tensor, projected: Tensor, into: Tensor | None = None) -> None:
        """Add a value to each of `streams` [tokens, n, channels] in place, as far as its key matches it.

        `projected` is [tokens, (n + 1) * channels]: the keys, then the value. Given `into`, it adds there.
        """
        _, count, channels = streams.shape
        keys, value = projected.unflatten(1, (-1, channels)).float().split((count, 1), dim=1)
        x, eps = streams.float(), self.spec.eps
        sizes = (x.square().mean(dim=2) + eps).rsqrt() * (keys.square().mean(dim=2) + eps).rsqrt()
        match = (x * keys * self.spec.weight).sum(dim=2) * sizes * channels**-0.5
        gates = match.abs().clamp(min=SMALLEST_MATCH).sqrt().copysign(match).sigmoid()
        into = streams if into is None else into
        into.copy_(into + gates[..., None] * value)
