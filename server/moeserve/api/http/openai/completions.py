"""POST /v1/completions."""

from typing import Literal, cast

from msgspec import Struct

from moeserve.api.http.call import Call, EventStream
from moeserve.api.http.fields import Unsupported
from moeserve.api.http.openai.options import Options
from moeserve.api.http.openai.replies import Envelope, PromptLogprobs, Replier, prompt_logprobs, token_label
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.events import ScoredToken, Update
from moeserve.frontend.generation import Generation

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(Options, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    suffix: Unsupported = None
    prompt_embeds: Unsupported = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if int in kinds and len(kinds) > 1:
            raise InvalidRequest("prompt mixes token ids with whole prompts.", "prompt")
        return cast(list[str | list[int]], [self.prompt] if int in kinds else self.prompt)


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, omit_defaults=True, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(Envelope, tag="text_completion"):
    choices: list[CompletionChoice]


async def create_completion(call: Call, body: CompletionRequest) -> Completion | EventStream:
    """Continue a prompt, or several, each a string or a list of token ids."""
    scored = [
        count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None
    ]
    request = body.to_request(
        call.request_id,
        _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        prompts=body.prompts(),
        echo=bool(body.echo),
        logprobs=body.logprobs,
        prompt_logprobs=max(scored, default=None),
    )
    replier = _CompletionReplier(call, body, await call.generate(request))
    return replier if body.stream else await call.frontend.whole_reply(replier.generation, replier.whole)


class _CompletionReplier(Replier):
    chunk_type = Completion
    id_prefix = "cmpl-"

    def __init__(self, call: Call, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(call, body, generation)
        self._body = body
        self._token_bytes = call.frontend.model.tokenizer.token_bytes
        self._offsets = [0] * generation.choices

    def whole(self, updates: list[Update]) -> Completion:
        return Completion(*self.head, [self._choice(update) for update in updates], *self.totals())

    def chunks(self, update: Update) -> list[Envelope]:
        return [Completion(*self.head, [self._choice(update)])]

    def _choice(self, update: Update) -> CompletionChoice:
        body = self._body
        logprobs = None if body.logprobs is None else self._logprobs(update)
        choice = CompletionChoice(update.index, update.text, logprobs, None)
        if finish := update.finish:
            choice.finish_reason, choice.stop_reason = finish.reason, finish.matched
        if body.return_token_ids:
            choice.token_ids = update.token_ids
        if prompt := update.prompt:
            choice.text = (prompt.text or "") + choice.text
            choice.prompt_token_ids = prompt.token_ids if body.return_token_ids else None
            choice.prompt_logprobs = None if body.prompt_logprobs is None else prompt_logprobs(prompt)
        return choice

    def _logprobs(self, update: Update) -> CompletionLogprobs:
        """With `echo` these start with an entry for each prompt token, the first without a score."""
        table = CompletionLogprobs([], [], [], [])
        tokens = update.logprobs or []
        if update.prompt and self._body.echo:
            first_id = update.prompt.token_ids[0]
            utf8 = self._token_bytes[first_id]
            first = ScoredToken(first_id, utf8.decode(errors="replace"), utf8, 0.0, 0, [])
            self._add_row(table, update.index, first)
            table.token_logprobs[0] = table.top_logprobs[0] = None
            tokens = (update.prompt.logprobs or []) + tokens
        for token in tokens:
            self._add_row(table, update.index, token)
        return table

    def _add_row(self, table: CompletionLogprobs, index: int, token: ScoredToken) -> None:
        top: dict[str, float] = {}
        for candidate in (*token.top[: self._body.logprobs], token):
            # Where two tokens have the same text the likelier stays, since evaluators look for the maximum.
            top.setdefault(token_label(candidate, self._body.return_tokens_as_token_ids), candidate.logprob)
        table.tokens.append(token_label(token, self._body.return_tokens_as_token_ids))
        table.token_logprobs.append(token.logprob)
        table.top_logprobs.append(top)
        table.text_offset.append(self._offsets[index])
        self._offsets[index] += len(token.text)
