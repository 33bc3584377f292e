"""POST /v1/responses, and GET and DELETE of a stored response."""

import asyncio
from functools import partial

import msgspec

from moeserve.api.http.call import Call, EventStream, encode_json
from moeserve.api.http.openai.response_store import ResponseStore
from moeserve.api.http.openai.responses_input import InputItem
from moeserve.api.http.openai.responses_output import DeletedResponse, Response
from moeserve.api.http.openai.responses_replier import ResponseReplier, response_of_item
from moeserve.api.http.openai.responses_request import ResponseRequest
from moeserve.api.http.openai.responses_tools import ResponseTools
from moeserve.api.http.openai.truncation import generate_what_fits
from moeserve.frontend.errors import InvalidRequest, NotFound


class _StoredOutput(msgspec.Struct):
    output: list[InputItem]


async def create_response(call: Call, body: ResponseRequest) -> Response | EventStream:
    """Reply to a conversation, in the Responses format."""
    store, items, earlier = _store(call), body.items, []
    if any(item.kind == "item_reference" for item in items):
        most = call.frontend.settings.limits.max_request_bytes
        items = await asyncio.to_thread(_with_referenced_items, items, store, most)
    if body.previous_response_id:
        earlier = await asyncio.to_thread(_earlier_items, body.previous_response_id, store)
    tools = ResponseTools(body.tools or [], call.frontend.model.chat_format.prompts.in_namespace)
    request = body.convert(call.request_id, earlier + items, tools)
    generation = await (
        generate_what_fits(call, request) if body.truncation == "auto" else call.generate(request)
    )
    replier = ResponseReplier(call, body, generation, tools.origins, partial(_save, store, items))
    return replier if body.stream else await replier.whole()


async def retrieve_response(call: Call, response_id: str, stream: str = "false") -> Response:
    """A stored response. It cannot be streamed again."""
    if stream.lower() != "false":
        raise InvalidRequest("stream is not supported for a stored response.", "stream")
    stored = await asyncio.to_thread(_store(call).response, response_id)
    if stored is None:
        raise _not_found(response_id)
    return msgspec.json.decode(stored, type=Response)


async def delete_response(call: Call, response_id: str) -> DeletedResponse:
    """Forget a stored response. Those that continue it can no longer be continued."""
    if not await asyncio.to_thread(_store(call).delete, response_id):
        raise _not_found(response_id)
    return DeletedResponse(response_id)


def _store(call: Call) -> ResponseStore:
    return ResponseStore(call.frontend.run_dir, call.frontend.settings.limits, call.api_key)


def _save(store: ResponseStore, items: list[InputItem], response: Response) -> bool:
    turn = encode_json([*items, *response.output])
    return store.save(response.id, response.previous_response_id, turn, encode_json(response))


def _not_found(response_id: str) -> NotFound:
    return NotFound(f"Response with id '{response_id[:200]}' not found.")


def _earlier_items(response_id: str, store: ResponseStore) -> list[InputItem]:
    return [
        item for turn in store.turns(response_id) for item in msgspec.json.decode(turn, type=list[InputItem])
    ]


def _with_referenced_items(items: list[InputItem], store: ResponseStore, most_bytes: int) -> list[InputItem]:
    known: dict[str | None, InputItem] = {}
    resolved, size = [], 0
    for item in items:
        if item.kind != "item_reference":
            resolved.append(item)
            continue
        if item.id not in known and (stored := store.response(response_of_item(item.id or ""))):
            known |= {each.id: each for each in msgspec.json.decode(stored, type=_StoredOutput).output}
        if item.id not in known:
            raise InvalidRequest(
                f"Item with id '{(item.id or '')[:200]}' not found. Items are kept only with `store`.",
                "input",
            )
        resolved.append(known[item.id])
        size += len(msgspec.json.encode(known[item.id]))
        if size > most_bytes:
            raise InvalidRequest("input refers to more than --max-request-bytes of items.", "input")
    return resolved
