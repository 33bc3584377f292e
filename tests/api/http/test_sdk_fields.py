"""Every field of the SDKs' request types changes the result, gets a 400 that names it, or is listed here."""

import collections.abc
import json
import re
import types
import typing

import httpx
import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from tests.support.scripted_api import serving

# A bare name stands for that field in every type.
HARMLESS = {
    "for the provider's billing, routing and records": """
        user safety_identifier service_tier speed inference_geo storage_routing access_programs diagnostics
        billing_policy user_profile_id workspace_id betas fallbacks fallback_credit_token background_options
        server_timeout_minutes include_obfuscation CompletionCreateParamsStreaming.metadata
        CompletionCreateParamsStreaming.store MessageCreateParamsStreaming.metadata
        ResponseCreateParamsStreaming.stream_options
    """,
    "caching is automatic": """
        cache_control prompt_cache_breakpoint prompt_cache_key prompt_cache_retention comparison_response_id
        CompletionCreateParamsStreaming.prompt_cache_options PromptCacheOptions.mode PromptCacheOptions.ttl
    """,
    "hints that promise nothing": """
        prediction verbosity eager_input_streaming async output_schema block_binding Reasoning.summary
        Reasoning.generate_summary ResponseFormatTextJSONSchemaConfig.name
        ResponseFormatTextJSONSchemaConfig.description ResponseFormatTextJSONSchemaConfig.strict
    """,
    "records of earlier turns that no model reads": """
        phase caller annotations toolset_name MCPToolUseBlock.server_name ResponseOutputText.logprobs
        TextBlock.citations FallbackBlock.from FallbackBlock.to FallbackBlock.trigger
        RedactedThinkingBlock.data encrypted_stdout FunctionCallOutput.name FunctionCallOutput.namespace
        ToolSearchCall.execution ResponseToolSearchOutputItem.execution
    """,
    "an image, a recording or a file in a tool's result becomes a note": """
        ResponseCreateParamsStreaming.image ImageBlock.source MCPToolResultImageBlock.source transformations
        media_type detail file_id file_data file_url filename image_url audio_url URLPDFSource.url
        ResponseInputAudioFile.format ResponseInputAudioURL.format
        CodeExecutionResultBlock.content BashCodeExecutionResultBlock.content
        EncryptedCodeExecutionResultBlock.content
    """,
    "they act only beside other fields, and have tests of their own": """
        defer_loading truncation signature encrypted_content ClearThinking20251015Edit.keep
        ToolSearchTool.description ToolSearchTool.parameters CompactionBlock.tool_changes
    """,
    "it limits the provider's own tools": "max_tool_calls",
}
LISTED = {name for names in HARMLESS.values() for name in names.split()}
ITEM_RECORDS = {"id", "status"}  # of the items in a Responses request
# Codex always offers web search, and a hosted tool search is served by showing every tool.
LEFT_OUT = re.compile(r"WebSearch(Preview)?Tool$|ToolSearchTool(Bm25|Regex)")
CALL = '<tool_call>{"name": "a", "arguments": {"input": "i"}}</tool_call>'
SHOWS_EVERYTHING = (
    "{{ [messages, tools, enable_thinking | default(0), reasoning_effort | default(0), "
    "preserve_thinking | default(0)] | tojson }}{# think> #}"
)
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object"}
CHAT = {"messages": HI, "tools": [{"type": "function", "function": {"name": name}} for name in "ab"]}
RESPONSES = {"input": "Hi", "tools": [{"type": "function", "name": name} for name in "ab"]}
ANTHROPIC_TOOLS = [{"name": name, "input_schema": SCHEMA, "defer_loading": name == "b"} for name in "ab"]
MESSAGES = {"messages": HI, "max_tokens": 999, "tools": ANTHROPIC_TOOLS}
SAMPLES = {str: ["a", "b"], int: [1, 2], float: [0.25, 0.5], bool: [False, True]}
ANY_OBJECT = [SCHEMA, {"type": "object", "required": ["b"]}]
VARIES = re.compile(r'"(id|item_id|call_id|created|created_at|\w+_ms)":("[^"]*"|[\d.e-]+)')


def bare(kind):
    while typing.get_origin(kind) in (typing.Required, typing.NotRequired, typing.Annotated):
        kind = typing.get_args(kind)[0]
    return kind


def options(kind):
    kind = bare(kind)
    if typing.get_origin(kind) not in (typing.Union, types.UnionType):
        return [kind]
    leaves = [leaf for each in typing.get_args(kind) if each is not type(None) for leaf in options(each)]
    # The SDKs also take their own reply objects, which mirror the request types.
    sendable = [leaf for leaf in leaves if not hasattr(leaf, "model_fields")]
    return sorted(sendable, key=lambda leaf: "PlainTextSource" not in str(leaf))


