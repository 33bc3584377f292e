"""DeepSeek's sparse families at their published widths, cut to one layer of each kind, on a GPU."""

import pytest
import torch

from moeserve.config import ModelSettings
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import ERROR_RATIO, Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import forward_logprobs
from tests.support.exposing import DEEPSEEK_V3, FP8, poison, write_config
from tests.support.offline import Offline
from tests.support.runners import greedy, random_prompt, runner_for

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
FLAGS = (
    "--load-format dummy --max-model-len 33000 --max-num-batched-tokens 2048 --max-num-seqs 4 "
    "--block-size 128 --num-gpu-blocks-override 300"
)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_its_references_and_serves_a_long_prompt(tmp_path, family, cache):
    write_config(tmp_path, *FAMILIES[family])
    runner = runner_for(tmp_path, f"{FLAGS} --kv-cache-dtype {cache}", "cuda")
    assert runner.graphs  # so no layer fell back to a reference that reads the device
    poison(runner)
    prompt, *others = (random_prompt(n, n, LONG["vocab_size"]) for n in (2600, 1, 130))
    reply = Offline(runner).generate([prompt, *others], greedy(40, logprobs=20, prompt_logprobs=20))[0]

    tokens, plain = (prompt + reply.token_ids)[:-1], Target(torch.device("cuda"))
    settings = ModelSettings(str(tmp_path), load_format="dummy")
    models = (load_model(settings, Selector(t), fp8_cache=cache == "fp8") for t in (plain, plain.exact()))
    reference, truth = (forward_logprobs(loaded, tokens, "cuda") for loaded in models)

    def assert_near(entries, first):
        """By medians, since one flipped choice of an expert or an entry outweighs all else in its row."""
        ids, rows = torch.tensor([entry.top_ids for entry in entries]), slice(first, first + len(entries))
        ours, expected = torch.tensor([entry.top_logprobs for entry in entries]), truth[rows].gather(1, ids)
        allowed = ERROR_RATIO * (reference[rows].gather(1, ids) - expected).abs().median()
        assert (ours - expected).abs().median() <= allowed

    assert_near(reply.prompt_logprobs, 0)
    assert_near(reply.logprobs, len(prompt) - 1)
    (short,) = Offline(runner).generate([prompt[:150]], greedy(1, prompt_logprobs=20))  # padded to a graph
    assert_near(short.prompt_logprobs, 0)

    (long,) = Offline(runner).generate([random_prompt(32000, 0, LONG["vocab_size"])], greedy(8))
    assert (long.error, len(long.token_ids)) == (None, 8)
