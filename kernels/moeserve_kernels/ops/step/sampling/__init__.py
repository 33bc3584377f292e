"""From logits to tokens: penalties, masks, truncation, hashed noise and logprobs."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation
from moeserve_kernels.ops.step.sampling.reference import Sampler, SamplerSpec
from moeserve_kernels.ops.step.sampling.rows import (
    FAILED,
    KNOB_WORDS,
    SampledRows,
    SamplingRow,
    Scores,
    knob_table,
)
from moeserve_kernels.ops.step.sampling.triton_sampler import TritonSampler

__all__ = [
    "FAILED",
    "KNOB_WORDS",
    "SAMPLER",
    "SampledRows",
    "Sampler",
    "SamplerSpec",
    "SamplingRow",
    "Scores",
]

_PROBED = [
    SamplingRow(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=1.5, prompt_len=9),
    SamplingRow(temperature=1.0, seed=2**40 + 1),
    SamplingRow(temperature=1.5, top_p=0.25, seed=2),
    SamplingRow(temperature=4.0, top_k=20, top_p=0.75, seed=3),
    SamplingRow(temperature=2.0, min_p=0.125, seed=4),
]


def _probe(sampler: Sampler, spec: SamplerSpec) -> list[Tensor]:
    device, vocab, count = sampler.target.device, spec.vocab_size, len(_PROBED) + 1
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(count, vocab, generator=generator)).to(device)
    history = torch.randint(min(vocab, 16), (count, 32), generator=generator, dtype=torch.int32).to(device)
    bits = torch.randint(-(2**31), 2**31, (1, -(-vocab // 32)), generator=generator, dtype=torch.int32)
    slots = torch.arange(count, dtype=torch.int32, device=device)
    rows = SampledRows(slots, slots + 20, knob_table(_PROBED, device))

    two = int(torch.tensor(2.0).view(torch.int32))
    biases = torch.tensor([[2, 0, 0, 0], [1, 1, two, 0], [2, 0, two, 23], [3, 0, two, 0]], dtype=torch.int32)
    sampler.add_biases(logits, rows.positions, biases.to(device))
    sampler.penalize(logits, rows, history)
    scores = sampler.score(logits, slots, min(vocab, 3))
    sampler.forbid(logits, slots[3:4].clone(), bits.to(device))
    tokens = sampler.choose(logits, rows)
    return [result.float() for result in (*scores, logits[:, :16].clamp(min=-20), tokens)]


SAMPLER = Operation("sampling", (TritonSampler,), Sampler, lambda spec: f"{spec.vocab_size} tokens", _probe)
