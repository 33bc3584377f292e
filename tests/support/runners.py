"""Real runners for whole-engine tests, and comparisons of their replies."""

from unittest.mock import patch

import torch

from moeserve.cli.flags import parse_settings
from moeserve.engine.startup.build import build_runner
from moeserve.ipc.protocol import SamplingParams
from moeserve.models.families import FAMILIES
from moeserve.parallel.mesh import Meshes
from tests.support.exposing import write_config

SMALL = "--max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 256 --num-gpu-blocks-override 128"
EXACT = "--dtype float32 --activation-quantization none"


def runner_for(folder, flags=EXACT, device="cpu", target=None, drafts=None):
    """`flags` are `moeserve serve`'s, laid over a small cache. `drafts` is --speculative-config's JSON."""
    argv = [
        str(folder),
        *SMALL.split(),
        *flags.split(),
        *(["--speculative-config", drafts] if drafts else []),
    ]
    settings = parse_settings(argv, environ={})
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
