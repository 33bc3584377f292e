"""Every HTTP route. One that does not say otherwise needs the key."""

from typing import Any

from moeserve.api.http import status, tokens
from moeserve.api.http.anthropic import messages
from moeserve.api.http.anthropic.request import CountTokensRequest, MessagesRequest
from moeserve.api.http.call import Call, Route
from moeserve.api.http.errors import AnthropicErrorReply
from moeserve.api.http.openai import chat, completions, responses
from moeserve.api.http.openai.chat_request import ChatRequest
from moeserve.api.http.openai.responses_request import ResponseRequest
from moeserve.api.http.openapi import build_document


async def openapi(call: Call) -> dict[str, Any]:
    """This document."""
    return build_document(ROUTES, call.frontend.settings.api)


ROUTES = (
    Route(
        "POST",
        "/v1/chat/completions",
        chat.create_chat_completion,
        ChatRequest,
        chat.ChatCompletion,
        chat.ChatCompletionChunk,
    ),
    Route(
        "POST",
        "/v1/completions",
        completions.create_completion,
        completions.CompletionRequest,
        completions.Completion,
        completions.Completion,
    ),
    Route(
        "POST",
        "/v1/responses",
        responses.create_response,
        ResponseRequest,
        responses.Response,
        responses.ResponseEvent,
    ),
    Route(
        "POST",
        "/v1/messages",
        messages.create_message,
        MessagesRequest,
        messages.MessageReply,
        messages.MessageEvent,
        error=AnthropicErrorReply,
    ),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        messages.count_tokens,
        CountTokensRequest,
        messages.TokenCount,
        error=AnthropicErrorReply,
    ),
    Route("GET", "/v1/models", status.list_models, reply=status.ModelList),
    Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeRequest, tokens.Tokens),
    Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeRequest, tokens.Detokenized),
    Route("GET", "/tokenizer_info", tokens.tokenizer_info, reply=tokens.TokenizerInfo),
    Route("POST", "/reset_prefix_cache", status.reset_prefix_cache, reply=status.CacheReset),
    Route("GET", "/version", status.version, reply=status.Version),
    Route("GET", "/openapi.json", openapi, reply=dict[str, Any]),
    Route("GET", "/live", status.live, needs_key=False),
    Route("GET", "/health", status.health, needs_key=False),
    Route("GET", "/ready", status.ready, needs_key=False),
    Route("GET", "/metrics", status.metrics, needs_key=False),
)
