"""No message ends a rank, and between nodes only those with the key are heard."""

import random
from contextlib import closing

import msgspec
import pytest
import zmq

from moeserve.engine.mailbox import Mailbox, Offer, Sample
from moeserve.frontend.engine_client import EngineClient
from moeserve.ipc.protocol import Abort, RankLoad, SamplingParams, StepReport, Submit, Thinking
from moeserve.ipc.wiring import Network, open_outbox
from tests.support.fake_rank import ask, fake_engine, fake_ranks
from tests.support.fake_runner import VOCAB_SIZE, FakeRunner, expected_reply

GOOD = SamplingParams(5)
OUT_OF_RANGE = [
    *({name: -1} for name in ("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "temperature")),
    *({name: 2**63} for name in ("max_tokens", "seed", "prompt_logprobs")),
    *({name: float("nan")} for name in ("temperature", "min_p", "frequency_penalty")),
    {"logit_bias": {VOCAB_SIZE: 1.0}},
    {"logit_bias": {1: float("inf")}},
    {"stop_token_ids": (1, -1)},
    {"thinking": Thinking(1, VOCAB_SIZE, True, 0)},
]


async def test_a_value_out_of_range_fails_only_its_request():
    async with fake_engine() as engine:
        bad = [([1], msgspec.structs.replace(GOOD, **fields)) for fields in OUT_OF_RANGE]
        for prompt, sampling in [*bad, ([1, VOCAB_SIZE], GOOD), ([-1], GOOD)]:
            assert "out of range" in (await ask(engine, prompt, sampling)).error, sampling
        assert (await ask(engine, [1], GOOD)).token_ids == expected_reply([1], GOOD)


async def test_stray_and_damaged_messages_are_dropped():
    encode, draw = msgspec.msgpack.encode, random.Random(0)
    stray = [Submit(900, 7, [1], GOOD), Submit(901, -1, [1], GOOD), *[Submit(902, 0, [1], GOOD)] * 3]
    messages = list(map(encode, [*stray, Abort([-1, 2**63]), Sample(None), Offer(5, 5, True, 5)]))
    messages += [b"", b"\x82\xa4type\xa5Abort\xa1x" + b"\x91" * 10**5]
    for index in range(300):
        damaged = bytearray(
            encode(Submit(2**40 + index, 0, [1, 2], SamplingParams(5, 1, top_k=3), 0, "salt"))
        )
        damaged[draw.randrange(35, len(damaged))] = draw.randrange(256)
        messages.append(bytes(damaged))
    with (
        fake_ranks([FakeRunner()]) as wiring,
        closing(EngineClient(wiring, 0)) as engine,
        zmq.Context() as context,
        open_outbox(context, wiring.ranks[0]) as to_rank,
        open_outbox(context, wiring.api[0]) as to_api,
    ):
        await engine.ready()
        to_api.send(encode(StepReport(9, [], RankLoad())))
        engine._outboxes[0], own = to_rank, engine._outboxes[0]  # one socket keeps them all in order
        for message in messages:
            to_rank.send(message)
        assert (await ask(engine, [1], GOOD)).token_ids == expected_reply([1], GOOD)
        own.close()


@pytest.mark.parametrize("stranger", ["no key", "a key of its own"])
def test_an_inbox_hears_only_those_with_the_key(stranger):
    network = Network("127.0.0.1", zmq.curve_keypair()[1])
    with closing(Mailbox("tcp://node:*", network)) as mailbox, zmq.Context() as context:
        address = mailbox._inbox.last_endpoint.decode()
        assert address.startswith("tcp://127.0.0.1:")
        with context.socket(zmq.PUSH) as other, other.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ended:
            other.linger = 0
            if stranger != "no key":  # it even knows the inbox's public key
                other.curve_publickey, other.curve_secretkey = zmq.curve_keypair()
                other.curve_serverkey = zmq.curve_public(network.secret)
            other.connect(address)
            other.send(msgspec.msgpack.encode(Abort([1])))
            assert ended.poll(30_000)
            other.disable_monitor()
        mailbox.send([address], Abort([2]))
        mailbox.fetch(30)
        assert list(mailbox.requests) == [Abort([2])]
