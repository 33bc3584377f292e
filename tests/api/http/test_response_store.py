import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from moeserve.api.http.openai.response_store import ResponseStore
from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest
from tests.support.fake_rank import write_fake_model
from tests.support.scripted_api import serving
from tests.support.server import running_server

ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}
REPLY = '<think>hmm</think>Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
HI = {"role": "user", "content": "Hi"}


async def test_stored_turns_make_the_same_prompt_as_resent_ones(sdk, engine):
    engine.reply = REPLY
    request = {"model": "m", "tools": [ADD], "extra_headers": {"x-request-id": "same/id_1"}}
    first = await sdk.responses.create(**request, input=[HI], instructions="Not carried over.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
    stream = await sdk.responses.create(**request, input=[result], previous_response_id=first.id, stream=True)
    second = [event async for event in stream][-1].response
    await sdk.responses.create(**request, input=[result], previous_response_id=second.id)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    await sdk.responses.create(**request, input=[HI, *references, result, *second.output, result])
    await sdk.responses.create(**request, input=[HI, *first.output, result, *second.output, result])
    stored, referenced, resent = (each.text for each in engine.submitted[-3:])
    assert stored == referenced == resent and stored.count("<think>hmm</think>Sure.") == 2
    assert await sdk.responses.retrieve(second.id) == second
    with pytest.raises(openai.BadRequestError, match="stream"):
        await sdk.responses.retrieve(second.id, stream=True)


async def test_what_is_not_stored_or_is_deleted_cannot_be_used(sdk, server):
    unstored = await sdk.responses.create(model="m", input="Secret", store=False)
    assert not list(server.frontend.run_dir.glob("responses*"))
    deleted = await sdk.responses.create(model="m", input="Secret")
    await sdk.responses.delete(deleted.id)
    assert b"Secret" not in (server.frontend.run_dir / "responses.sqlite").read_bytes()
    for response in (unstored, deleted):
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            await sdk.responses.create(model="m", input="Hi", previous_response_id=response.id)
        with pytest.raises(openai.BadRequestError, match="not found"):
            await sdk.responses.create(model="m", input=[{"id": response.output[0].id}])
        with pytest.raises(openai.NotFoundError):
            await sdk.responses.retrieve(response.id)


async def test_one_key_cannot_reach_anothers_responses():
    async with (
        serving(api={"api_key": ["one", "two"]}) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="one") as owner,
    ):
        other = owner.with_options(api_key="two")
        response = await owner.responses.create(model="m", input="Hi")
        for attempt in (
            other.responses.retrieve(response.id),
            other.responses.delete(response.id),
            other.responses.create(model="m", input="Hi", previous_response_id=response.id),
            other.responses.create(model="m", input=[{"id": response.output[0].id}]),
        ):
            with pytest.raises(openai.APIStatusError, match="not found"):
                await attempt
        assert (await owner.responses.retrieve(response.id)).output_text == "Hello."


def test_the_least_recently_used_make_room(tmp_path):
    store = ResponseStore(tmp_path, Limits(max_stored_response_bytes=2**20), "")
    turn = bytes(100_000)
    store.save("root", None, turn, b"")
    store.save("leaf", "root", turn, b"")
    for number in range(30):
        assert store.save(str(number), None, turn, b"{}")
        assert len(store.turns("leaf")) == 2
    assert store.response("0") is None and store.response("29") == b"{}"
    assert (tmp_path / "responses.sqlite").stat().st_size < 2**20 + 2 * len(turn)
    assert not store.save("huge", None, bytes(2**21), b"") and store.response("29")


def test_a_conversation_expires_when_it_is_left_and_is_never_given_in_part(tmp_path, monkeypatch):
    store = ResponseStore(tmp_path, Limits(max_stored_response_seconds=10), "")
    for now, name, previous in [(0, "a", None), (6, "b", "a")]:
        monkeypatch.setattr("time.time", lambda now=now: now)
        store.save(name, previous, b"[]", b"{}")
    monkeypatch.setattr("time.time", lambda: 12)
    assert (store.response("a"), store.response("b")) == (None, b"{}")
    with pytest.raises(InvalidRequest, match="expired"):
        store.turns("b")


def test_writers_with_connections_of_their_own_share_it(tmp_path):
    def converse(name):
        for number in range(10):
            previous = f"{name}{number - 1}" if number else None
            assert ResponseStore(tmp_path, Limits(), "").save(
                f"{name}{number}", previous, b"%d" % number, b""
            )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(converse, "abc"))
    assert [b"".join(ResponseStore(tmp_path, Limits(), "").turns(f"{n}9")) for n in "abc"] == [
        b"0123456789"
    ] * 3


@pytest.mark.slow
def test_a_conversation_moves_between_api_processes_and_hits_the_cache(tmp_path):
    flags = ["--api-server-count", 2, "--enable-log-requests"]
    with running_server(write_fake_model(tmp_path), *flags, fake=True) as server:
        previous, known = None, 0
        while not all(re.search(rf"API process {index}.*Finished", server.log) for index in range(2)):
            body = {"input": "Go on.", "max_output_tokens": 16, "previous_response_id": previous}
            reply = httpx.post(
                f"{server.url}/v1/responses", json=body, timeout=60, verify=False
            )  # connects anew
            previous, usage = reply.raise_for_status().json()["id"], reply.json()["usage"]
            assert usage["input_tokens"] > known
            assert usage["input_tokens_details"]["cached_tokens"] > known - 16
            known = usage["input_tokens"]
