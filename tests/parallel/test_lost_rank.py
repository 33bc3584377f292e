"""A rank that dies or freezes while the others run the real layers and wait for its tokens."""

import copy
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.parallel.test_serving import request
from tests.support.checkpoints import write_checkpoint
from tests.support.runners import EXACT
from tests.support.server import has_ended, running_server, wait_until

PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12, 13]]
SMALL = "--max-num-seqs=4 --max-model-len=2000 --max-num-batched-tokens=128 --num-gpu-blocks-override=512"


def stream(url, prompt, said):
    """Adds each token and its logprob to `said`, and gives the error that ends the reply."""
    body = request(prompt, max_tokens=1990, stream=True, logprobs=0, return_token_ids=True)
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as reply:
        for line in reply.raise_for_status().iter_lines():
            event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
            if "error" in event:
                return event["error"]["message"]
            for choice in event.get("choices", ()):
                said += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    raise AssertionError("the reply ended with no error")


def lose_a_rank(server, checkpoint, fault, words, rounded=None):
    """`rounded` is the oracle in the server's precision, if that is below float32.

    The deadlines here are a minute, and the server's own watchdog waits two unless told otherwise.
    """
    children, replies = server.children(), [[] for _ in PROMPTS]
    with ThreadPoolExecutor() as pool:
        errors = [pool.submit(stream, server.url, *pair) for pair in zip(PROMPTS, replies, strict=True)]
        wait_until(lambda: min(map(len, replies)) >= 5)
        children["rank 1"].send_signal(fault)
        assert all(re.search(words, error.result()) for error in errors), errors[0].result()
    assert server.wait_for_exit() == 1 and re.search(f"ERROR supervisor: .*{words}", server.log)
    wait_until(lambda: all(map(has_ended, children.values())))
    for prompt, said in zip(PROMPTS, replies, strict=True):
        tokens, logprobs = zip(*said, strict=True)
        expected, tolerance = checkpoint.logprobs([*prompt, *tokens])[len(prompt) - 1 : -1], 1e-3
        if rounded:
            logits = rounded(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
            tolerance = 1.5 * (logits.float().log_softmax(dim=-1) - expected).abs().max()
        assert (expected[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max() < tolerance
        assert (expected.amax(dim=1) - torch.tensor(logprobs)).abs().max() < tolerance


@pytest.mark.parametrize("flags", ["-dp 2 -ep", pytest.param("-dp 2 -tp 2 -ep", marks=pytest.mark.slow)])
def test_a_killed_rank_ends_every_reply_with_its_name_and_no_wrong_token(flags, tmp_path):
    checkpoint = write_checkpoint(tmp_path, "qwen3_moe")
    with running_server(tmp_path, *f"{flags} {SMALL} {EXACT} --device=cpu".split()) as server:
        lose_a_rank(server, checkpoint, signal.SIGKILL, "Rank 1 was killed")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "fault", "words"),
    [
        ("-dp 2 -ep", signal.SIGKILL, "Rank 1 was killed"),
        # Its leader goes on launching steps, so the wait that ends is a kernel's.
        ("-tp 2 --watchdog-timeout=8", signal.SIGSTOP, "through peer memory.*rank 1"),
    ],
    ids=["killed", "frozen"],
)
def test_a_rank_that_is_lost_in_peer_memory_is_named_and_no_wrong_token_is_sent(
    flags, fault, words, tmp_path
):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    # Every expert serves every token, so rounding reroutes none.
    sizes = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    checkpoint = write_checkpoint(tmp_path, "qwen3_moe", **sizes)
    with running_server(tmp_path, *f"{flags} {SMALL} --startup-timeout=300".split()) as server:
        assert "goes through peer memory" in server.log and "takes NCCL" not in server.log
        lose_a_rank(server, checkpoint, fault, words, copy.deepcopy(checkpoint.oracle).bfloat16())
