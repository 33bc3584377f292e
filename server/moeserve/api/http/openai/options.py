"""The request fields that completions and chat share."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from moeserve.api.http.fields import SamplingFields, Unsupported, unsupported
from moeserve.frontend.chat.conversation import Constraint, ConstraintKind
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest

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


class Options(SamplingFields, kw_only=True):
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = None  # only where it changes nothing
    max_tokens: int | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    kv_transfer_params: dict[str, Any] | None = None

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

    def to_request(self, request_id: str, max_tokens: int | None, **own: Any) -> GenerationRequest:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of")
        return super().to_request(
            request_id,
            max_tokens,
            n=1 if self.n is None else self.n,
            constraint=self.constraint(),
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            kv_transfer_params=self.kv_transfer_params,
            **own,
        )

    def constraint(self) -> Constraint | None:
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
