"""Long texts give the tokenizer's own ids, cost bounded work, and stop costing when their caller leaves."""

import asyncio
import contextlib
import json
from unittest import mock

import grpc
import httpx
import psutil
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models

from moeserve.api.grpc.server import start_grpc
from moeserve.config.api import Limits
from moeserve.frontend.errors import ContextOverflow
from moeserve.frontend.input import encoding, preparation
from moeserve.frontend.input.encoding import MAX_THREAD_BYTES, Encoder
from moeserve.frontend.request import GenerationRequest, Sampling
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub
from tests.support.scripted_api import MAX_MODEL_LEN, encode, serving, until, write_text_files


def test_the_child_process_gives_the_same_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_THREAD_BYTES", 8)
    text = "Grüße\r\n🦉<|im_end|>\0"
    assert Encoder(Tokenizer(write_text_files(tmp_path))).encode(text, True) == encode(text)


@pytest.mark.parametrize("size", [2**17, 10 * 2**17])
@pytest.mark.parametrize("keep", [None, -1, 8, 10**6])
async def test_the_text_that_is_tokenised_does_not_grow_with_the_prompt(size, keep):
    async with serving() as server:
        model, seen = server.frontend.model, []

        class Counting(Encoder):
            def encode(self, text, add_special_tokens):
                seen.append(len(text))
                return super().encode(text, add_special_tokens)

        prompt = "ab" * (size // 2)
        request = GenerationRequest(
            request_id="r", prompts=[prompt], truncate_prompt_tokens=keep, sampling=Sampling()
        )
        fits = keep in (-1, 8)
        with contextlib.nullcontext() if fits else pytest.raises(ContextOverflow):
            (prepared,) = preparation.prepare(request, model, Limits(), Counting(model.tokenizer))
        assert not fits or prepared.token_ids == encode(
            prompt[-(MAX_MODEL_LEN - 1 if keep == -1 else keep) :]
        )
        assert sum(seen) <= Limits().max_chars_per_token * MAX_MODEL_LEN


@pytest.mark.parametrize("unit", [" ", " " * 7 + "a", "a"])
def test_the_quick_count_is_never_too_high(tmp_path, unit):
    tokenizer = Tokenizer(write_text_files(tmp_path))
    runs = {" ": 0, "  ": 1, "   ": 2, "a": 3}  # three spaces do not divide a slice
    tokenizer.backend = Backend(models.BPE(runs, [("  ", " "), (" ", " ")]))
    text = unit * (2**17 // len(unit))
    count, encoder = len(tokenizer.encode(text, False)), Encoder(tokenizer)
    with mock.patch.object(encoding, "_USUAL_BYTES_PER_TOKEN", 0):
        assert encoder.overflowing_end(text, count) is None
        assert encoder.overflowing_end(text, count - (300 if unit == " " else 1)) == text


async def test_truncation_does_not_lift_the_character_limit():
    runs = [" " * 2**power for power in range(9)]
    backend = Backend(models.BPE({run: i for i, run in enumerate(runs)}, [(run, run) for run in runs[:-1]]))
    async with serving() as server, httpx.AsyncClient(base_url=server.url, verify=False) as http:
        server.frontend.model.tokenizer.backend = backend  # 256 spaces make one token
        for size, keep, status in (
            (2**16, -1, 200),
            (2**16 + 1, -1, 400),
            (2**20, 1000, 400),
            (2**20, 8, 200),
        ):
            body = {"prompt": " " * size, "truncate_prompt_tokens": keep, "max_tokens": 1}
            reply = await http.post("/v1/completions", json=body)
            assert reply.status_code == status and ("--max-chars-per-token" in reply.text) == (status == 400)


def encoders():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (encoding.__name__ in child.cmdline())
    return found


async def test_abandoned_prompts_end_with_their_callers_and_hold_up_no_other():
    huge = "a" * 4 * MAX_THREAD_BYTES
    async with serving() as server, contextlib.AsyncExitStack() as stack:
        listener = await start_grpc(server.frontend)
        stack.push_async_callback(listener.stop, 0)
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"127.0.0.1:{listener.port}"))
        http = await stack.enter_async_context(
            httpx.AsyncClient(base_url=server.url, timeout=60, verify=False)
        )
        callers = [InferenceStub(channel).Tokenize(pb.TokenizeRequest(prompt=huge))]
        await until(lambda: encoders())
        encoders()[0].suspend()  # so that only a kill can end it
        body = json.dumps({"prompt": huge})
        callers += [asyncio.create_task(http.post("/tokenize", content=body)) for _ in range(3)]
        await until(lambda: len(encoders()) == 2)
        for child in encoders():
            child.suspend()
        assert (await http.post("/tokenize", json={"prompt": "a" * 2**17})).json()["count"] == 2**17
        for caller in reversed(callers):
            caller.cancel()
        await until(lambda: not encoders())
