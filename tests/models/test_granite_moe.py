import pytest
import torch

from moeserve.checkpoint.hub import fetch_weights
from moeserve.config.model import DEFAULT_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.offline import every_way
from tests.support.runners import assert_replies_match, greedy, random_prompt, runner_for

TEXT = "The Rhine rises in the Swiss Alps, passes Basel, Strasbourg and Cologne, and reaches the sea in"


def test_the_engine_equals_transformers_however_it_schedules(tmp_path):
    checkpoint, prompt = write_checkpoint(tmp_path, "granitemoe"), random_prompt(41)
    replies = every_way(runner_for(tmp_path), prompt, greedy(9, logprobs=0, prompt_logprobs=0))
    assert_replies_match(replies, prompt, checkpoint.greedy(prompt, 9), checkpoint.logprobs)


@pytest.mark.real_model
@torch.no_grad()
def test_so_does_the_real_model():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = fetch_weights(DEFAULT_MODEL)
    prompt = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    replies = every_way(runner_for(folder), prompt, greedy(6, logprobs=0, prompt_logprobs=0))

    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logprobs = oracle(torch.tensor([prompt + replies["alone"].token_ids])).logits[0].log_softmax(dim=-1)
    likeliest = logprobs[len(prompt) - 1 : -1].argmax(dim=-1).tolist()
    assert_replies_match(replies, prompt, likeliest, lambda _: logprobs)
