"""What clients and routers see of the prefix cache, on servers with fake ranks."""

import json
from pathlib import Path

import grpc
import httpx
import msgspec
import pytest
import zmq
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from moeserve.frontend.kv_events.index import AllBlocksCleared, BlockIndex, BlockRemoved
from moeserve.ipc.kv_events import PagesCleared, PagesComputed, PagesEvicted
from tests.support.chat_model import CHATML
from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server

CASE = Path(__file__).parents[3] / "shared/cases/agents/hybrid-second-turn-misses.json"
STATE = {"has_slot_state": True, "num_snapshots": 16, "checks": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_fake_model(tmp_path_factory.mktemp("model"))
    (folder / "chatml.jinja").write_text(CHATML)
    events = {"enable_kv_cache_events": True, "topic": "kv@pod"}
    events |= {"endpoint": f"ipc://{folder}/live", "replay_endpoint": f"ipc://{folder}/replay"}
    flags = ["--chat-template", folder / "chatml.jinja", "--kv-events-config", json.dumps(events)]
    with running_server(folder, *flags, fake=STATE) as server:
        server.folder = folder
        yield server


def post(server, route, **body):
    return httpx.post(server.url + route, json={"max_tokens": 1} | body, timeout=60)


def chat(server, *turns, system=None, **body):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    body.setdefault("messages", [{"role": "system", "content": system}] * bool(system) + messages)
    usage = post(server, "/v1/chat/completions", **body).raise_for_status().json()["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def test_a_system_prompt_hits_from_the_second_request(server):
    system = "You are terse. " * 20
    assert chat(server, "Tide? " * 30, system=system)[1] == 0
    assert len(system) <= chat(server, "Wind? " * 30, system=system)[1] < len(system) + 50


@pytest.mark.parametrize("thinking", [True, False])
def test_a_second_turn_hits_though_the_template_drops_the_opened_thought(server, thinking):
    options = {"chat_template_kwargs": {"enable_thinking": thinking}}
    for length in range(80, 96):
        first = f"{thinking} {length}".ljust(length, "?")
        tokens, _ = chat(server, first, **options)
        assert chat(server, first, "Calm.", "And later?", **options)[1] >= tokens - 32


@pytest.mark.slow
@pytest.mark.skipif(not CASE.exists(), reason="needs the published template")
def test_the_second_turn_under_qwens_own_template(tmp_path):
    case = json.loads(CASE.read_text())
    template = CASE.parents[3] / case["server"]["chat_template"]
    with running_server(write_fake_model(tmp_path), "--chat-template", template, fake=STATE) as server:
        for padding in range(16):  # one of them puts the last page edge inside `<think>`
            for request in (case["earlier_request"], case["request"]):
                request["cache_salt"] = f"salt {padding}"
                request["messages"][0]["content"] += "?"
            tokens, _ = chat(server, **case["earlier_request"])
            assert chat(server, **case["request"])[1] >= tokens - 32


def test_zeromq_events_come_live_and_can_be_replayed(server):
    with zmq.Context() as context, context.socket(zmq.SUB) as live, context.socket(zmq.DEALER) as replay:
        live.subscribe("kv@")
        live.connect(f"ipc://{server.folder}/live")
        salts = []
        while not live.poll(20):  # a subscription takes a moment to reach the publisher
            salts.append(f"salt {len(salts)}")
            post(server, "/v1/completions", prompt=list(range(17)), cache_salt=salts[-1])
        frames = live.recv_multipart()
        _, events, rank = msgspec.msgpack.decode(frames[2])
        [event] = [event for event in events if event["type"] == "BlockStored"]
        assert (frames[0], rank, len(event.pop("block_hashes"))) == (b"kv@pod", 0, 1)
        assert event.pop("extra_keys") in [[[salt]] for salt in salts]
        assert event == {
            **{"type": "BlockStored", "parent_block_hash": None, "token_ids": list(range(16))},
            **{"block_size": 16, "lora_id": None, "medium": "GPU", "lora_name": None},
        }
        replay.connect(f"ipc://{server.folder}/replay")
        replay.send_multipart([b"", frames[1]])
        replayed = list(iter(replay.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
        assert replayed[0] == [b"", *frames]


def test_a_grpc_subscriber_gets_what_is_held_and_then_each_change(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = VllmEngineStub(channel)
        stub.FlushCache(common_pb2.FlushCacheRequest())
        post(server, "/v1/completions", prompt=[7] * 33)
        batches = stub.SubscribeKvEvents(
            common_pb2.SubscribeKvEventsRequest(start_sequence_number=41), timeout=60
        )
        first = next(batches)
        assert [event.WhichOneof("data") for event in first.events] == ["cleared", "stored"]
        held = first.events[1].stored.blocks
        assert [list(block.token_ids) for block in held] == [[7] * 16] * 2
        post(server, "/v1/completions", prompt=[7] * 32 + [8] * 17)
        second = next(batches)
        stored = second.events[0].stored
        assert (stored.parent_block_hash, list(stored.blocks[0].token_ids)) == (held[1].block_hash, [8] * 16)
        stub.FlushCache(common_pb2.FlushCacheRequest())
        third = next(batches)
        assert third.events[0].HasField("cleared")
        assert [batch.sequence_number for batch in (first, second, third)] == [42, 43, 44]


def test_the_server_holds_a_block_until_its_last_rank_loses_it():
    index, computed = BlockIndex(), PagesComputed([1, 2], None, [5, 6], None)
    assert [len(index.apply(rank, computed)[1]) for rank in (0, 1)] == [1, 0]
    assert index.apply(0, PagesEvicted([2], "GPU")) == ([BlockRemoved([2], "GPU")], [])
    assert index.apply(1, PagesCleared()) == ([AllBlocksCleared()], [BlockRemoved([2], "GPU")])


def test_a_server_that_is_no_worker_refuses_transfer_parameters(server):
    reply = post(server, "/v1/completions", prompt="a", kv_transfer_params={"do_remote_decode": True})
    assert reply.status_code == 400 and "--kv-transfer-config" in reply.text
    with (
        grpc.insecure_channel(server.grpc_address) as channel,
        pytest.raises(grpc.RpcError, match="JSON object"),
    ):
        next(VllmEngineStub(channel).Generate(vllm_engine_pb2.GenerateRequest(kv_transfer_params_json="[")))
