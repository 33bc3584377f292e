"""The gRPC backend, against a scripted service."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1 import inference_pb2_grpc
from tests.loadtest.timing import retried
from tests.support.certificates import write_certificate


class Service(inference_pb2_grpc.InferenceServicer):
    """Streams chunks of 1, 3 and 2 tokens. A request's seed chooses a fault."""

    def __init__(self):
        self.requests = []
        self.streaming, self.cancelled = threading.Event(), threading.Event()

    def GetModelInfo(self, request, context):
        if dict(context.invocation_metadata()).get("authorization") != "Bearer right":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad key")
        return pb.GetModelInfoResponse(names=["mock"], root="mock", max_model_len=10**7)

    def GenerateStream(self, request, context):
        measured = request.sampling.max_tokens > 1
        fault = request.sampling.seed * measured
        self.requests.append(request)
        if fault == 1:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is 100% full…")
        if measured:
            self.streaming.set()
        if fault == 4:
            context.add_callback(self.cancelled.set)
            self.cancelled.wait(30)
        yield pb.GenerateStreamResponse(id="longer than a frame" * 2000, delta=pb.ChoiceDelta())
        for delay, tokens in ((0.3, 1), (0.2, 3), (0.2, 2)):
            time.sleep(delay * (measured and not fault))
            yield pb.GenerateStreamResponse(delta=pb.ChoiceDelta(token_ids=range(tokens), reasoning="hm"))
            if fault == 2:
                context.abort(grpc.StatusCode.INTERNAL, "The engine died.")
        if fault != 3:
            yield pb.GenerateStreamResponse(delta=pb.ChoiceDelta(finish={"reason": pb.FINISH_REASON_LENGTH}))
            text = request.prompt or request.chat.messages[0].content
            usage = pb.Usage(prompt_tokens=len(text.split()) + 1, completion_tokens=6, cached_tokens=4)
            yield pb.GenerateStreamResponse(usage=usage)


@contextmanager
def serving(credentials=None, options=()):
    service, server = Service(), grpc.server(ThreadPoolExecutor(4), options=options)
    inference_pb2_grpc.add_InferenceServicer_to_server(service, server)
    if credentials:
        service.url = f"grpcs://127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    else:
        service.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    service.stop = server.stop
    server.start()
    try:
        yield service
    finally:
        server.stop(None).wait()


@pytest.fixture(scope="module")
def service():
    with serving() as service:
        yield service


FLAGS = "--api-key right --num-prompts 2 --input-len 30 --output-len 6"


@pytest.mark.parametrize(("backend", "field"), [("grpc", "prompt"), ("grpc-chat", "chat")])
@retried
def test_every_figure_is_what_the_script_implies(bench, service, backend, field):
    result = bench(service.url, f"{FLAGS} --backend {backend} --temperature 0.5").result
    totals = [result[f"total_{name}_tokens"] for name in ("input", "cached", "output")]
    assert (totals, result["tokens_per_chunk"]) == ([60, 8, 12], 2)
    timed = [result[f"mean_{name}_ms"] for name in ("ttft", "tpot", "itl", "e2el")]
    assert timed == pytest.approx([300, 80, 200, 700], rel=0.1)
    sent = service.requests[-1]
    assert (sent.WhichOneof("input"), sent.sampling.temperature, sent.sampling.ignore_eos) == (
        field,
        0.5,
        True,
    )


@pytest.mark.parametrize(
    ("seed", "cause"), [(1, "gRPC RESOURCE_EXHAUSTED"), (2, "error in stream"), (3, "cut off")]
)
def test_failures_have_causes(bench, service, seed, cause):
    result = bench(service.url, FLAGS, "--extra-body", f'{{"seed": {seed}}}').result
    assert [(failure["cause"], failure["count"]) for failure in result["failures"]] == [(cause, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--api-key wrong", "refused the API key"), ('--extra-body {"x":1}', 'no field named "x"')],
)
def test_a_mistake_gives_one_sentence(bench, service, flags, message):
    outcome = bench(service.url, f"{FLAGS} {flags}")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err


def test_a_status_keeps_its_message(bench, service):
    assert "The queue is 100% full…" in str(bench(service.url, FLAGS, "--extra-body", '{"seed":1}').result)


def test_a_timeout_cancels_the_call(bench, service):
    result = bench(service.url, FLAGS, "--request-timeout=1", "--extra-body", '{"seed": 4}').result
    assert [failure["cause"] for failure in result["failures"]] == ["timeout"]
    assert service.cancelled.wait(10)


def test_prompts_larger_than_the_window_arrive_whole_from_several_processes(bench):
    with serving(options=[("grpc.http2.bdp_probe", 0)]) as service:
        result = bench(service.url, f"{FLAGS} --num-prompts 4 --input-len 40000 --processes 2").result
    assert (result["completed"], result["total_input_tokens"]) == (4, 160_000)


def test_a_limit_on_streams_does_not_hold_requests_back(bench):
    with serving(options=[("grpc.max_concurrent_streams", 1)]) as service:
        result = bench(service.url, f"{FLAGS} --num-prompts 3").result
    assert result["completed"] == 3
    assert result["p99_ttft_ms"] < result["mean_e2el_ms"]


@pytest.mark.parametrize(("grace", "completed"), [(30, 1), (None, 0)])
def test_an_open_stream_outlives_only_a_graceful_stop(bench, grace, completed):
    with serving() as service:
        threading.Thread(target=lambda: service.streaming.wait(60) and service.stop(grace)).start()
        result = bench(service.url, f"{FLAGS} --num-prompts 1").result
    assert (result["completed"], result["failed"]) == (completed, 1 - completed)


def test_tls(bench, service, tmp_path, monkeypatch):
    certificate, key = write_certificate(tmp_path)
    with serving(grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])) as secure:
        assert "not trusted" in bench(secure.url, FLAGS).err
        assert "grpcs://" in bench(secure.url.replace("grpcs", "grpc"), FLAGS).err
        assert bench(service.url.replace("grpc", "grpcs"), FLAGS).status == 1
        assert bench(secure.url, FLAGS, "--insecure").result["completed"] == 2
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert bench(secure.url, FLAGS).result["completed"] == 2
