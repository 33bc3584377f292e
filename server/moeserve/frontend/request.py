"""What a caller asks for, in no protocol's terms. Nothing here has been checked yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from moeserve.frontend.chat.conversation import Chat, Constraint, ImageSource


class Sampling(Struct, kw_only=True):
    """None takes the checkpoint's default."""

    max_tokens: int | None = None  # None is the rest of the context
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 are off
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    thinking_token_budget: int | None = None


class GenerationRequest(Struct, kw_only=True):
    """Either `prompts`, which are continued as they are, or `chat`, whose reply is parsed."""

    request_id: str
    model: str | None = None  # None is whichever is served
    prompts: Sequence[str | list[int]] = ()
    chat: Chat | None = None
    images: Sequence[ImageSource] = ()  # of one prompt of token ids, which has one placeholder for each
    add_special_tokens: bool | None = None  # None is true for a prompt and false for a chat
    truncate_prompt_tokens: int | None = None  # keeps the end; -1 keeps what fits
    cut_at_context_end: bool = False  # `max_tokens` may be more than the context has room for
    n: int = 1
    sampling: Sampling
    constraint: Constraint | None = None
    grammar_from_first_token: bool = False  # even if the prompt opens a thinking block
    logprobs: int | None = None  # alternatives to report for each generated token
    prompt_logprobs: int | None = None
    echo: bool = False  # report the prompt's text; `max_tokens` may then be 0
    detokenize: bool = True  # false leaves the text empty, but stop strings still work
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    priority: int = 0
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    trace_headers: Mapping[str, str] = {}  # W3C `traceparent` and `tracestate`

    @property
    def choices(self) -> int:
        return self.n * (1 if self.chat else len(self.prompts))
