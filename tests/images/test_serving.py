"""A real server, from the SDKs and gRPC to the logprobs."""

from itertools import pairwise

import anthropic
import grpc
import openai
import pytest
import torch
from smg_grpc_proto.generated import vllm_engine_pb2
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub
from tests.images.test_apis import data_url, encoded, user
from tests.images.test_models import NO_IMAGE_TOKEN
from tests.support.runners import EXACT, SMALL
from tests.support.server import running_server
from tests.support.vision import TOKENS, picture, saved, write_seeing


def assert_the_other_apis_agree(server, pictures, reply):
    """With the chat completion `reply`, to the same question."""
    choice, files = reply.choices[0], [saved(each) for each in pictures]
    source = {"type": "base64", "media_type": "image/png"}
    first, second = ({"type": "image", "source": source | {"data": encoded(file)}} for file in files)
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model=reply.model,
        messages=[user("0?", first, "or", second)],
        max_tokens=1,
        extra_body={"temperature": 0},
    )
    assert (
        message.usage.cache_read_input_tokens > reply.usage.prompt_tokens - 32
    )  # so its images were the same

    sampling = {"max_tokens": 6, "temperature": 0, "logit_bias": NO_IMAGE_TOKEN}
    parts = [{"text": "0?"}, {"image": files[0]}, {"text": "or"}, {"image_url": data_url(files[1])}]
    anchored = [
        a for a, b in pairwise([*reply.prompt_token_ids, None]) if not a == b == TOKENS["image_token_id"]
    ]
    refs = {"items": [{"url": data_url(file)} for file in files]}
    with grpc.insecure_channel(server.grpc_address) as channel:
        native = InferenceStub(channel).Generate(
            pb.GenerateRequest(
                chat={"messages": [{"role": "user", "parts": parts}]},
                sampling=sampling,
                return_token_ids=True,
            )
        )
        (routed,) = VllmEngineStub(channel).Generate(
            vllm_engine_pb2.GenerateRequest(
                tokenized={"input_ids": anchored}, media_refs=refs, sampling_params=sampling
            )
        )
    assert native.choices[0].token_ids == routed.complete.output_ids == choice.token_ids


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
        "logit_bias": NO_IMAGE_TOKEN,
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
            if attempt == 0 and "-dp" not in layout:  # another rank would have no prefix to find
                assert_the_other_apis_agree(server, pictures, reply)
