"""The request fields that completions and chat share. In all of them, null is the same as absent."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Constraint, ConstraintKind
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest, Sampling

Unsupported = Annotated[Any, Meta(description="Not supported: any value that would take effect is refused.")]
Schema = dict[str, Any] | str


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "json_schema":
            if self.json_schema is None or self.json_schema.schema is None:
                raise InvalidRequest("response_format.json_schema.schema is missing.", "response_format")
            return Constraint("json_schema", self.json_schema.schema)
        if self.type == "structural_tag":
            parts = {name: getattr(self, name) for name in ("type", "format", "structures", "triggers")}
            return Constraint(
                "structural_tag", {name: part for name, part in parts.items() if part is not None}
            )
        return Constraint("json_object") if self.type == "json_object" else None


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Schema | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: Unsupported = None

    def constraints(self) -> list[Constraint]:
        if self.disable_additional_properties:
            message = (
                "disable_additional_properties is not supported; set additionalProperties in the schema."
            )
            raise InvalidRequest(message, "structured_outputs")
        given: dict[ConstraintKind, Any] = {
            "json_schema": self.json,
            "json_object": self.json_object or None,
            "regex": self.regex,
            "choice": self.choice,
            "grammar": self.grammar,
            "structural_tag": self.structural_tag,
        }
        return [
            Constraint(kind, value, "structured_outputs")
            for kind, value in given.items()
            if value is not None
        ]


# vLLM's older names, and SGLang's.
_CONSTRAINT_ALIASES: dict[str, ConstraintKind] = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
}
_UNSUPPORTED = (
    *("use_beam_search", "allowed_token_ids", "bad_words", "logits_processors", "logprob_token_ids"),
    *("kv_transfer_params", "stop_regex", "lora_path", "custom_logit_processor"),
)


class Options(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: int | None = None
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
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None

    best_of: Unsupported = None
    use_beam_search: Unsupported = None
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    logits_processors: Unsupported = None
    logprob_token_ids: Unsupported = None
    kv_transfer_params: Unsupported = None
    stop_regex: Unsupported = None
    lora_path: Unsupported = None
    custom_logit_processor: Unsupported = None

    def to_request(self, request_id: str, max_tokens: int | None, **own: Any) -> GenerationRequest:
        """`own` holds the fields that each route fills in its own way."""
        refuse_unsupported(self, *_UNSUPPORTED)
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of is not supported.", "best_of")
        return GenerationRequest(
            request_id=request_id,
            model=self.model,
            n=1 if self.n is None else self.n,
            sampling=self._sampling(max_tokens),
            constraint=self._constraint(),
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            skip_special_tokens=self.skip_special_tokens is not False,
            include_stop_str_in_output=bool(self.include_stop_str_in_output),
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

    def _constraint(self) -> Constraint | None:
        found = [
            Constraint(kind, value, field)
            for field, kind in _CONSTRAINT_ALIASES.items()
            if (value := getattr(self, field)) is not None
        ]
        if self.structured_outputs:
            found += self.structured_outputs.constraints()
        if self.response_format and (constraint := self.response_format.constraint()):
            found.append(constraint)
        if len(found) > 1:
            fields = " and ".join(f"{each.param} ({each.kind})" for each in found)
            raise InvalidRequest(f"A reply can have only one format, but there are {fields}.", found[0].param)
        return replace(found[0], whitespace=self._whitespace()) if found else None

    def _whitespace(self) -> str | None:
        options = self.structured_outputs or StructuredOutputs()
        if options.disable_any_whitespace:
            return ""
        pattern = options.whitespace_pattern
        return self.guided_whitespace_pattern if pattern is None else pattern


def refuse_unsupported(body: Struct, *fields: str) -> None:
    """Ignoring one of these would give a reply that looks right and is not."""
    for field in fields:
        if getattr(body, field):
            raise InvalidRequest(f"{field} is not supported.", field)
