"""An OpenAI-compatible server that streams what a test scripts. A token is a word."""

import asyncio
import json
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

TEMPLATE_TOKENS = 5  # what the chat route adds to a prompt; completions add a start token


@dataclass
class Script:
    """Chunks come `first` seconds after the request, and then every `gap`."""

    first: float = 0.0
    gap: float = 0.0
    tokens_per_chunk: int = 1
    reasoning_chunks: int = 0
    reasoning_field: str = "reasoning"
    fault: str | None = None  # error, flat_error, drop, no_finish, short, garbage, hang, overloaded
    preamble: bool = True  # a comment line and, in chat, a role-only chunk
    usage: bool = True
    cached_tokens: int = 0
    line_end: bytes = b"\n"
    split_writes: bool = False


@dataclass
class Seen:
    body: dict
    headers: dict
    at: float

    @property
    def prompt(self):
        contents = [message["content"] for message in self.body.get("messages", [])]
        return self.body.get("prompt") or " ".join(
            c if isinstance(c, str) else c[0]["text"] for c in contents
        )

    @property
    def max_tokens(self):
        return self.body.get("max_tokens") or self.body["max_completion_tokens"]


@dataclass
class MockServer:
    script: object = field(default_factory=Script)  # or a function of the request's number
    key: str | None = None
    root: str = "mock"
    max_model_len: int = 4096
    slots: int = 1 << 20
    hold_until_open: int = 0
    loading: int = 0  # how many first contacts get a 503
    metrics: bool = False
    count: object = lambda text: len(text.split())
    requests: list = field(default_factory=list)  # all but the client's one-token trial requests
    open: int = 0
    most_open: int = 0
    running: int = 0
    finished: int = 0

    def __enter__(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._slots, self._all_open = asyncio.Semaphore(self.slots), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _check_key(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized(text=json.dumps({"error": {"message": "bad key"}}))

    async def _models(self, request):
        self._check_key(request)
        if self.loading:
            self.loading -= 1
            raise web.HTTPServiceUnavailable
        return web.json_response(
            {"data": [{"id": "mock", "root": self.root, "max_model_len": self.max_model_len}]}
        )

    async def _metrics(self, _):
        """Each finished request counts as ten drafts of three tokens, after a hundred that failed."""
        if not self.metrics:
            raise web.HTTPNotFound
        done = self.finished
        series = {
            'num_requests_running{engine="0"}': self.running,
            'num_requests_waiting{engine="0"}': self.open - self.running,
            'kv_cache_usage_perc{engine="0"}': 0.25,
            'kv_cache_usage_perc{engine="1"}': 0.75,
            'spec_decode_num_drafts_total{engine="0"}': 100 + 10 * done,
            'spec_decode_num_draft_tokens_total{engine="0"}': 300 + 30 * done,
            'spec_decode_num_accepted_tokens_total{engine="0"}': 15 * done,
        }
        for position, accepted in enumerate((8, 5, 2)):
            series[f'spec_decode_num_accepted_tokens_per_pos_total{{position="{position}"}}'] = (
                accepted * done
            )
        return web.Response(text="".join(f"vllm:{name} {value}\n" for name, value in series.items()))

    async def _generate(self, request):
        self._check_key(request)
        seen = Seen(
            await request.json(), {k.lower(): v for k, v in request.headers.items()}, time.perf_counter()
        )
        if seen.body["model"] != "mock":
            return web.json_response({"error": {"message": "No such model."}}, status=404)
        if seen.max_tokens == 1:
            return await self._stream(request, seen, Script(usage=getattr(self.script, "usage", True)))
        script = self.script(len(self.requests)) if callable(self.script) else self.script
        self.requests.append(seen)
        if script.fault == "overloaded":
            return web.json_response({"error": {"message": "The queue is full."}}, status=503)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            if self.open >= self.hold_until_open:
                self._all_open.set()
            await self._all_open.wait()
            async with self._slots:
                self.running += 1
                try:
                    return await self._stream(request, seen, script)
                finally:
                    self.running -= 1
                    self.finished += 1
        finally:
            self.open -= 1

    async def _stream(self, request, seen, script):
        start, response = (
            time.perf_counter(),
            web.StreamResponse(headers={"content-type": "text/event-stream"}),
        )
        await response.prepare(request)
        for due, event in self._events(seen, script):
            if (wait := start + due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            if event == "drop":
                request.transport.close()
                break
            data = (
                event
                if isinstance(event, bytes)
                else b"data: " + json.dumps(event, ensure_ascii=False).encode()
            )
            data += 2 * script.line_end
            for piece in [data[i : i + 7] for i in range(0, len(data), 7)] if script.split_writes else [data]:
                await response.write(piece)
                if script.split_writes:
                    await asyncio.sleep(0.001)
        return response

    def _events(self, seen, script):
        chat = "messages" in seen.body
        tokens = seen.max_tokens - (script.fault == "short")
        if script.preamble:
            yield 0, b": keep-alive"
        if script.preamble and chat:
            yield 0, {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
        for index, sent in enumerate(range(0, tokens, script.tokens_per_chunk)):
            due = script.first + index * script.gap
            if index == 2 and script.fault in FAULTS:
                yield (3600 if script.fault == "hang" else due), FAULTS[script.fault]
                yield due, b"data: [DONE]"
                return
            text = " é" * min(script.tokens_per_chunk, tokens - sent)
            name = script.reasoning_field if index < script.reasoning_chunks else "content"
            last = sent + script.tokens_per_chunk >= tokens
            finish = ("stop" if script.fault == "short" else "length") if last else None
            choice = {"delta": {name: text}} if chat else {"text": text}
            yield due, {"choices": [{"index": 0, **choice, "finish_reason": finish}]}
        if script.usage:
            usage = {
                "prompt_tokens": self.count(seen.prompt) + (TEMPLATE_TOKENS if chat else 1),
                "completion_tokens": tokens,
                "prompt_tokens_details": {"cached_tokens": script.cached_tokens},
            }
            yield due, {"choices": [], "usage": usage}
        yield due, b"data: [DONE]"


FAULTS = {
    "error": {"error": {"message": "The engine died.", "code": 500}},
    "flat_error": {"object": "error", "message": "The engine died."},
    "drop": "drop",
    "no_finish": b": nothing more",
    "garbage": b"data: {not json",
    "hang": b": too late",
}
