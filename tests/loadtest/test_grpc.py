"""The gRPC backend, against a scripted service."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1 import inference_pb2_grpc
from tests.loadtest.timing import retried


class Service(inference_pb2_grpc.InferenceServicer):
    """Streams chunks of 1, 3 and 2 tokens. A request's seed chooses a fault."""

    def __init__(self):
        self.requests = []

    def GetModelInfo(self, request, context):
        if dict(context.invocation_metadata()).get("authorization") != "Bearer right":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad key")
        return pb.GetModelInfoResponse(names=["mock"], root="mock", max_model_len=4096)

    def GenerateStream(self, request, context):
        measured = request.sampling.max_tokens > 1
        fault = request.sampling.seed * measured
        self.requests.append(request)
        if fault == 1:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")
        yield pb.GenerateStreamResponse(id="no tokens yet", delta=pb.ChoiceDelta())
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


@pytest.fixture(scope="module")
def service():
    service, server = Service(), grpc.server(ThreadPoolExecutor(4))
    inference_pb2_grpc.add_InferenceServicer_to_server(service, server)
    service.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield service
    server.stop(None).wait()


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
