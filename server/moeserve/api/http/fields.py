"""The request fields that every generating route shares. In all of them, null is the same as absent."""

from functools import cache
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest, Sampling

Unsupported = Annotated[Any, Meta(description="Not supported: any value that would take effect is refused.")]


class Checked(Struct):
    """Refuses its `Unsupported` fields as it is read: ignoring one would give a wrong reply."""

    def __post_init__(self) -> None:
        for field in _unsupported_fields(type(self)):
            if getattr(self, field):
                raise unsupported(field)


@cache
def _unsupported_fields(kind: type[Struct]) -> list[str]:
    return [field.name for field in structs.fields(kind) if field.type == Unsupported]


def unsupported(field: str) -> InvalidRequest:
    return InvalidRequest(f"{field} is not supported.", field)


class SamplingFields(Checked, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None  # SGLang's name for it
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    priority: int | None = None
    cache_salt: str | None = None

    # vLLM's and SGLang's.
    use_beam_search: Unsupported = None
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    logits_processors: Unsupported = None
    custom_logit_processor: Unsupported = None
    logprob_token_ids: Unsupported = None
    kv_transfer_params: Unsupported = None
    stop_regex: Unsupported = None
    repetition_detection: Unsupported = None
    lora_path: Unsupported = None
    session_params: Unsupported = None
    return_routed_experts: Unsupported = None
    return_hidden_states: Unsupported = None

    def to_request(self, request_id: str, max_tokens: int | None, **own: Any) -> GenerationRequest:
        """`own` holds the fields that each route fills in its own way."""
        return GenerationRequest(
            request_id=request_id,
            model=self.model,
            sampling=self._sampling(max_tokens),
            skip_special_tokens=self.skip_special_tokens is not False,
            include_stop_str_in_output=bool(self.include_stop_str_in_output or self.no_stop_trim),
            priority=self.priority or 0,
            cache_salt=self.cache_salt,
            **own,
        )

    def _sampling(self, max_tokens: int | None) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            logit_bias=self.logit_bias or {},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            thinking_token_budget=self.thinking_token_budget,
        )
