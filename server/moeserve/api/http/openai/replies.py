"""The parts of a reply that completions and chat share, and the frame of their streams."""

import time
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct

from moeserve.api.http.call import Call, data_event
from moeserve.api.http.errors import ErrorReply
from moeserve.api.http.openai.options import Options, StreamOptions
from moeserve.frontend.errors import RequestError
from moeserve.frontend.events import Candidate, Prompt, ScoredToken, Update, Usage
from moeserve.frontend.generation import Generation

_DONE = b"data: [DONE]\n\n"


class CachedTokens(Struct):
    cached_tokens: int


class ReasoningTokens(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class ServerTimings(Struct):
    queue_time_ms: float
    time_to_first_token_ms: float


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class RankedLogprob(Struct):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class Envelope(Struct, omit_defaults=True, tag_field="object", gc=False):
    id: str
    created: int
    model: str
    choices: list[Any]
    usage: TokenUsage | None = None
    metrics: ServerTimings | None = None
    kv_transfer_params: dict[str, Any] | None = None


def prompt_logprobs(prompt: Prompt) -> PromptLogprobs:
    """vLLM's form: for each position, the candidates by token id. Nothing precedes the first."""
    rows: PromptLogprobs = [None]
    for token in prompt.logprobs or ():
        row = {token.token_id: RankedLogprob(token.logprob, token.rank, token.text)}
        for rank, other in enumerate(token.top, 1):
            row.setdefault(other.token_id, RankedLogprob(other.logprob, rank, other.text))
        rows.append(row)
    return rows


def token_label(token: Candidate, as_id: bool | None) -> str:
    return f"token_id:{token.token_id}" if as_id else token.text


def token_logprob(token: ScoredToken, as_id: bool = False) -> TokenLogprob:
    top = [TopLogprob(token_label(other, as_id), other.logprob, list(other.utf8)) for other in token.top]
    return TokenLogprob(token_label(token, as_id), token.logprob, list(token.utf8), top)


class Replier(ABC):
    """Writes one generation, whole or as a stream of chunks."""

    chunk_type: type[Envelope]
    id_prefix: str

    def __init__(self, call: Call, options: Options, generation: Generation) -> None:
        self.generation = generation
        self.head = (self.id_prefix + call.request_id, int(time.time()), call.model_name(options.model))
        stream_options = options.stream_options or StreamOptions()
        self._usage_at_end = bool(stream_options.include_usage)
        self._usage_throughout = bool(stream_options.include_usage and stream_options.continuous_usage_stats)
        self._tokens_sent = 0

    @abstractmethod
    def chunks(self, update: Update) -> list[Envelope]: ...

    def encode(self, update: Update) -> bytes:
        chunks = self.chunks(update)
        self._tokens_sent += len(update.token_ids)
        if self._usage_throughout:
            for chunk in chunks:
                chunk.usage = _token_usage(self.generation.usage, self._tokens_sent)
        return b"".join(map(data_event, chunks))

    async def finish(self) -> bytes:
        if not self._usage_at_end:
            return _DONE
        return data_event(self.chunk_type(*self.head, [], *self.totals())) + _DONE

    def fail(self, error: RequestError) -> bytes:
        return data_event(ErrorReply.of(error)) + _DONE

    def totals(self) -> tuple[TokenUsage, ServerTimings, dict[str, Any] | None]:
        usage, timings = self.generation.usage, self.generation.timings
        milliseconds = (round(1e3 * seconds, 3) for seconds in (timings.queue, timings.first_token))
        return (
            _token_usage(usage, usage.completion_tokens),
            ServerTimings(*milliseconds),
            self.generation.kv_transfer_params,
        )


def _token_usage(usage: Usage, completion_tokens: int) -> TokenUsage:
    return TokenUsage(
        usage.prompt_tokens,
        completion_tokens,
        usage.prompt_tokens + completion_tokens,
        CachedTokens(usage.cached_tokens),
        ReasoningTokens(min(usage.reasoning_tokens, completion_tokens)),
    )
