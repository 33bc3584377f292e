"""Real runners for whole-engine tests, and comparisons of their replies."""

from contextlib import nullcontext
from unittest.mock import patch

import torch

from moeserve.cli.flags import parse_settings
from moeserve.engine.startup import step_costs
from moeserve.engine.startup.build import build_runner
from moeserve.ipc.protocol import SamplingParams
from moeserve.models.families import FAMILIES
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.selection import ERROR_RATIO
from tests.support.exposing import poison, write_config
from tests.support.graphs import counting_replays
from tests.support.offline import Offline

SMALL = "--max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 256 --num-gpu-blocks-override 128"
TAIL_ERROR_RATIO = 2  # a high quantile rests on fewer values than the median
EXACT = "--dtype float32 --activation-quantization none"


def runner_for(folder, flags=EXACT, device="cpu", target=None, drafts=None, timed=False):
    """`flags` are `moeserve serve`'s, laid over a small cache. `drafts` is --speculative-config's JSON.

    Unless its steps are `timed`, draft lengths follow only the budget, and so are the same in every run.
    """
    argv = [
        str(folder),
        *SMALL.split(),
        *flags.split(),
        *(["--speculative-config", drafts] if drafts else []),
    ]
    settings = parse_settings(argv, environ={})
    with nullcontext() if timed else patch.object(step_costs, "time_steps", return_value=()):
        return build_runner(settings, folder, Meshes(device=torch.device(device)), target=target)


def toy_runner(folder, family, vocab_size, flags="", drafts=None):
    """For a `Model` subclass that has no weights."""
    sizes = {
        "hidden_size": 1,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 256,
    }
    write_config(folder, {"model_type": "toy", "vocab_size": vocab_size} | sizes)
    with patch.dict(FAMILIES, toy=family):
        return runner_for(folder, f"{EXACT} --load-format dummy {flags}", drafts=drafts)


def greedy(max_tokens, **options):
    return SamplingParams(max_tokens, temperature=0, **options)


def random_prompt(length, seed=0, vocab_size=320):
    return torch.randint(4, vocab_size, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def values(logprobs):
    return torch.tensor([entry.logprob for entry in logprobs])


def assert_replies_match(replies, prompt, expected_tokens, logprobs_of, tolerance=1e-3):
    """`logprobs_of(token_ids)` is the oracle: row i is the distribution of the token after position i."""
    tokens = torch.tensor(prompt + expected_tokens)
    expected = logprobs_of(tokens.tolist())[:-1].gather(1, tokens[1:, None])[:, 0]
    for way, reply in replies.items():
        assert reply.token_ids == expected_tokens, way
        assert (values(reply.logprobs) - expected[len(prompt) - 1 :]).abs().max() < tolerance, way
        if way != "prefix hit":
            assert (values(reply.prompt_logprobs) - expected[: len(prompt) - 1]).abs().max() < tolerance, way


def assert_errors_near_the_references(ours, reference, truth):
    """By quantiles, since one flipped choice of an expert or an entry outweighs all else in its row."""
    quantiles = torch.tensor([0.5, 0.95])
    errors, allowed = ((x - truth).abs().flatten().quantile(quantiles) for x in (ours, reference))
    print(f"median and 95th percentile: {errors.tolist()}, the reference's {allowed.tolist()}")
    assert (errors <= torch.tensor([ERROR_RATIO, TAIL_ERROR_RATIO]) * allowed).all()


def assert_graphs_equal_eager_steps(runner):
    """Prompts arrive among decodes, at lengths that no graph was captured with."""

    def replies():
        poison(runner)
        engine, answers = Offline(runner, draft_token_budget=runner.capacity.draft_token_budget), []
        for seed, length in enumerate((70, 3, 333, 1, 1100, 129, 2500)):
            options = {"presence_penalty": 1.5, "logit_bias": {5: 1.0}} if seed > 3 else {}
            sampling = SamplingParams(12, seed, top_p=0.9, logprobs=2 if seed in (0, 6) else None, **options)
            prompt = random_prompt(min(length, runner.capacity.max_model_len - 20), seed, runner.vocab_size)
            answers.append(engine.submit(prompt, sampling))
            while engine.busy and (len(answers[-1].token_ids) < 5 or seed == 6):
                engine.loop.step()
                engine.loop.commit()  # without overlap, since what is planned would depend on timing
        assert all(len(answer.token_ids) == 12 for answer in answers)
        return answers

    with counting_replays(runner) as replays:
        replayed = replies()
    mixed = {(key.tokens, phase) for key, phase in replays if key.decodes and key.chunk_tokens}
    assert len({tokens for tokens, _ in mixed}) >= 2
    assert {phase for _, phase in mixed} >= {"forward", "sample_adjusted"}
    with patch.object(runner, "graphs", {}):
        assert replies() == replayed
