import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.offline import every_way
from tests.support.runners import assert_replies_match, greedy, random_prompt, runner_for


@pytest.mark.parametrize(
    ("format", "overrides"),
    [("bf16", {}), ("fp8", {}), ("bf16", {"mlp_only_layers": [0], "norm_topk_prob": False})],
    ids=["bf16", "fp8", "a dense layer"],
)
def test_the_engine_equals_transformers_however_it_schedules(tmp_path, format, overrides):
    checkpoint = write_checkpoint(tmp_path, "qwen3_moe", format, **overrides)
    prompt = random_prompt(41)
    replies = every_way(runner_for(tmp_path), prompt, greedy(9, logprobs=0, prompt_logprobs=0))
    assert_replies_match(replies, prompt, checkpoint.greedy(prompt, 9), checkpoint.logprobs)
