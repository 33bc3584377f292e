"""Writes a generation as a response, whole or as events, and stores it."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from moeserve.api.http.blocks import Change, ContentBlock, ContentBlocks
from moeserve.api.http.call import Call, named_event
from moeserve.api.http.content import pack_thought
from moeserve.api.http.heartbeat import Heartbeat
from moeserve.api.http.openai import responses_output as output
from moeserve.api.http.openai.custom_tools import custom_input
from moeserve.api.http.openai.replies import ReasoningTokens, TokenLogprob, token_logprob
from moeserve.api.http.openai.responses_output import OutputItem, Response, Status
from moeserve.api.http.openai.responses_request import PACKED_REASONING, ResponseRequest
from moeserve.api.http.openai.responses_tools import SEARCH, ToolName
from moeserve.frontend.errors import Overloaded, RequestError
from moeserve.frontend.events import Update
from moeserve.frontend.generation import Generation

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def response_of_item(item_id: str) -> str:
    """An item's id is its kind, its response's id without `resp_`, and its place."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


class ResponseReplier:
    def __init__(
        self,
        call: Call,
        body: ResponseRequest,
        generation: Generation,
        origins: dict[str, ToolName],
        save: Callable[[Response], bool],
    ) -> None:
        self.generation = generation
        self._origins, self._save = origins, save
        self._numbers = count()
        self._opened = Response(
            # Callers choose their request ids, and may repeat them.
            id=f"resp_{call.request_id}-{secrets.token_hex(8)}",
            created_at=int(time.time()),
            model=call.model_name(body.model),
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            tools=[tool for tool in body.tools or () if not tool.is_left_out],
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=body.parallel_tool_calls is not False,
            metadata=body.metadata or {},
            previous_response_id=body.previous_response_id or None,
            store=body.store is not False,
        )
        self._packs_reasoning = body.includes(PACKED_REASONING)
        self._blocks = ContentBlocks()
        self._heartbeat = Heartbeat()
        self._cut_short = False
        self._tokens = 0
        self._scores: list[TokenLogprob] = []  # of the text
        self._scores_sent = 0

    async def whole(self) -> Response:
        (update,) = await self.generation.collect()
        await asyncio.to_thread(list, self._advance(update))
        return await self._conclude()

    def encode(self, update: Update) -> bytes:
        events = b""
        if update.prompt:
            events += b"".join(
                self._event(name, response=self._opened) for name in ("created", "in_progress")
            )
        events += b"".join(event for change in self._advance(update) for event in self._change_events(change))
        if self._heartbeat.due(bool(events)):
            return self._event("in_progress", response=self._opened)
        return events

    async def finish(self) -> bytes:
        response = await self._conclude()
        return self._event(response.status, response=response)

    def fail(self, error: RequestError) -> bytes:
        code = "rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error"
        failed = replace(
            self._opened, status="failed", error={"code": code, "message": str(error)}, store=False
        )
        return self._event("failed", response=failed)

    def _advance(self, update: Update) -> Iterator[Change]:
        if update.logprobs:
            self._keep_scores(update)
        yield from self._blocks.feed(update.deltas, last=False)
        if update.finish:
            self._cut_short = update.finish.reason == "length"
            yield from self._blocks.feed([], last=True)

    def _keep_scores(self, update: Update) -> None:
        """The text's tokens are those after the thought and its line breaks, and before the end token."""
        tokens, thought = update.logprobs or [], self.generation.usage.reasoning_tokens
        if update.finish and update.finish.reason == "stop" and not isinstance(update.finish.matched, str):
            tokens = tokens[:-1]
        for token in tokens:
            self._tokens += 1
            if self._tokens > thought and (self._scores or not thought or token.text.strip("\n")):
                self._scores.append(token_logprob(token))

    async def _conclude(self) -> Response:
        usage = self.generation.usage
        response = replace(
            self._opened,
            status="incomplete" if self._cut_short else "completed",
            incomplete_details={"reason": "max_output_tokens"} if self._cut_short else None,
            output=[self._item(block, self._final_status(block)) for block in self._blocks.all],
            usage=output.ResponseUsage(
                usage.prompt_tokens,
                usage.completion_tokens,
                usage.prompt_tokens + usage.completion_tokens,
                output.InputTokens(usage.cached_tokens),
                ReasoningTokens(usage.reasoning_tokens),
            ),
        )
        if response.store:
            response.store = await asyncio.to_thread(self._save, response)
        return response

    def _event(self, name: str, /, **fields: Any) -> bytes:
        event = output.ResponseEvent(f"response.{name}", next(self._numbers), **fields)
        return named_event(event.type, event)

    def _final_status(self, block: ContentBlock) -> Status:
        """A call is only ever given whole."""
        was_cut = self._cut_short and block is self._blocks.all[-1] and block.kind != "call"
        return "incomplete" if was_cut else "completed"

    def _change_events(self, change: Change) -> Iterator[bytes]:
        what, block = change
        event = self._event
        if what == "open":
            yield event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield from self._prose_events(change)
        if what == "close":
            item = self._item(block, self._final_status(block))
            yield from self._call_events(item, block.index)
            yield event("output_item.done", output_index=block.index, item=item)

    def _prose_events(self, change: Change) -> Iterator[bytes]:
        what, block = change
        event, is_text = self._event, block.kind == "text"
        name = "output_text" if is_text else "reasoning_text"
        place = {"output_index": block.index, "item_id": self._item_id(block), "content_index": 0}
        if what == "open":
            empty = output.OutputText("") if is_text else output.ReasoningText("")
            yield event("content_part.added", part=empty, **place)
        elif what == "grow":
            scores = self._scores[self._scores_sent :] if is_text else None
            self._scores_sent += len(scores or ())
            yield event(f"{name}.delta", delta=block.pieces[-1], logprobs=scores, **place)
        else:
            yield event(f"{name}.done", text=block.text, logprobs=self._scores if is_text else None, **place)
            part = (
                output.OutputText(block.text, [], self._scores)
                if is_text
                else output.ReasoningText(block.text)
            )
            yield event("content_part.done", part=part, **place)

    def _call_events(self, item: OutputItem, index: int) -> Iterator[bytes]:
        event, place = self._event, {"output_index": index, "item_id": item.id}
        if isinstance(item, output.FunctionCallItem):
            yield event("function_call_arguments.delta", delta=item.arguments, **place)
            yield event("function_call_arguments.done", name=item.name, arguments=item.arguments, **place)
        elif isinstance(item, output.CustomToolCallItem):
            yield event("custom_tool_call_input.delta", delta=item.input, **place)
            yield event("custom_tool_call_input.done", input=item.input, **place)

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._opened.id.removeprefix('resp_')}_{block.index}"

    def _item(self, block: ContentBlock, status: Status) -> OutputItem:
        item_id, text, begun = self._item_id(block), block.text, status == "in_progress"
        if block.kind == "text":
            return output.MessageItem(
                item_id, status, [] if begun else [output.OutputText(text, [], self._scores)]
            )
        if block.kind == "reasoning":
            packed = pack_thought(text) if self._packs_reasoning and not begun else UNSET
            return output.ReasoningItem(
                item_id, status, [] if begun else [output.ReasoningText(text)], [], packed
            )
        origin = self._origins.get(block.name) or ToolName("function", block.name)
        name, namespace = origin.name or "", origin.namespace or UNSET
        if origin.type == SEARCH:
            return output.ToolSearchCallItem(
                item_id, status, block.call_id, {} if begun else json.loads(text)
            )
        if origin.type == "custom":
            given = "" if begun else custom_input(text)
            return output.CustomToolCallItem(item_id, status, block.call_id, name, given, namespace)
        return output.FunctionCallItem(item_id, status, block.call_id, name, text, namespace)
