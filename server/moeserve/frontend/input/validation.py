"""The one validator. Every protocol's requests pass through it before any costly work."""

import math
from collections.abc import Collection, Sequence

from moeserve.config.api import Limits
from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest, Sampling

_INT32 = 2**31 - 1
_MAX_SALT_CHARS = 1024
_RANGES = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, _INT32),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "thinking_token_budget": (-1, _INT32),
}


def check_request(request: GenerationRequest, limits: Limits, vocab_size: int) -> None:
    """Everything that can be judged without tokenising."""
    _check_choices(request, limits)
    check_sampling(request.sampling, limits)
    check_token_ids(request.sampling.stop_token_ids, vocab_size, "stop_token_ids")
    check_token_ids(request.sampling.logit_bias, vocab_size, "logit_bias")
    if request.sampling.max_tokens == 0 and not request.echo:
        raise InvalidRequest("max_tokens must be at least 1, unless `echo` is set.", "max_tokens")
    for field, count in (
        ("top_logprobs" if request.chat else "logprobs", request.logprobs),
        ("prompt_logprobs", request.prompt_logprobs),
    ):
        if count is not None:
            check_limit(field, count, limits, "max_logprobs", "alternatives")
            _check_range(field, count, 0, vocab_size)
    _check_range("priority", request.priority, -_INT32, _INT32)
    if request.truncate_prompt_tokens != -1:
        _check_range("truncate_prompt_tokens", request.truncate_prompt_tokens, 1, _INT32)
    if request.cache_salt is not None and not 0 < len(request.cache_salt) <= _MAX_SALT_CHARS:
        raise InvalidRequest(f"cache_salt must have from 1 to {_MAX_SALT_CHARS} characters.", "cache_salt")
    if request.chat:
        check_chat(request.chat, limits)


def check_sampling(sampling: Sampling, limits: Limits) -> None:
    for field, (low, high) in _RANGES.items():
        _check_range(field, getattr(sampling, field), low, high)
    check_limit("stop", len(sampling.stop), limits, "max_stop_strings", "strings")
    for stop in sampling.stop:
        check_limit("stop", len(stop.encode()), limits, "max_stop_string_bytes", "bytes in a string")
    check_limit("stop_token_ids", len(sampling.stop_token_ids), limits, "max_listed_tokens", "ids")
    check_limit("logit_bias", len(sampling.logit_bias), limits, "max_listed_tokens", "ids")
    if not all(map(math.isfinite, sampling.logit_bias.values())):
        raise InvalidRequest("logit_bias must hold finite numbers.", "logit_bias")


def check_chat(chat: Chat, limits: Limits) -> None:
    if not chat.messages:
        raise InvalidRequest("messages must not be empty.", "messages")
    check_limit("messages", len(chat.messages), limits, "max_messages", "messages")
    check_limit("tools", len(chat.tools), limits, "max_tools", "tools")


def check_token_ids(token_ids: Collection[int], vocab_size: int, field: str) -> None:
    for extreme in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= extreme < vocab_size:
            raise InvalidRequest(
                f"{field} holds the token id {extreme}, but this model's are from 0 to {vocab_size - 1}.",
                field,
            )


def check_prompt_logprobs(request: GenerationRequest, prompts: Sequence[list[int]], limits: Limits) -> None:
    if request.prompt_logprobs is not None:
        count = sum(map(len, prompts)) * request.n * (request.prompt_logprobs + 1)
        check_limit("prompt_logprobs", count, limits, "max_prompt_logprobs", "values")


def _check_choices(request: GenerationRequest, limits: Limits) -> None:
    if not request.chat and not request.prompts:
        raise InvalidRequest("prompt must not be empty.", "prompt")
    check_limit("n", request.n, limits, "max_n", "choices")
    _check_range("n", request.n, 1, math.inf)
    check_limit("prompt", len(request.prompts), limits, "max_prompts", "prompts")
    check_limit("n", request.choices, limits, "max_choices", "choices over all prompts")


def _check_range(field: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InvalidRequest(f"{field} must be {allowed}, not {value}.", field)


def check_limit(field: str, count: int, limits: Limits, name: str, unit: str) -> None:
    limit = getattr(limits, name)
    if count > limit:
        flag = "--" + name.replace("_", "-")
        raise InvalidRequest(f"{field} has {count:,} {unit}, but the limit is {limit:,} ({flag}).", field)
