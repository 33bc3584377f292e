import resource
import tracemalloc

import pytest

from tests.loadtest.mock_server import MockServer, Script

STREAMS = 2000


@pytest.mark.skipif(
    0 < resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 3 * STREAMS, reason="needs more open files"
)
def test_two_thousand_streams_are_open_at_once(bench):
    with MockServer(hold_until_open=STREAMS) as server:
        result = bench(
            server.url, f"--num-prompts {STREAMS} --input-len 9 --output-len 3 --request-timeout 120"
        ).result
    assert server.most_open == result["max_concurrent_requests"] == result["completed"] == STREAMS


def test_several_processes_share_one_limit_and_one_clock(bench):
    flags = "--processes 2 --max-concurrency 3 --num-prompts 6 --multi-turn --input-len 9 --output-len 4"
    with MockServer(Script(first=0.05, tokens_per_chunk=2), hold_until_open=3) as server:
        result = bench(server.url, flags).result
    assert server.most_open == result["max_concurrent_requests"] == 3
    assert (result["completed"], result["total_output_tokens"], result["tokens_per_chunk"]) == (18, 72, 2)
    assert server.requests[-1].prompt.count("é") == 8
    table = result["requests"]
    times = zip(table["scheduled"], table["sent"], table["first_token"], strict=True)
    assert all(due <= sent < first - 0.049 < result["duration"] for due, sent, first in times)


def test_memory_grows_by_a_few_words_a_token(bench):
    def peak(tokens):
        tracemalloc.start()
        bench(server.url, f"--num-prompts 10 --max-concurrency 1 --input-len 9 --output-len {tokens}")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    with MockServer(Script(gap=1e-5)) as server:
        peak(2)
        short, long = peak(200), peak(1200)
    assert (long - short) / 10_000 < 100
