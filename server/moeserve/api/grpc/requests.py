"""From protobuf messages to the frontend's requests. The frontend judges the values."""

from collections.abc import Sequence
from typing import Any, get_args

import grpc
from google.protobuf.message import Message as ProtoMessage

from moeserve.api.access import request_id_from
from moeserve.config.api import Limits
from moeserve.frontend.chat import conversation
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.input import bounded_json
from moeserve.frontend.input.validation import check_limit
from moeserve.frontend.request import GenerationRequest, Sampling
from moeserve.v1 import inference_pb2 as pb

_COMPLETION_TOKENS = 16
_TOOL_MODES: dict[int, conversation.ToolChoice] = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_AUTO: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}
_OPTIONAL_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def given(message: ProtoMessage, field: str, default: Any = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default


def call_identity(context: grpc.aio.ServicerContext, own_id: str = "") -> dict[str, Any]:
    """The request's id and its place in a trace, as fields of a GenerationRequest."""
    metadata = dict(context.invocation_metadata() or ())
    return {
        "request_id": request_id_from(own_id or metadata.get("x-request-id")),
        "trace_headers": {name: metadata[name] for name in ("traceparent", "tracestate") if name in metadata},
    }


def token_controls(params: Any, limits: Limits) -> dict[str, Any]:
    """The fields of Sampling that both services spell alike. Lists are counted before they are copied."""
    check_limit("stop", len(params.stop), limits, "max_stop_strings", "strings")
    for field in ("stop_token_ids", "logit_bias"):
        check_limit(field, len(getattr(params, field)), limits, "max_listed_tokens", "ids")
    return {
        "min_tokens": params.min_tokens,
        "ignore_eos": params.ignore_eos,
        "stop": list(params.stop),
        "stop_token_ids": list(params.stop_token_ids),
        "logit_bias": dict(params.logit_bias),
    }


def token_ids(ids: Sequence[int], field: str, limits: Limits) -> list[int]:
    """An id takes a byte on the wire, and dozens in a list."""
    check_limit(field, len(ids), limits, "max_tokenize_chars", "ids")
    return list(ids)


def constraint_of(message: Any, oneof: str, param: str) -> conversation.Constraint | None:
    """Both services name the members of their oneof as we name the kinds of constraint."""
    kind = message.WhichOneof(oneof)
    if kind is None or (kind == "json_object" and not message.json_object):
        return None
    value = getattr(message, kind)
    if kind == "choice":
        value = list(getattr(value, value.DESCRIPTOR.fields[0].name))
    return conversation.Constraint(kind, value, f"{param}.{kind}")


def generation_request(
    request: pb.GenerateRequest, identity: dict[str, Any], limits: Limits
) -> GenerationRequest:
    source, params = request.WhichOneof("input"), request.sampling
    if source is None:
        raise InvalidRequest("must be one of prompt, token_ids and chat", "input")
    prompts: dict[str, list[str | list[int]]] = {
        "prompt": [request.prompt],
        "token_ids": [token_ids(request.token_ids.ids, "token_ids", limits)],
    }
    return GenerationRequest(
        **identity,
        model=request.model or None,
        prompts=prompts.get(source, []),
        chat=chat_of(request.chat, limits) if source == "chat" else None,
        add_special_tokens=given(request, "add_special_tokens"),
        truncate_prompt_tokens=given(request, "truncate_prompt_tokens"),
        n=given(params, "n", 1),
        sampling=Sampling(
            max_tokens=given(params, "max_tokens", None if source == "chat" else _COMPLETION_TOKENS),
            thinking_token_budget=given(request.chat, "thinking_token_budget"),
            **{name: given(params, name) for name in _OPTIONAL_SAMPLING},
            **token_controls(params, limits),
        ),
        constraint=constraint_of(request.structured_output, "kind", "structured_output"),
        logprobs=given(params, "logprobs"),
        prompt_logprobs=given(params, "prompt_logprobs"),
        skip_special_tokens=given(params, "skip_special_tokens", True),
        include_stop_str_in_output=params.include_stop_str_in_output,
        priority=request.priority,
        cache_salt=given(request, "cache_salt"),
    )


def chat_of(message: pb.Chat, limits: Limits) -> conversation.Chat:
    check_limit("messages", len(message.messages), limits, "max_messages", "messages")
    check_limit("tools", len(message.tools), limits, "max_tools", "tools")
    calls = sum(len(each.tool_calls) for each in message.messages)
    check_limit("tool_calls", calls, limits, "max_json_items", "calls")
    # Over HTTP these are parts of one body, and share its limits.
    embedded = [*(tool.parameters_json for tool in message.tools), message.template_kwargs_json]
    bounded_json.check_shape(
        ",".join(embedded).encode(), limits, "tools" if message.tools else "template_kwargs_json"
    )
    if message.tool_mode not in _TOOL_MODES:
        raise InvalidRequest(f"{message.tool_mode} is not a ToolMode", "tool_mode")
    named = message.HasField("tool_name")
    return conversation.Chat(
        messages=[_message(each, index) for index, each in enumerate(message.messages)],
        tools=[_tool(tool, index, limits) for index, tool in enumerate(message.tools)],
        tool_choice=conversation.NamedTool(message.tool_name) if named else _TOOL_MODES[message.tool_mode],
        parallel_tool_calls=given(message, "parallel_tool_calls", True),
        reasoning_effort=given(message, "reasoning_effort"),
        template_kwargs=_json_object(message.template_kwargs_json, "template_kwargs_json", limits) or {},
        add_generation_prompt=given(message, "add_generation_prompt", True),
        continue_final_message=message.continue_final_message,
    )


def _message(message: pb.Message, index: int) -> conversation.Message:
    role: Any = message.role
    if role not in get_args(conversation.Role):
        raise InvalidRequest(
            f"must be one of {', '.join(get_args(conversation.Role))}", f"messages[{index}].role"
        )
    if message.parts and message.content:
        raise InvalidRequest("must have either content or parts", f"messages[{index}]")
    texts = tuple(part.text for part in message.parts)
    return conversation.Message(
        role,
        message.content or "\n".join(texts),
        parts=texts,
        images=tuple(
            conversation.ImageSource(place, getattr(part, kind), kind)
            for place, part in enumerate(message.parts)
            if (kind := part.WhichOneof("kind")) in ("image", "image_url")
        ),
        reasoning=given(message, "reasoning"),
        tool_calls=tuple(
            conversation.ToolCall(call.id, call.name, call.arguments_json) for call in message.tool_calls
        ),
        tool_call_id=given(message, "tool_call_id"),
        name=given(message, "name"),
    )


def _tool(tool: pb.Tool, index: int, limits: Limits) -> conversation.Tool:
    parameters = _json_object(tool.parameters_json, f"tools[{index}].parameters_json", limits)
    return conversation.Tool(tool.name, given(tool, "description"), parameters, given(tool, "strict"))


def _json_object(text: str, field: str, limits: Limits) -> dict[str, Any] | None:
    return bounded_json.decode(text.encode(), dict[str, Any], limits, field) if text else None
