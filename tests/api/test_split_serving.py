"""Prefill and decode workers as real processes on loopback, alone and behind routers (`.ci/gateway`)."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.api.grpc.test_real_model import free_port
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_rank import write_fake_model
from tests.support.runners import EXACT, random_prompt
from tests.support.server import running_server, wait_until

pytestmark = pytest.mark.slow

SMALL = ["--served-model-name=m", "--device=cpu", "--max-model-len=512", "--num-gpu-blocks-override=128"]


@contextmanager
def servers(*flag_lists, **options):
    with ExitStack() as stack:
        started = [stack.enter_context(running_server(*flags, wait=False, **options)) for flags in flag_lists]
        for server in started:
            server.wait_until_ready()
        yield started


def role(name):
    pytest.importorskip("nixl_cu13")
    return "--kv-transfer-config=" + json.dumps({"kv_connector": "NixlConnector", "kv_role": f"kv_{name}"})


@contextmanager
def router(program, *flags):
    if not shutil.which(program[0]):
        pytest.skip(f"needs {program[0]}")
    port = free_port()
    own = [
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={free_port()}",
    ]
    with subprocess.Popen([*program, *own, *flags]) as process:

        def serves():
            assert process.poll() is None, "the router ended"
            with suppress(httpx.TransportError):
                body = {"model": "m", "prompt": "a", "max_tokens": 1}
                return httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=60).is_success

        try:
            wait_until(serves, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def complete(url, prompt, max_tokens=8, **more):
    body = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return httpx.post(f"{url}/v1/completions", json=body | more, timeout=300).raise_for_status().json()


def text(reply):
    return reply["choices"][0]["text"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def metric(server, name, label=""):
    lines = re.findall(rf"(?m)^{name}{{.*{label}.*}} (\S+)$", httpx.get(f"{server.url}/metrics").text)
    assert lines, name
    return sum(map(float, lines))


def transfers(server, outcome):
    return metric(server, "moeserve_kv_transfers_total", outcome)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model")).folder, *SMALL, *EXACT.split()]


@pytest.mark.parametrize("layouts", [("-tp=1", "-tp=2"), ("-tp=2", "-dp=2")])
def test_workers_with_different_layouts_hand_over_and_refuse_forgeries(tiny, layouts):
    flags = [
        [*tiny, role(name), layout] for name, layout in zip(("producer", "consumer"), layouts, strict=True)
    ]
    with servers(*flags) as (prefill, decode):

        def hand_over(seed, n=1, **forged):
            prompt = random_prompt(200, seed)
            plain = complete(prefill.url, prompt, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"]
            params = complete(prefill.url, prompt, 1, kv_transfer_params={"do_remote_decode": True})
            params = params["kv_transfer_params"] | forged
            reply = complete(decode.url, prompt, logprobs=0, n=n, kv_transfer_params=params)
            for choice in reply["choices"]:
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(plain, abs=1e-4)
            return cached(reply)

        assert [hand_over(0), hand_over(1, n=3)] == [192, 192]
        wait_until(lambda: metric(prefill, "vllm:kv_cache_usage_perc") == 0, 20)
        assert [hand_over(2, remote_host="127.0.0.2"), hand_over(3, remote_request_id="guess")] == [0, 0]
        assert transfers(decode, "refused") == 2 and "not among --kv-transfer-peers" in decode.log
        assert metric(decode, "moeserve_cached_tokens_total", "peer") >= 2 * 192
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            hand_over(4, remote_port="any")


def test_every_rank_of_a_group_keeps_its_share_in_host_memory(tiny):
    with running_server(
        *tiny, "-tp=2", "--num-gpu-blocks-override=32", "--kv-offloading-size=0.05"
    ) as server:
        first, _, again = (complete(server.url, random_prompt(500, seed), logprobs=0) for seed in (0, 1, 0))
        logprobs = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in (first, again)]
        assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-4)
        assert cached(again) == metric(server, "moeserve_cached_tokens_total", "host") == 496


def test_a_prompt_returns_to_the_data_parallel_rank_that_has_it_in_host_memory(tiny):
    with running_server(
        *tiny, "-dp=2", "--num-gpu-blocks-override=32", "--kv-offloading-size=0.05"
    ) as server:
        replies = [complete(server.url, random_prompt(500, seed), 1) for seed in (0, 1, 2, 3, 4, 0)]
        assert cached(replies[-1]) == 496  # by turns, it would go to the other rank


@pytest.mark.real_model
def test_vllm_router_serves_granite_and_loses_nothing_when_the_prefill_worker_dies():
    flags = [[*SMALL, role("producer")], [*SMALL, role("consumer"), "--max-num-seqs=1"]]
    counting = [", ".join(map(str, range(first, first + 15))) + "," for first in (100, 200, 300, 400)]
    with (
        servers(*flags, env={"UCX_TLS": "tcp"}) as (prefill, decode),  # so that a pull needs its source alive
        router(
            ["vllm-router"], "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
        ) as url,
        ThreadPoolExecutor() as pool,
    ):
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"model": "m", "messages": [question], "temperature": 0, "max_tokens": 12}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300).raise_for_status().json()
        assert "Paris" in reply["choices"][0]["message"]["content"] and transfers(decode, "done") == 1
        assert text(complete(url, counting[0], 5)) == " 115," and transfers(decode, "done") == 2

        # The decode worker's one slot is taken, so three granted claims wait. Their source then freezes.
        answered, rank = metric(prefill, "vllm:request_success_total"), prefill.children()["rank 0"]
        blocker = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{decode.url}/v1/completions", json=blocker, timeout=300) as stream:
            next(lines := stream.iter_lines())
            replies = [pool.submit(complete, url, prompt, 5) for prompt in counting[1:]]
            wait_until(lambda: metric(decode, "vllm:num_requests_waiting") == 3, 200)
            assert metric(prefill, "vllm:request_success_total") == answered + 3
            for _ in range(10):
                next(lines)
            rank.suspend()
        wait_until(lambda: metric(decode, "vllm:num_requests_waiting") == 2)  # the first is being pulled
        rank.kill()
        assert [text(reply.result()) for reply in replies] == [" 215,", " 315,", " 415,"]
        assert transfers(decode, "failed") == 3
        wait_until(lambda: metric(decode, "vllm:kv_cache_usage_perc") == 0)


def test_smg_hands_over_by_grpc(tiny):
    with servers([*tiny, role("producer")], [*tiny, role("consumer")]) as (prefill, decode):
        workers = ["--prefill", f"grpc://{prefill.grpc_address}", "--decode", f"grpc://{decode.grpc_address}"]
        with router(["smg", "launch"], "--pd-disaggregation", *workers) as url:
            prompt = "The tide comes in, and the tide goes out. " * 4
            assert text(complete(url, prompt)) == text(complete(prefill.url, prompt))
            assert transfers(decode, "done") == 1


@pytest.mark.parametrize("program", ["smg", "vllm-router"])
def test_a_router_sends_each_prompt_to_the_worker_whose_events_named_it(program, tmp_path):
    """The prompts reach the workers behind the router's back, so only events can tell it where they are."""
    folder = write_fake_model(tmp_path)
    ports = [free_port(), free_port()]
    endpoints = [f"tcp://[::ffff:127.0.0.1]:{port}" for port in ports]  # a form that binds, on loopback only
    configs = [json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint}) for endpoint in endpoints]
    flags = [[folder, "--served-model-name=m", "--kv-events-config", config] for config in configs]
    with servers(*flags, fake=True) as workers:
        if program == "smg":
            urls = [f"grpc://{worker.grpc_address}" for worker in workers]
            command = [
                "smg",
                "launch",
                "--policy=cache_aware",
                "--worker-warmup-secs=0",
                "--worker-urls",
                *urls,
            ]
        else:
            command = ["vllm-router", "--policy=kv_aware", "--kv-event-model=m", "--kv-event-block-size=16"]
            command += [
                f"--kv-event-source={w.url}=tcp://127.0.0.1:{p}" for w, p in zip(workers, ports, strict=True)
            ]
            command += ["--worker-urls", *(worker.url for worker in workers)]
        with router(command) as url:

            def all_hit(attempt):
                prompts = [f"{attempt} {index} " + "tide and wind " * 30 for index in range(16)]
                for index, prompt in enumerate(prompts):
                    complete(workers[index % 3 == 0].url, prompt, 1)
                return all(cached(complete(url, prompt, 1)) > 300 for prompt in prompts)

            assert any(map(all_hit, range(4)))  # the first events may come before it has subscribed
