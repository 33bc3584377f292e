"""Ten times the large requests take no more memory than the limits allow, in an API process under a cap."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil

from moeserve.v1 import inference_pb2 as pb
from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server

MIB = 2**20
SIZE, TOTAL = 6 * MIB, 16 * MIB
COPIES = 6  # as it came, as bytes, parsed, as text, and what the allocator keeps
CHECK, GENERATE = "/grpc.health.v1.Health/Check", "/moeserve.v1.Inference/Generate"


def peak(process):
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def test_large_requests_over_both_protocols(tmp_path):
    flags = ["--max-request-bytes", 8 * MIB, "--max-total-request-bytes", TOTAL]
    message = pb.GenerateRequest(prompt="a" * SIZE).SerializeToString()
    body = b'{"prompt": "%b"}' % (b"a" * SIZE)
    with (
        running_server(write_fake_model(tmp_path), *flags, fake=True) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        httpx.Client(base_url=server.url, timeout=120, verify=False) as http,
        ThreadPoolExecutor(10) as pool,
    ):
        api = server.children()["API process 0"]
        cap = api.memory_info().data + 400 * MIB
        api.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        idle = peak(api)
        for count in (4, 40):
            calls = [channel.unary_unary(CHECK).future(message) for _ in range(count)]
            assert {call.code().name for call in calls} == {"RESOURCE_EXHAUSTED"}
        assert peak(api) - idle < 2 * SIZE
        for count in (4, 40):
            calls = [channel.unary_unary(GENERATE).future(message) for _ in range(count)]
            replies = pool.map(lambda _: http.post("/v1/completions", content=body), range(count // 4))
            assert {reply.status_code for reply in replies} <= {400, 429}
            assert {call.code().name for call in calls} <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
        assert peak(api) - idle < COPIES * TOTAL
        assert "context length" in channel.unary_unary(GENERATE).future(message).details()
