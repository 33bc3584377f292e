"""GLM-5 and dense Qwen at their published widths, cut to one layer of each kind, on a GPU."""

import pytest

from moeserve.cli import main
from tests.support.deepseek import NGRAM_DRAFTS
from tests.support.exposing import FP8, poison, write_config
from tests.support.offline import Offline
from tests.support.qwen import HEAD_DRAFTS
from tests.support.runners import greedy, random_prompt, runner_for

pytestmark = pytest.mark.gpu

SHORT = {"vocab_size": 8192, "max_position_embeddings": 8192, "num_hidden_layers": 2, "rope_theta": 1e6}
GLM = SHORT | {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "intermediate_size": 12288,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "shared"],
    "n_routed_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
QWEN3 = SHORT | {
    "model_type": "qwen3",
    "hidden_size": 5120,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 25600,
}
QWEN35 = QWEN3 | {
    "model_type": "qwen3_5",
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "intermediate_size": 17408,
    "linear_num_value_heads": 48,
    "full_attention_interval": 2,
}
NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "ignore": ["lm_head", "*self_attn*", "*linear_attn*"],
}
FAMILIES = {"GLM-5": (GLM, HEAD_DRAFTS), "Qwen3": (QWEN3, NGRAM_DRAFTS), "Qwen3.5": (QWEN35, HEAD_DRAFTS)}
FLAGS = (
    "--load-format dummy --max-model-len 8192 --max-num-batched-tokens 2048 --max-num-seqs 4 "
    "--num-gpu-blocks-override 200"
)


@pytest.mark.parametrize("format", [FP8, NVFP4], ids=["fp8", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_serves_on_fast_kernels_that_match_their_references(tmp_path, family, format, caplog):
    config, drafts = FAMILIES[family]
    write_config(tmp_path, config, format)
    with caplog.at_level("INFO"):
        runner = runner_for(tmp_path, FLAGS, "cuda", drafts=drafts)
    assert runner.graphs and "failed its self-check" not in caplog.text
    poison(runner)
    replies = Offline(runner).generate([random_prompt(n, n, 8192) for n in (2600, 1, 130)], greedy(20))
    assert [(reply.error, len(reply.token_ids)) for reply in replies] == [(None, 20)] * 3
    del runner
    assert main(["verify", str(tmp_path), "--load-format", "dummy", "--tokens", "2600"]) == 0
