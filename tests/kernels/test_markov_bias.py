"""DSpark's Markov bias."""

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.ops.step.markov_bias import MARKOV_BIAS, MarkovBias, MarkovBiasSpec
from moeserve_kernels.ops.step.markov_bias.triton_bias import TritonMarkovBias


@pytest.mark.parametrize("rough", [False, True])
@pytest.mark.parametrize(("vocab", "rank"), [(301, 24), pytest.param(129280, 256, marks=pytest.mark.gpu)])
def test_the_self_check_passes(target, vocab, rank, rough):
    spec = MarkovBiasSpec(*(probe_rows(target, vocab, rank, seed=seed) for seed in (1, 2)), rough)
    assert mismatch(MARKOV_BIAS, TritonMarkovBias(spec, target), spec) is None


@pytest.mark.parametrize("kind", [MarkovBias, TritonMarkovBias])
def test_a_row_gets_the_bias_of_its_token(target, kind):
    embed, head = (probe_rows(target, 50, 32, seed=seed) for seed in (1, 2))
    logits = torch.full((3, 2, 50), torch.nan, device=target.device)
    logits[:, 1] = 4
    previous = torch.tensor([49, 0, 7], dtype=torch.int32, device=target.device)
    biased = kind(MarkovBiasSpec(embed, head, rough=False), target)(logits[:, 1], previous)
    torch.testing.assert_close(biased, 4 + embed[[49, 0, 7]].float() @ head.float().T, atol=1e-4, rtol=0)
