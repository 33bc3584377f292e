"""Sampling in plain torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.sampling.rows import FAILED, SampledRows, SamplingRow, Scores

Bits = TypeVar("Bits", int, Tensor)

MIXERS = 0x21F0AAAD, 0x735A2D97
SEED_SALT = 0x3C6EF372  # the hash leaves 0 at 0
LARGEST_BELOW_ONE = 1 - 2.0**-24
# Finite, so that a grammar which allows nothing but a stop token overrules min_tokens.
BANNED = -1e30
_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class SamplerSpec:
    vocab_size: int


class Sampler(Kernel[SamplerSpec]):
    """Logits are contiguous float32 [rows, vocab_size]. No row's result depends on another row."""

    def __init__(self, spec: SamplerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.vocab_size = spec.vocab_size

    def add_biases(self, logits: Tensor, positions: Tensor, biases: Tensor) -> None:
        """`biases` is int32 [1 + room, 4], and its first value is the number of entries that follow.

        An entry is a row, a token, the bits of its float32 bias, and a position before which it is banned.
        """
        rows, tokens, amounts, banned_before = biases[1 : 1 + int(biases[0, 0])].T
        logits[rows, tokens] += amounts.view(torch.float32).masked_fill(
            positions[rows] < banned_before, BANNED
        )

    def penalize(self, logits: Tensor, rows: SampledRows, history: Tensor) -> None:
        """Repetition counts every token up to the row's position; presence and frequency skip the prompt."""
        for row, slot, position, knobs in _live(rows):
            if knobs.penalizes:
                tokens = history[slot, : position + 1]
                seen = tokens.unique()
                counts = tokens[knobs.prompt_len :].bincount(minlength=self.vocab_size)[seen]
                x = logits[row, seen]
                x = torch.where(x > 0, x / knobs.repetition_penalty, x * knobs.repetition_penalty)
                logits[row, seen] = (
                    x - knobs.frequency_penalty * counts - knobs.presence_penalty * (counts > 0)
                )

    def forbid(self, logits: Tensor, masked_rows: Tensor, bits: Tensor) -> None:
        """Row `masked_rows[i]` keeps token t only if bit t % 32 of the int32 `bits[i, t // 32]` is set."""
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        for row, words in zip(masked_rows.tolist(), bits, strict=True):
            allowed = (words[:, None] >> shifts & 1).flatten()[: self.vocab_size]
            logits[row] += torch.where(allowed == 1, 0.0, -torch.inf)  # a sum, so that NaN still shows

    def choose(self, logits: Tensor, rows: SampledRows) -> Tensor:
        """An int32 token for each row, or FAILED: the best once hashed Gumbel noise is added."""
        tokens = [0] * len(logits)
        for row, _, position, knobs in _live(rows):
            x = logits[row]
            if not math.isfinite(x.max()):
                tokens[row] = FAILED
            elif knobs.temperature == 0:
                tokens[row] = int(x.argmax())
            else:
                kept = (x >= _cutoff(x, knobs)).nonzero()[:, 0]
                noisy = x[kept] + knobs.temperature * gumbel_noise(knobs.seed, position, kept)
                tokens[row] = int(kept[noisy.argmax()])
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def as_sampled(self, logits: Tensor, settings: Tensor, tokens: Tensor) -> Tensor:
        """The logits that `choose` drew `tokens` from: at their temperature, with what it cut off banned.

        `settings` has each row's `SamplingRow`. It sorts every row, and never reads the device on the host.
        """
        temperature, top_p, min_p = settings.view(torch.float32)[:, :3].T[..., None]
        top_k = settings[:, SamplingRow._fields.index("top_k"), None].long()
        scaled = (logits - logits.amax(dim=1, keepdim=True)) / temperature.masked_fill(temperature == 0, 1)
        ordered = scaled.sort(dim=1, descending=True).values
        cutoff = min_p.log().maximum(ordered.gather(1, (top_k - 1) % self.vocab_size))
        shares = ordered.double().masked_fill(ordered < cutoff, -torch.inf).softmax(dim=1)
        inside = (shares.cumsum(dim=1) - shares < top_p) | (top_p == 1)
        cutoff = cutoff.maximum(ordered.masked_fill(~inside, 0).amin(dim=1, keepdim=True))
        # Rounding must not cut off the token that was drawn.
        cutoff = cutoff.minimum(scaled.gather(1, tokens.long().clamp(min=0)[:, None]))
        return scaled.masked_fill((scaled < cutoff) & (temperature > 0), BANNED).clamp(min=BANNED)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        """How likely each row makes its int32 token, and its `top` likeliest. FAILED counts as token 0."""
        index = tokens.long().clamp(min=0)[:, None]
        logprobs = logits.log_softmax(dim=1)
        ranks = 1 + (logits > logits.gather(1, index)).sum(dim=1)
        best = logits.topk(top).indices
        return Scores(logprobs.gather(1, index)[:, 0], ranks.int(), best.int(), logprobs.gather(1, best))


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    low = _mix(seed & _WORD ^ SEED_SALT)
    high = _mix((seed >> 32) + low & _WORD)
    first_key = _mix(low + _mix(high + position & _WORD) & _WORD)
    second_key = _mix(first_key + high & _WORD) + position & _WORD
    bits = _mix(_mix(tokens.long() ^ first_key) + second_key & _WORD)
    # The largest noise comes from the smallest draws, where float32 is finest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_BELOW_ONE)
    return -(-(-uniform).log1p()).log()


def _mix(x: Bits) -> Bits:
    x = (x ^ x >> 16) * MIXERS[0] & _WORD
    x = (x ^ x >> 15) * MIXERS[1] & _WORD
    return x ^ x >> 15


def _cutoff(logits: Tensor, knobs: SamplingRow) -> Tensor:
    """The lowest logit that survives min-p, top-k and top-p, in that order. Ties survive together."""
    kept = logits
    if knobs.min_p > 0:
        kept = kept[kept >= kept.max() + knobs.temperature * math.log(knobs.min_p)]
    if 0 < knobs.top_k < len(kept):
        kept = kept[kept >= kept.topk(knobs.top_k).values[-1]]
    if knobs.top_p < 1:
        kept = kept.sort(descending=True).values
        shares = ((kept.double() - kept[0]) / knobs.temperature).softmax(dim=0)
        kept = kept[shares.cumsum(dim=0) - shares < knobs.top_p]
    return kept.min()


def _live(rows: SampledRows) -> Iterator[tuple[int, int, int, SamplingRow]]:
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot:
            yield row, slot, position, SamplingRow.unpack(rows.knobs[slot])
