import math

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.ops.step.sampling import FAILED, SAMPLER, SampledRows, Sampler, SamplerSpec, SamplingRow
from moeserve_kernels.ops.step.sampling.reference import gumbel_noise
from moeserve_kernels.ops.step.sampling.rows import knob_table
from moeserve_kernels.ops.step.sampling.triton_sampler import TritonSampler

# The small one ends in the middle of a tile and of a mask's word, and needs two passes over its tiles.
VOCABS = [8323, pytest.param(151936, marks=pytest.mark.gpu), pytest.param(49155, marks=pytest.mark.gpu)]
TRUNCATIONS = [
    {},
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 3000},
    {"top_p": 0.9},
    {"top_p": 0.2},
    {"top_p": 1e-30},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 20, "top_p": 0.5},
    {"top_k": 50, "top_p": 0.8, "min_p": 0.01},
]


@pytest.fixture(params=[Sampler, TritonSampler])
def make_sampler(request, target):
    return lambda vocab: request.param(SamplerSpec(vocab), target)


def pair(vocab, target):
    return TritonSampler(SamplerSpec(vocab), target), Sampler(SamplerSpec(vocab), target)


def ints(values, target):
    return torch.tensor(list(values), dtype=torch.int32, device=target.device)


def rows_for(knobs, target, positions=None):
    slots = ints(range(1, len(knobs) + 1), target)
    return SampledRows(slots, ints(positions or range(len(knobs)), target), knob_table(knobs, target.device))


def random_logits(count, vocab, target, spread=2.0):
    return (spread * torch.randn(count, vocab, generator=torch.Generator().manual_seed(1))).to(target.device)


@pytest.mark.parametrize("vocab", VOCABS)
def test_the_self_check_passes(target, vocab):
    assert mismatch(SAMPLER, pair(vocab, target)[0], SamplerSpec(vocab)) is None


@pytest.mark.parametrize("vocab", VOCABS)
def test_choices_equal_the_sorting_reference(target, vocab):
    temperatures = (0.7, 0, 1.0, 5.0) * 4 if target.device.type == "cuda" else (0.7,)
    settings = [(t, truncation) for t in temperatures for truncation in TRUNCATIONS] + [(0, {})]
    knobs = [SamplingRow(t, seed=i * 2**33 + i, **truncation) for i, (t, truncation) in enumerate(settings)]
    logits, rows = random_logits(len(knobs), vocab, target), rows_for(knobs, target)
    logits[::3] = logits[::3].bfloat16().float()  # ties
    logits[1::4, 40:] -= 50  # all that matters is in one tile
    logits[2::4, :-7] = -torch.inf  # fewer are allowed than top-k keeps
    fast, reference = pair(vocab, target)
    assert fast.choose(logits, rows).tolist() == reference.choose(logits, rows).tolist()


@pytest.mark.gpu
def test_a_row_does_not_depend_on_the_batch(target):
    knobs = [SamplingRow(1.0, seed=i, **TRUNCATIONS[i % len(TRUNCATIONS)]) for i in range(1000)]
    sampler, logits, rows = (
        pair(151936, target)[0],
        random_logits(1000, 151936, target),
        rows_for(knobs, target),
    )
    tokens = sampler.choose(logits, rows)
    scores = sampler.score(logits, tokens, 5)
    for i in range(0, 1000, 37):
        alone = SampledRows(rows.slots[i : i + 1].clone(), rows.positions[i : i + 1].clone(), rows.knobs)
        assert sampler.choose(logits[i : i + 1], alone) == tokens[i]
        for one, among in zip(sampler.score(logits[i : i + 1], tokens[i : i + 1], 5), scores, strict=True):
            assert torch.equal(one[0], among[i])


@pytest.mark.parametrize("truncation", [{}, {"top_k": 12, "top_p": 0.8, "min_p": 0.02}])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution_that_transformers_defines(target, truncation, varying):
    count, logits = 2000, random_logits(1, 24, target, spread=1.0)
    knobs = [SamplingRow(0.8, seed=i if varying == "seed" else 5, **truncation) for i in range(count)]
    rows = rows_for(knobs, target, [7] * count if varying == "seed" else None)
    sampler = pair(24, target)[0 if target.device.type == "cuda" else 1]
    counts = sampler.choose(logits.repeat(count, 1), rows).bincount(minlength=24)

    warped = logits / 0.8
    if truncation:
        for warper in MinPLogitsWarper(0.02), TopKLogitsWarper(12), TopPLogitsWarper(0.8):
            warped = warper(None, warped)
    expected = count * warped[0].softmax(dim=0)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    freedom = int(kept.sum()) - 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4 * math.sqrt(2 * freedom)


