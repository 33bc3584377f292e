"""DSpark's Markov head: a bias on each draft's logits, from the token that was drawn before it."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.step.markov_bias.reference import MarkovBias, MarkovBiasSpec
from moeserve_kernels.ops.step.markov_bias.triton_bias import TritonMarkovBias

__all__ = ["MARKOV_BIAS", "MarkovBias", "MarkovBiasSpec"]

PROBED_ROWS = 3, 37


def _describe(spec: MarkovBiasSpec) -> str:
    return "{}x{}".format(*spec.head.shape) + ", rough" * spec.rough


def _probe(bias: MarkovBias, spec: MarkovBiasSpec) -> list[Tensor]:
    """It reports the bias alone, whose errors larger logits would hide."""
    results, vocab = [], len(spec.head)
    for count in PROBED_ROWS:
        logits = probe_rows(bias.target, 1 + count, vocab).float().div_(16)[1:]
        tokens = torch.arange(2 * count, dtype=torch.int32, device=logits.device) * 7919 % vocab
        results.append(bias(logits, tokens[::2]) - logits)
    return results


MARKOV_BIAS = Operation("markov bias", (TritonMarkovBias,), MarkovBias, _describe, _probe)
