import asyncio

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moeserve.config import Settings
from moeserve.frontend.errors import Overloaded
from moeserve.frontend.request import GenerationRequest, Sampling
from moeserve.frontend.service import Frontend
from moeserve.ipc.protocol import RankLoad, StepReport, StepStats
from tests.support.scripted_api import ScriptedEngine, serving, write_text_files

NAME = 'a "model"\\\nname'


def request(n=1):
    return GenerationRequest(request_id="r", prompts=["abc"], n=n, sampling=Sampling())


def scrape(frontend):
    """Values by name and by any labels beyond the common two."""
    values = {}
    for family in text_string_to_metric_families(frontend.render_metrics()):
        for sample in family.samples:
            assert (sample.labels.pop("model_name"), sample.labels.pop("engine")) == (NAME, "0")
            values[(sample.name, *sample.labels.values()) if sample.labels else sample.name] = sample.value
    return values


@pytest.fixture
async def pair(tmp_path):
    """Two API processes' frontends."""
    sections = {
        "api": {"api_server_count": 2, "served_model_name": [NAME]},
        "limits": {"max_num_queued_reqs": 4},
        "runner": {"speculative_config": {"num_speculative_tokens": 2}},
    }
    write_text_files(tmp_path)
    frontends = []
    for index in range(2):
        engine = ScriptedEngine()
        engine.loaded.set()
        engine.loads = [RankLoad(3, 1, 0, 0.5), RankLoad(2, 4, 0, 0.25)]
        frontends.append(Frontend(msgspec.convert(sections, Settings), engine, tmp_path, index))
        await frontends[-1].load(tmp_path, tmp_path)
    return frontends


async def test_requests_add_up_over_processes(pair):
    for frontend in pair:
        with await frontend.generate(request(n=2)) as generation:
            await generation.collect()
    (await pair[0].generate(request())).close()
    values = scrape(pair[0])
    assert values == scrape(pair[1])
    assert (values["vllm:prompt_tokens_total"], values["vllm:generation_tokens_total"]) == (4 * 3, 4 * 7)
    assert [values["vllm:request_success_total", reason] for reason in ("stop", "length", "abort")] == [
        4,
        0,
        1,
    ]
    assert (
        values["vllm:time_to_first_token_seconds_count"]
        == values["vllm:e2e_request_latency_seconds_count"]
        == 4
    )
    assert values["vllm:inter_token_latency_seconds_count"] == 4 * 6
    assert values["vllm:request_max_num_generation_tokens_sum"] == 2 * 7
    assert values["vllm:request_queue_time_seconds_sum"] == pytest.approx(4 * 0.002)
    assert [
        values["vllm:request_prefill_time_seconds_bucket", edge] for edge in ("0.005", "0.01", "+Inf")
    ] == [0, 4, 4]


async def test_steps_and_loads(pair):
    stats = StepStats(0.004, 9, 0.001, 1, 32, 16, 3, 6, [3, 1], 1.25)
    for frontend in pair:
        frontend.on_report(StepReport(0, [], RankLoad(), stats))
    expected = {
        "vllm:num_requests_running": 5,
        "vllm:num_requests_waiting": 5,
        "vllm:kv_cache_usage_perc": 0.375,
        ("moeserve_rank_waiting", "1"): 4,
        "vllm:iteration_tokens_total_sum": 18,
        "vllm:num_preemptions_total": 2,
        "vllm:prefix_cache_queries_total": 64,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:spec_decode_num_drafts_total": 6,
        "vllm:spec_decode_num_draft_tokens_total": 12,
        "vllm:spec_decode_num_accepted_tokens_total": 8,
        ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "1"): 2,
        "moeserve_step_seconds_sum": 0.008,
        "moeserve_step_floor_seconds_total": 0.002,
        "moeserve_expert_imbalance_sum": 2.5,
        ("vllm:cache_config_info", "16", "auto", "True", "1024"): 1,
    }
    values = scrape(pair[0])
    assert {name: values[name] for name in expected} == expected


async def test_the_queue_limit_is_shared(pair):
    with await pair[0].generate(request(n=3)), pytest.raises(Overloaded, match="--max-num-queued-reqs"):
        await pair[1].generate(request(n=2))
    (await pair[1].generate(request(n=4))).close()
    assert scrape(pair[0])["vllm:admission_rejections_total", "queued_reqs"] == 1


async def test_a_trace_continues_the_callers():
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        async def Export(self, export, context):
            spans.extend(export.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    await collector.start()
    async with serving(api={"otlp_traces_endpoint": f"grpc://127.0.0.1:{port}"}) as server:
        traced = msgspec.structs.replace(
            request(), trace_headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        )
        with await server.frontend.generate(traced) as generation:
            await generation.collect()
        await asyncio.to_thread(server.frontend.close)
    await collector.stop(None)
    (span,) = spans
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
    assert {pair.key: pair.value.int_value for pair in span.attributes}["gen_ai.usage.completion_tokens"] == 7