def test_noise_is_gumbel_and_unrelated_between_neighbouring_seeds_and_positions():
    tokens = torch.arange(150_000)
    draws = torch.stack([gumbel_noise(*key, tokens) for key in [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0)]])
    draws = torch.cat((draws, draws[:1].roll(1)))
    assert (draws.mean(dim=1) - 0.5772).abs().max() < 0.015
    assert (draws.var(dim=1) - math.pi**2 / 6).abs().max() < 0.04
    assert (draws.corrcoef() - torch.eye(6)).abs().max() < 0.012


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_logits_that_are_not_finite_fail_their_own_row(target, make_sampler, temperature):
    sampler, logits = make_sampler(300), random_logits(6, 300, target)
    rows = rows_for([SamplingRow(temperature, top_p=0.5, top_k=5)] * 6, target)
    rows.slots[5] = 0
    clean = sampler.choose(logits, rows).tolist()
    logits[0, 299], logits[1, 3], logits[2], logits[5] = torch.nan, torch.inf, -torch.inf, torch.nan
    assert sampler.choose(logits, rows).tolist() == [FAILED, FAILED, FAILED, *clean[3:5], 0]


def test_penalties_count_the_history_up_to_each_row(target, make_sampler):
    knobs = SamplingRow(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2.0, prompt_len=2)
    history = ints([[0] * 6, [0, 1, 1, 2, 2, 3], [0, 1, 2, 3, 4, 4]], target)
    rows = SampledRows(
        ints([1, 2, 1, 0], target),
        ints([4, 5, 1, 0], target),
        knob_table([knobs, SamplingRow()], target.device),
    )
    plain = [4.0, -1.0, 2.0, 1.0, 8.0]
    logits = torch.tensor([plain] * 4, device=target.device)
    make_sampler(5).penalize(logits, rows, history)
    assert logits.tolist() == [[2, -2.75, 0, 1, 8], plain, [2, -2, 2, 1, 8], plain]


@pytest.mark.parametrize("vocab", VOCABS)
def test_penalties_equal_the_reference_on_long_histories(target, vocab):
    count = 200 if target.device.type == "cuda" else 2  # enough that a block takes several rows
    history = torch.randint(3000, (count + 1, 5000), generator=torch.Generator().manual_seed(0)).int()
    rows = rows_for([SamplingRow(0, 1, 0, 0.3, -0.2, 1.3, prompt_len=2500)] * count, target, [4321] * count)
    results = [random_logits(count, vocab, target) for _ in range(2)]
    for sampler, logits in zip(pair(vocab, target), results, strict=True):
        sampler.penalize(logits, rows, history.to(target.device))
    torch.testing.assert_close(*results)


def test_a_mask_keeps_only_its_tokens_and_hides_no_nan(target, make_sampler):
    logits = torch.zeros(3, 70, device=target.device)
    logits[2, 1] = torch.nan
    make_sampler(70).forbid(logits, ints([2, 0], target), ints([[1, 0, 0], [-(2**31), 0, 32]], target))
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in logits] == [[31, 69], list(range(70)), [0]]
    assert logits[2, 1].isnan()


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("top", [0, 20])
def test_scores_equal_a_float64_softmax(target, make_sampler, vocab, top):
    logits, tokens = random_logits(2, vocab, target), ints([vocab - 1, 5], target)
    logits[1, [5, 6, 200, 7]] = 20.0  # tied, three of them in one tile
    scores = make_sampler(vocab).score(logits, tokens, top)
    exact = logits.double().log_softmax(dim=1).float()
    torch.testing.assert_close(scores.logprobs, exact[[0, 1], tokens])
    torch.testing.assert_close(scores.top_logprobs, exact.topk(top).values)
    torch.testing.assert_close(scores.top_logprobs, exact.gather(1, scores.top_ids.long()))
    assert all(len(set(ids)) == top for ids in scores.top_ids.tolist())
    assert scores.ranks.tolist() == [1 + logits[0].argsort(descending=True).tolist().index(vocab - 1), 1]
