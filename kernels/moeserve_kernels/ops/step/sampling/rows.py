"""What sampling needs to know about each row of logits."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Takes the place of a token where the logits held NaN or infinity, or allowed nothing.
FAILED = -2

_LAYOUT = struct.Struct("<6f2iq")
KNOB_WORDS = _LAYOUT.size // 4


class SamplingRow(NamedTuple):
    """One sequence's settings. On the device each is a 32-bit word, in this order; the seed is two."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    top_k: int = 0  # 0 is off
    prompt_len: int = 0
    seed: int = 0

    @property
    def penalizes(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self)

    @classmethod
    def unpack(cls, words: Tensor) -> "SamplingRow":
        return cls(*_LAYOUT.unpack(words.cpu().numpy().tobytes()))


def knob_table(knobs: list[SamplingRow], device: torch.device) -> Tensor:
    """A table for probes and tests, in which `knobs[i]` belongs to slot i + 1."""
    packed = bytearray(b"".join(each.pack() for each in (SamplingRow(), *knobs)))
    return torch.frombuffer(packed, dtype=torch.int32).view(-1, KNOB_WORDS).to(device)


@dataclass(frozen=True)
class SampledRows:
    slots: Tensor  # [rows] int32; 0 for padding, which gives token 0
    positions: Tensor  # [rows] int32: of the token whose successor the row scores
    knobs: Tensor  # [slots, KNOB_WORDS] int32


class Scores(NamedTuple):
    logprobs: Tensor  # [rows] float32
    ranks: Tensor  # [rows] int32: one more than the number of likelier tokens
    top_ids: Tensor  # [rows, top] int32, likeliest first
    top_logprobs: Tensor  # [rows, top] float32