def item_type(kind):
    origin = typing.get_origin(kind)
    is_list = origin in (list, collections.abc.Iterable, collections.abc.Sequence)
    return typing.get_args(kind)[0] if is_list or "SequenceNotStr" in str(origin) else None


def leaf_values(kind):
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if typing.get_origin(kind) is dict and typing.get_args(kind)[1] in SAMPLES:
        return [{"1": value} for value in SAMPLES[typing.get_args(kind)[1]]]
    return SAMPLES.get(kind, ANY_OBJECT)


def required_fields(kind):
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint for name, hint in hints.items() if "Required[" in str(hint)[:30]}


def smallest(kind):
    kind = options(kind)[0]
    if is_typeddict(kind):
        return {name: smallest(hint) for name, hint in required_fields(kind).items()}
    return [smallest(item)] if (item := item_type(kind)) else leaf_values(kind)[0]


class Walk:
    def __init__(self, http, engine, path):
        self.http, self.engine, self.path = http, engine, path
        self.listed = LISTED | (ITEM_RECORDS if path == "/v1/responses" else set())
        self.results, self.walked, self.unnamed = {}, {}, []

    async def send(self, body, names):
        """What the engine was asked and what came back, or the refusal."""
        if (key := json.dumps(body)) not in self.results:
            reply = await self.http.post(self.path, json={**body, "seed": body.get("seed", 0)})
            assert reply.status_code in (200, 400, 404), (body, reply.text)
            served = reply.status_code == 200 and repr(self.engine.submitted[-1]) + VARIES.sub("", reply.text)
            self.results[key] = served or "refused: " + reply.json()["error"]["message"]
        result = self.results[key]
        spelt = [*map(str, names), *(f"`{kind}`" for kind in re.findall(r'"type": "(\w+)"', key))]
        if result.startswith("refused") and not any(name in result for name in spelt):
            self.unnamed.append((names, result))
        return result

    async def values(self, kind, place, path):
        """The results of each value of this type, and the fields within it that change nothing."""
        results, ignored = set(), set()
        for option in options(kind):
            if is_typeddict(option):
                found = await self.fields(option, smallest(option), place, path)
            elif item := item_type(option):
                found = await self.values(item, lambda value: place([value]), path)
            else:
                values = leaf_values(option)[: 2 if path[-1] == "model" else None]
                found = {await self.send(place(value), path[-2:]) for value in values}, set()
            results, ignored = results | found[0], ignored | found[1]
        return results, ignored

    async def fields(self, kind, base, place, path):
        plain = await self.send(
            place(base), [*filter(None, (base.get("type"), base.get("role"))), *path[-2:]]
        )
        title, key = re.sub(r"^Beta|(Params?)+$", "", kind.__name__), (kind, *path[-1:])
        if plain.startswith("refused") or LEFT_OUT.match(title):
            return {plain}, set()
        if key in self.walked:
            return self.walked[key]
        results, ignored = self.walked[key] = {plain}, set()
        for name, hint in get_type_hints(kind, include_extras=True).items():
            is_tag = name in ("type", "role", "stream") and len(leaf_values(options(hint)[0])) == 1
            if is_tag or self.listed & {name, f"{title}.{name}"}:
                continue
            found, within = await self.values(
                hint, lambda value, n=name: place({**base, n: value}), [*path, name]
            )
            ignored |= within if found - {plain} else {f"{title}.{name}"}
            results |= found
        return results, ignored


@pytest.mark.parametrize(
    ("path", "kind", "base"),
    [
        ("/v1/completions", completions.CompletionCreateParamsStreaming, {"prompt": "Hi", "max_tokens": 20}),
        ("/v1/chat/completions", chat.CompletionCreateParamsStreaming, CHAT),
        ("/v1/responses", responses.ResponseCreateParamsStreaming, RESPONSES),
        ("/v1/messages", messages.MessageCreateParamsStreaming, MESSAGES),
        pytest.param(
            "/v1/messages", beta_messages.MessageCreateParamsStreaming, MESSAGES, marks=pytest.mark.slow
        ),
    ],
    ids=["completions", "chat", "responses", "messages", "beta_messages"],
)
async def test_nothing_is_dropped_in_silence(path, kind, base):
    async with serving(chat={"chat_template": SHOWS_EVERYTHING}) as server:
        server.engine.reply, server.engine.tokens_per_step = f"<think>t</think>xab{CALL}{CALL}", 999
        async with httpx.AsyncClient(base_url=server.url, timeout=60) as http:
            walk = Walk(http, server.engine, path)
            _, ignored = await walk.fields(kind, {**base, "stream": True}, lambda body: body, [])
    assert " ".join(sorted(ignored)) == ""
    assert walk.unnamed == []
