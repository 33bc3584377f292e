"""Graphs on a GPU, for the families that have no other test at their published widths."""

import pytest

from tests.support.deepseek import NGRAM_DRAFTS
from tests.support.exposing import write_config
from tests.support.runners import assert_graphs_equal_eager_steps, runner_for

pytestmark = pytest.mark.gpu

SHORT = {
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 2,
    "num_key_value_heads": 8,
}
GRANITE = SHORT | {
    "model_type": "granitemoe",
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,
    "residual_multiplier": 0.22,
}
LLAMA4 = SHORT | {
    "model_type": "llama4_text",
    "hidden_size": 5120,
    "num_attention_heads": 40,
    "num_local_experts": 4,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 1024,
}
FLAGS = "--load-format dummy --max-model-len 4096 --max-num-batched-tokens 2048 --num-gpu-blocks-override 200"


@pytest.mark.parametrize("config", [GRANITE, LLAMA4], ids=["granite", "llama4"])
def test_graph_replay_equals_eager_mode(tmp_path, config):
    assert_graphs_equal_eager_steps(
        runner_for(write_config(tmp_path, config), FLAGS, "cuda", drafts=NGRAM_DRAFTS)
    )
