"""One sequence's outputs, turned into text: detokenised, cut at stop strings, parsed and scored."""

from collections.abc import Mapping
from functools import partial

from moeserve.frontend.chat.conversation import CallStart, Delta, TextDelta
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
        # A stop string is looked for in the answer alone, unless it holds a tag of a thought or a call.
        stops, markup = [stop for stop in request.sampling.stop if stop], prompt.reply_format.markup
        raw = [stop for stop in stops if any(tag in stop for tag in markup)]
        answer = [stop for stop in stops if stop not in raw]
        self._markup_stops = StopStrings(raw, request.include_stop_str_in_output) if raw else None
        self._answer_stops = StopStrings(answer, request.include_stop_str_in_output) if answer else None
        self._has_calls = False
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
            update.finish = self._flush(update.finish, update.deltas)
            if update.finish.reason == "stop" and self._has_calls:
                update.finish.reason = "tool_calls"
        if not self._request.detokenize:
            update.deltas = []
        if self._request.logprobs is not None:
            update.logprobs = _score(update.token_ids, output.logprobs or [], self._token_bytes)
        if output.started:
            update.prompt = self._describe_prompt(output.started)
        return update

    def _take(self, token_id: int, deltas: list[Delta]) -> Finish | None:
        self.tokens += 1
        may_stop = self._may_stop
        finish = None
        if may_stop and token_id in self._stop_ids:
            finish = Finish("stop", token_id if token_id in self._request.sampling.stop_token_ids else None)
            if not self._request.include_stop_str_in_output:
                return finish
        text = self._detokenizer.push(token_id)
        if self._markup_stops and may_stop:
            text = self._markup_stops.push(text)
            if self._markup_stops.matched:
                finish = Finish("stop", self._markup_stops.matched)
        was_reasoning = self._parser.in_reasoning
        if text and (self._request.detokenize or self._answer_stops):
            finish = self._pass_on(self._parser.feed(text), deltas) or finish
        self.reasoning_tokens += was_reasoning or self._parser.in_reasoning
        return finish

    @property
    def _may_stop(self) -> bool:
        return self.tokens > self.prompt.params.min_tokens

    def _pass_on(self, parsed: list[Delta], deltas: list[Delta]) -> Finish | None:
        """Add the parser's deltas to the update's, up to a stop string in the answer."""
        stops = self._answer_stops if self._may_stop else None
        for delta in parsed:
            if stops:
                is_text = type(delta) is TextDelta
                if text := stops.push(delta.text) if type(delta) is TextDelta else stops.flush():
                    deltas.append(TextDelta(text))
                if stops.matched:
                    return Finish("stop", stops.matched)
                if is_text:
                    continue
            self._has_calls |= type(delta) is CallStart
            deltas.append(delta)
        return None

    def _flush(self, finish: Finish, deltas: list[Delta]) -> Finish:
        stops = self._answer_stops
        if not self._request.detokenize or (stops and stops.matched):
            return finish
        parsed = []
        if not isinstance(finish.matched, str):
            held = (self._markup_stops.flush() if self._markup_stops else "") + self._detokenizer.flush()
            parsed = self._parser.feed(held)
        parsed += self._parser.finish(truncated=finish.reason == "length" or isinstance(finish.matched, int))
        finish = self._pass_on(parsed, deltas) or finish
        if stops and (held := stops.flush()):
            deltas.append(TextDelta(held))
        return finish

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
