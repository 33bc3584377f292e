"""An OpenTelemetry span for each request, under vLLM's attribute names. It holds no text."""

import time

from moeserve.errors import StartupError
from moeserve.frontend.generation import Generation

_EXPORT_SECONDS = 3


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise StartupError(
                "--otlp-traces-endpoint needs an extra: pip install '.[tracing]' in the checkout."
            ) from None
        resource = Resource.create({"service.name": "moeserve"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(
            endpoint, insecure=not endpoint.startswith("https:"), timeout=_EXPORT_SECONDS
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("moeserve")
        self._model_name = model_name

    def record(self, generation: Generation) -> None:
        """The span is made when the request ends, so tracing costs nothing for each token."""
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        request, usage, timings = generation.request, generation.usage, generation.timings
        span = self._tracer.start_span(
            "llm_request",
            context=extract(request.trace_headers),
            kind=SpanKind.SERVER,
            start_time=time.time_ns() - int((time.monotonic() - generation.arrived_at) * 1e9),
            attributes={
                "gen_ai.provider.name": "moeserve",
                "gen_ai.operation.name": "chat" if request.chat else "text_completion",
                "gen_ai.request.id": request.request_id,
                "gen_ai.request.n": request.n,
                "gen_ai.response.model": self._model_name,
                "gen_ai.response.finish_reasons": generation.finish_reasons,
                "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
                "gen_ai.usage.completion_tokens": usage.completion_tokens,
                "gen_ai.latency.time_in_queue": timings.queue,
                "gen_ai.latency.time_to_first_token": timings.first_token,
                "gen_ai.latency.e2e": timings.total,
            },
        )
        if generation.error:
            span.set_status(StatusCode.ERROR, type(generation.error).__name__)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
