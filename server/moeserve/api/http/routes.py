"""Every HTTP route. Only the probes answer without the key."""

from moeserve.api.http import status, tokens
from moeserve.api.http.anthropic import messages
from moeserve.api.http.endpoint import Route
from moeserve.api.http.errors import AnthropicErrorReply
from moeserve.api.http.openai import chat, completions, responses
from moeserve.api.http.openai.responses_output import ResponseEvent

ROUTES = (
    Route("POST", "/v1/chat/completions", chat.create_chat_completion, event=chat.ChatCompletionChunk),
    Route("POST", "/v1/completions", completions.create_completion, event=completions.Completion),
    Route("POST", "/v1/responses", responses.create_response, event=ResponseEvent),
    Route("GET", "/v1/responses/{response_id:path}", responses.retrieve_response),
    Route("DELETE", "/v1/responses/{response_id:path}", responses.delete_response),
    Route(
        "POST",
        "/v1/messages",
        messages.create_message,
        event=messages.MessageEvent,
        error=AnthropicErrorReply,
    ),
    Route("POST", "/v1/messages/count_tokens", messages.count_tokens, error=AnthropicErrorReply),
    Route("GET", "/v1/models", status.list_models),
    Route("GET", "/v1/models/{model:path}", status.retrieve_model),
    Route("POST", "/tokenize", tokens.tokenize),
    Route("POST", "/detokenize", tokens.detokenize),
    Route("GET", "/tokenizer_info", tokens.tokenizer_info),
    Route("POST", "/reset_prefix_cache", status.reset_prefix_cache),
    Route("GET", "/version", status.version),
    Route("GET", "/live", status.live, is_probe=True),
    Route("GET", "/health", status.health, is_probe=True),
    Route("GET", "/ready", status.ready, is_probe=True),
    Route("GET", "/metrics", status.metrics, is_probe=True),
)
