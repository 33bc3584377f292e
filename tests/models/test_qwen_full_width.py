"""Qwen's hybrid families at their published widths, cut to one layer of each kind, on a GPU."""

from unittest.mock import patch

import pytest
import torch

from moeserve.checkpoint.dummy import DummyWeights
from moeserve.config import ModelSettings
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import forward_logprobs
from tests.support.deepseek import NGRAM_DRAFTS
from tests.support.exposing import FP8, poison, write_config
from tests.support.offline import Offline
from tests.support.qwen import HEAD_DRAFTS
from tests.support.runners import (
    assert_errors_near_the_references,
    assert_graphs_equal_eager_steps,
    greedy,
    random_prompt,
    runner_for,
)

pytestmark = pytest.mark.gpu

VOCAB = 8192
NEXT = {
    "model_type": "qwen3_next",
    "vocab_size": VOCAB,
    "max_position_embeddings": 33000,
    "hidden_size": 2048,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_experts": 64,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "rope_theta": 1e7,
}
FLASH_NEXT = NEXT | {
    "model_type": "qwen4_exp",
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 1000,
    "eos_token_id": 1,
}
ALL_BUT_EXPERTS = ["*_attn.*", "*.shared_expert.*", "*.ple.*_proj"]
# The config, the modules that stay in BF16, and the drafts.
FAMILIES = {
    "Qwen3-Next": (NEXT, [], HEAD_DRAFTS),
    "Qwen3.5": (NEXT | {"model_type": "qwen3_5_moe"}, [], None),
    "Flash-Next": (FLASH_NEXT, ALL_BUT_EXPERTS, NGRAM_DRAFTS),
}
LONG_PROMPT = 12000  # the references take a second or so for each few thousand
FLAGS = (
    "--load-format dummy --max-model-len 33000 --max-num-batched-tokens 2048 --max-num-seqs 4 "
    "--num-gpu-blocks-override 600"
)


class Remembering(DummyWeights):
    """Its delta-net heads remember for up to thousands of tokens, and its norms keep rows at their size."""

    def tensor(self, name, *args, **options):
        values = super().tensor(name, *args, **options)
        if name.endswith("A_log"):
            return torch.linspace(-8, 1, len(values), device=values.device)
        multiplies_by_one_more = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        return values - 1 if multiplies_by_one_more else values


class Forgetful(Remembering):
    """A planted fault: the delta net's state decays too fast."""

    def tensor(self, name, *args, **options):
        return super().tensor(name, *args, **options) + 2 * name.endswith("A_log")


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    config, unquantized, drafts = FAMILIES[request.param]
    folder = write_config(
        tmp_path_factory.mktemp("qwen"), config, FP8 | {"modules_to_not_convert": unquantized}
    )
    with patch("moeserve.loader.model_loader.DummyWeights", Remembering):
        yield folder, runner_for(folder, FLAGS, "cuda", drafts=drafts)


def test_it_matches_its_references(served):
    folder, runner = served
    poison(runner)
    prompt, *others = (random_prompt(n, n, VOCAB) for n in (2600, 1, 130))
    reply = Offline(runner).generate([prompt, *others], greedy(40, logprobs=20, prompt_logprobs=20))[0]
    entries, tokens = reply.prompt_logprobs + reply.logprobs, (prompt + reply.token_ids)[:-1]
    ids, ours = (torch.tensor([getattr(e, field) for e in entries]) for field in ("top_ids", "top_logprobs"))
    settings, plain = ModelSettings(str(folder), load_format="dummy"), Target(torch.device("cuda"))

    def logprobs(target):
        return forward_logprobs(load_model(settings, Selector(target)), tokens, "cuda").gather(1, ids)

    reference, truth = logprobs(plain), logprobs(plain.exact())
    with patch("moeserve.loader.model_loader.DummyWeights", Forgetful):
        faulty = logprobs(plain)
    for part in slice(2048), slice(2048, len(prompt) - 1), slice(len(prompt) - 1, None):
        assert_errors_near_the_references(ours[part], reference[part], truth[part])
        with pytest.raises(AssertionError):
            assert_errors_near_the_references(faulty[part], reference[part], truth[part])


def test_graph_replay_equals_eager_mode(served):
    assert_graphs_equal_eager_steps(served[1])


def test_it_matches_them_after_a_long_prompt_and_from_the_cache(served):
    folder, runner = served
    poison(runner)
    engine, prompt = Offline(runner), random_prompt(LONG_PROMPT, 0, VOCAB)
    engine.generate([prompt], greedy(1))
    (reply,) = engine.generate([prompt], greedy(100, logprobs=20))
    assert reply.cached_tokens > LONG_PROMPT - 200
    ids, ours = (torch.tensor([getattr(e, f) for e in reply.logprobs]) for f in ("top_ids", "top_logprobs"))
    settings, plain = ModelSettings(str(folder), load_format="dummy"), Target(torch.device("cuda"))
    models = (load_model(settings, Selector(target)) for target in (plain, plain.exact()))
    oracles = (forward_logprobs(loaded, (prompt + reply.token_ids)[:-1], "cuda") for loaded in models)
    assert_errors_near_the_references(ours, *(logprobs[-len(ids) :].gather(1, ids) for logprobs in oracles))
