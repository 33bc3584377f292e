"""One sequence's outputs, turned into text: detokenised, cut at stop strings, parsed and scored."""

from collections.abc import Mapping
from functools import partial

from moeserve.frontend.chat.conversation import Delta
from moeserve.frontend.events import Candidate, Finish, Prompt, ScoredToken, Update
from moeserve.frontend.input.preparation import PreparedPrompt
from moeserve.frontend.output.detokenizer import Detokenizer, StopStrings
from moeserve.frontend.request import GenerationRequest
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.protocol import Logprobs, SequenceOutput, Started

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class OutputProcessor:
    def __init__(
        self, index: int, request: GenerationRequest, prompt: PreparedPrompt, tokenizer: Tokenizer
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.tokens = 0
        self.reasoning_tokens = 0
        self._request = request
        self._token_bytes = tokenizer.token_bytes
        self._stop_ids = frozenset(prompt.params.stop_token_ids)
        hidden = tokenizer.special_ids if request.skip_special_tokens else frozenset()
        markers = prompt.reply_format.marker_ids
        self._detokenizer = Detokenizer(tokenizer.token_bytes, hidden - markers if markers else hidden)
        stops = [stop for stop in request.sampling.stop if stop]
        self._stops = StopStrings(stops, request.include_stop_str_in_output) if stops else None
        self._parser = prompt.reply_format.new_parser()

    def advance(self, output: SequenceOutput) -> Update:
        """A stop string may finish the choice before the rank does, and part-way through an output."""
        update = Update(self.index, output.token_ids, [])
        for position, token_id in enumerate(output.token_ids):
            update.finish = self._take(token_id, update.deltas)
            if update.finish:
                update.token_ids = output.token_ids[: position + 1]
                break
        if update.finish is None and output.finish_reason:
            update.finish = Finish("length" if output.finish_reason == "length" else "stop")
        if update.finish:
            self._flush(update.finish, update.deltas)
        if self._request.logprobs is not None:
            update.logprobs = _score(update.token_ids, output.logprobs or [], self._token_bytes)
        if output.started:
            update.prompt = self._describe_prompt(output.started)
        return update

    def _take(self, token_id: int, deltas: list[Delta]) -> Finish | None:
        self.tokens += 1
        may_stop = self.tokens > self.prompt.params.min_tokens
        finish = None
        if may_stop and token_id in self._stop_ids:
            finish = Finish("stop", token_id if token_id in self._request.sampling.stop_token_ids else None)
            if not self._request.include_stop_str_in_output:
                return finish
        text = self._detokenizer.push(token_id)
        if self._stops and may_stop:
            text = self._stops.push(text)
            if self._stops.matched:
                finish = Finish("stop", self._stops.matched)
        was_reasoning = self._parser.in_reasoning
        if text and self._request.detokenize:
            deltas += self._parser.feed(text)
        self.reasoning_tokens += was_reasoning or self._parser.in_reasoning
        return finish

    def _flush(self, finish: Finish, deltas: list[Delta]) -> None:
        if not self._request.detokenize:
            return
        if not isinstance(finish.matched, str):
            held = (self._stops.flush() if self._stops else "") + self._detokenizer.flush()
            deltas += self._parser.feed(held) if held else []
        deltas += self._parser.finish()
        if finish.reason == "stop" and self._parser.num_calls:
            finish.reason = "tool_calls"

    def _describe_prompt(self, started: Started) -> Prompt:
        token_ids, rows = self.prompt.token_ids, started.prompt_logprobs or []
        wanted = self._request.prompt_logprobs is not None
        score = partial(_score, token_ids[1:], rows, self._token_bytes) if wanted else None
        return Prompt(token_ids, self.prompt.echo, score)


def _score(token_ids: list[int], rows: list[Logprobs], token_bytes: Mapping[int, bytes]) -> list[ScoredToken]:
    def describe(token_id: int, logprob: float) -> tuple[int, str, bytes, float]:
        utf8 = token_bytes[token_id]
        finite = logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
        return token_id, utf8.decode(errors="replace"), utf8, finite

    return [
        ScoredToken(
            *describe(token_id, row.logprob),
            rank=row.rank,
            top=[Candidate(*describe(*pair)) for pair in zip(row.top_ids, row.top_logprobs, strict=True)],
        )
        for token_id, row in zip(token_ids, rows[: len(token_ids)], strict=True)
    ]
