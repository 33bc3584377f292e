"""DeepSeek's sparse families at their published widths, cut to one layer of each kind, on a GPU."""

import pytest
import torch

from moeserve.config import ModelSettings
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import forward_logprobs
from tests.support.deepseek import NGRAM_DRAFTS
from tests.support.exposing import DEEPSEEK_V3, FP8, poison, write_config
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

LONG = {"vocab_size": 8192, "max_position_embeddings": 33000, "n_routed_experts": 16}
V4 = LONG | {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 3,
    "num_attention_heads": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
}
V41 = V4 | {
    "model_type": "deepseek_v41",
    "hidden_size": 5120,
    "num_hidden_layers": 4,
    "moe_intermediate_size": 2304,
    "q_lora_rank": 1280,
    "rms_norm_eps": 1e-20,
    "num_hash_layers": 0,
    "index_n_heads": 32,
    "compress_ratios": [0, 2, 1, 1],
    "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3],
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 256,
    "candidate_block_size": 8,
    "engram_layer_ids": [1],
    "engram_num_embeddings": [30000],
    "engram_vocab_size": 1000,
    "engram_compressed_vocab_size": 5000,
}
UE8M0 = FP8 | {"scale_fmt": "ue8m0"}
FAMILIES = {
    "V3.2": (DEEPSEEK_V3 | LONG | {"model_type": "deepseek_v32"}, UE8M0),
    "V4": (V4, UE8M0 | {"expert_dtype": "fp4"}),
    "V4.1": (V41, UE8M0 | {"expert_dtype": "fp4", "weight_block_size": [32, 32]}),
}
LONG_PROMPT = 12000  # beyond every top-k, and as much as the references run in a few seconds
FLAGS = (
    "--load-format dummy --max-model-len 33000 --max-num-batched-tokens 2048 --max-num-seqs 4 "
    "--block-size 128 --num-gpu-blocks-override 300"
)


@pytest.fixture(
    scope="module", params=[(family, cache) for family in FAMILIES for cache in ("auto", "fp8")], ids="-".join
)
def served(request, tmp_path_factory):
    family, cache = request.param
    folder = write_config(tmp_path_factory.mktemp("deepseek"), *FAMILIES[family])
    drafts = None if cache == "auto" else HEAD_DRAFTS if family == "V3.2" else NGRAM_DRAFTS
    runner = runner_for(folder, f"{FLAGS} --kv-cache-dtype {cache}", "cuda", drafts=drafts)
    settings, plain = ModelSettings(str(folder), load_format="dummy"), Target(torch.device("cuda"))

    def oracles(tokens):
        """The reference's logprobs, and float32's."""
        models = (load_model(settings, Selector(t), fp8_cache=cache == "fp8") for t in (plain, plain.exact()))
        return [forward_logprobs(loaded, tokens[:-1], "cuda") for loaded in models]

    return runner, oracles


def assert_near(entries, first, oracles):
    ids, rows = torch.tensor([entry.top_ids for entry in entries]), slice(first, first + len(entries))
    ours = torch.tensor([entry.top_logprobs for entry in entries])
    assert_errors_near_the_references(ours, *(logprobs[rows].gather(1, ids) for logprobs in oracles))


def test_it_matches_its_references(served):
    runner, oracles_for = served
    poison(runner)
    prompt, *others = (random_prompt(n, n, LONG["vocab_size"]) for n in (2600, 1, 130))
    reply = Offline(runner).generate([prompt, *others], greedy(100, logprobs=20, prompt_logprobs=20))[0]
    oracles = oracles_for(prompt + reply.token_ids)
    assert_near(reply.prompt_logprobs, 0, oracles)
    assert_near(reply.logprobs, len(prompt) - 1, oracles)
    (short,) = Offline(runner).generate([prompt[:150]], greedy(1, prompt_logprobs=20))
    assert_near(short.prompt_logprobs, 0, oracles)


def test_it_matches_them_after_a_long_prompt_and_from_the_cache(served):
    runner, oracles_for = served
    poison(runner)
    prompt = random_prompt(LONG_PROMPT, 0, LONG["vocab_size"])
    engine = Offline(runner)
    # The second resumes two tokens before its end, from a snapshot that the first saved inside a chunk.
    for own, cached in (prompt, 0), (prompt[:11778], 11776):
        (reply,) = engine.generate([own], greedy(100, logprobs=20))
        assert reply.cached_tokens == cached
        assert_near(reply.logprobs, len(own) - 1, oracles_for(own + reply.token_ids))


def test_graph_replay_equals_eager_mode(served):
    assert_graphs_equal_eager_steps(served[0])
