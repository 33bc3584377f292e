"""The soak's hard inputs: each once took the server's memory or time, or spoilt the requests after it.

Each method sends one, asserts that the answer is a right one, and returns what happened.
"""

import asyncio
import contextlib
import io
import json
import random
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import grpc

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
LABELS = [f"label {number}" for number in range(2000)]
OPTIONAL = {f"p{number}": {"type": "boolean"} for number in range(500)}
GRAMMARS: list[dict[str, Any]] = [
    {"choice": LABELS},
    {"json": {"type": "object", "properties": OPTIONAL, "additionalProperties": False}},
    {"regex": r"(\w+\s?){1,50}"},
    {"regex": r".*[aeiou].{20}"},
]
# These may also be refused, as the request's error.
COSTLY_GRAMMARS = [{"regex": r"No|Yes: (\w{1,20}\s?){1,30}"}, {"regex": "((c{1000}){1000}){1000}"}]
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
HEADERS_FRAME_WITHOUT_END = b"\0\0\1\1\0\0\0\0\1\x83"
CLOSING_SLACK_SECONDS = 30


class HardInputs:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        channel: grpc.aio.Channel,
        ports: list[int],
        header_seconds: float,
        seed: int,
    ) -> None:
        self._session = session
        self._channel = channel
        self._ports = ports  # HTTP's and gRPC's
        self._header_seconds = header_seconds
        self._random = random.Random(seed)
        self._large_message = pb.GenerateRequest(prompt="a" * 30 * 2**20).SerializeToString()
        schema = b'{"type": "object", "examples": %b1%b}' % (b"[" * 100 + b"1," * 2_500_000, b"]" * 100)
        tools = b'[{"function": {"name": "f", "parameters": %b}}]' % schema
        self._nested_tool = b'{"messages": %b, "tools": %b}' % (json.dumps(HI).encode(), tools)

    def kinds(self) -> list[Callable[[], Awaitable[str]]]:
        grammars = [self.grammar, self.grammar_over_grpc, self.costly_grammar, self.cut_call_as_history]
        sizes = [self.nested_tool, self.abandoned_prompts, self.large_probe, self.large_message]
        return [*grammars, *sizes, self.unfinished_headers, self.foreign_origin]

    async def grammar(self) -> str:
        grammar = self._random.choice(GRAMMARS)
        _, reply = await self._post(COMPLETIONS, _constrained(grammar), 200)
        [choice] = reply["choices"]
        if "choice" in grammar:
            assert any(label.startswith(choice["text"]) for label in LABELS), "not one of the choices"
        if "json" in grammar and choice["finish_reason"] == "stop":
            assert json.loads(choice["text"]).keys() <= OPTIONAL.keys(), "not of the schema"
        return "followed"

    async def grammar_over_grpc(self) -> str:
        request = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 48})
        request.structured_output.regex = self._random.choice(GRAMMARS[2:])["regex"]
        assert (await InferenceStub(self._channel).Generate(request)).choices[0].finish.reason, "no finish"
        return "followed"

    async def costly_grammar(self) -> str:
        status, _ = await self._post(
            COMPLETIONS, _constrained(self._random.choice(COSTLY_GRAMMARS)), 200, 400
        )
        return "followed" if status == 200 else "refused"

    async def cut_call_as_history(self) -> str:
        tools = [{"function": {"name": "f", "parameters": {"properties": {"text": {"type": "string"}}}}}]
        chat = {
            "messages": HI,
            "tools": tools,
            "tool_choice": "required",
            "max_tokens": self._random.randint(1, 48),
        }
        _, reply = await self._post(CHAT, chat, 200)
        message = reply["choices"][0]["message"]
        for call in message.get("tool_calls") or []:
            json.loads(call["function"]["arguments"])
        await self._post(CHAT, chat | {"messages": [*HI, message, *HI], "max_tokens": 1}, 200)
        return "accepted"

    async def nested_tool(self) -> str:
        await self._post(CHAT, self._nested_tool, 400)
        return "refused"

    async def abandoned_prompts(self) -> str:
        prompt = self._random.choice("a =") * 2**21
        calls = [
            self._post(COMPLETIONS, {"prompt": prompt}, 200, 400),
            self._post(COMPLETIONS, {"prompt": prompt, "truncate_prompt_tokens": 64}, 200, 400),
            self._post("/tokenize", {"prompt": prompt}, 200),
            InferenceStub(self._channel).Tokenize(pb.TokenizeRequest(prompt=prompt)),
        ]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls), self._random.uniform(0.05, 0.5))
        return "left"

    async def large_probe(self) -> str:
        return await self._send_large("/grpc.health.v1.Health/Check", "RESOURCE_EXHAUSTED")

    async def large_message(self) -> str:
        return await self._send_large("/moeserve.v1.Inference/Generate", "INVALID_ARGUMENT")

    async def unfinished_headers(self) -> str:
        async def stall(port: int, data: bytes) -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(data)
            with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
                await asyncio.wait_for(reader.read(), self._header_seconds + CLOSING_SLACK_SECONDS)

        starts = [b"GET /live HTTP/1.1\r\nx: ", HTTP2_PREFACE + HEADERS_FRAME_WITHOUT_END]
        await asyncio.gather(*map(stall, self._ports * 8, starts * 8))
        return "closed"

    async def foreign_origin(self) -> str:
        await self._post(COMPLETIONS, {"prompt": "Hi"}, 403, headers={"origin": "https://page.example"})
        return "refused"

    async def _post(
        self, path: str, body: dict[str, Any] | bytes, *statuses: int, **options: Any
    ) -> tuple[int, Any]:
        data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
        async with self._session.post(path, data=data, **options) as response:
            assert response.status in statuses, f"HTTP {response.status} {await response.text()}"
            return response.status, await response.json()

    async def _send_large(self, method: str, status: str) -> str:
        call = self._channel.unary_unary(method)(self._large_message)
        assert (await call.code()).name == status, await call.details()
        return "refused"


def _constrained(grammar: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": "Hi", "max_tokens": 48, "structured_outputs": grammar}
