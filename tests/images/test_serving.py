"""A real server, from the SDK to the logprobs."""

import openai
import pytest
import torch

from tests.images.test_apis import user
from tests.support.runners import EXACT, SMALL
from tests.support.server import running_server
from tests.support.vision import TOKENS, picture, write_seeing


@pytest.mark.parametrize(
    "layout", ["-tp 1", *(pytest.param(x, marks=pytest.mark.slow) for x in ("-tp 2", "-dp 2 -ep"))]
)
def test_ranks_answer_about_images_as_transformers_does(tmp_path, layout):
    checkpoint, pictures = write_seeing(tmp_path, "qwen3_5_moe_text"), [picture(300, 200), picture(40, 90, 1)]
    drafts = '{"method":"ngram","num_speculative_tokens":2}'
    flags = f"{SMALL} {EXACT} {layout} --device cpu --speculative-config {drafts}"
    flags += " --long-prefill-token-threshold 24"
    options = {
        "max_tokens": 6,
        "temperature": 0,
        "logprobs": True,
        "logit_bias": {TOKENS["image_token_id"]: -100},
    }
    with running_server(tmp_path, *flags.split()) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        for attempt in range(3):  # the later ones send no pixels to a rank that has had them
            messages = [user(f"{attempt}?", pictures[0], "or", pictures[1])]
            reply = client.chat.completions.create(
                model=str(tmp_path), messages=messages, extra_body={"return_token_ids": True}, **options
            )
            prompt, choice = reply.prompt_token_ids, reply.choices[0]
            expected = checkpoint.logprobs(prompt + choice.token_ids, None, pictures)[len(prompt) - 1 : -1]
            ours = torch.tensor([entry.logprob for entry in choice.logprobs.content])
            assert (ours - expected[range(len(ours)), choice.token_ids]).abs().max() < 1e-3
