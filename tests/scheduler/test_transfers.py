"""The host tier and handovers, over fake runners that check every row and snapshot that a step reads."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from moeserve.frontend.kv_events.index import BlockIndex, BlockStored
from moeserve.ipc.protocol import ResetPrefixCache, SamplingParams
from moeserve.scheduler import handover
from moeserve.scheduler.host_tier import HostCapacity
from moeserve.scheduler.journal import Journal
from moeserve.scheduler.scheduler import Scheduler
from moeserve.scheduler.transfers import Transfers
from tests.scheduler.test_random_traffic import KINDS, POISON, check, random_request
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.fake_transfers import FakeCopier, Network, lend
from tests.support.offline import Offline

ONCE, FEW = SamplingParams(1), SamplingParams(5)
STATE = {"has_slot_state": True, "num_snapshots": 2}


@pytest.fixture(autouse=True)
def no_prefill_delay(monkeypatch):
    """It follows the real clock, and these tests count turns of the loop."""
    monkeypatch.setattr("moeserve.engine.loop.SHORTEST_PREFILL_DELAY_SECONDS", float("inf"))


def text(length, first=0):
    return [first, *(index % 251 for index in range(1, length))]


def total(engine, field):
    return sum(getattr(stats, field) for stats in engine.stats)


def outcomes(engine):
    return sum((Counter(stats.handovers) for stats in engine.stats), Counter())


def random_worker(rng, network, kind, page_size):
    runner = FakeRunner(
        page_size=page_size,
        num_pages=rng.choice([90, 120, 300]) // page_size,
        num_slots=rng.randint(1, 6),
        max_model_len=64,
        max_step_tokens=rng.choice([9, 32, 200]),
        **KINDS[kind],
    )
    runner.ready_share, runner.poison = rng.choice([0, 0, 0.5]), POISON
    caching = rng.random() < 0.85
    host = HostCapacity(rng.choice([1, 40, 900]) // page_size + 1, rng.choice([1, 30]))
    host = host if caching and rng.random() < 0.8 else None
    copier = FakeCopier(runner, host, network, rng, rng.choice([0, 2, 12]), rng.choice([0, 0.15]))
    policy = rng.choice(["fcfs", "priority"])
    return network.join(
        runner, copier, journal=Journal(page_size), prefix_caching=caching, scheduling_policy=policy
    )


def assert_events_describe_the_cache(engine):
    index, cache = BlockIndex(), engine.scheduler.cache
    for event in engine.kv_events + (cache.journal.take() if cache.journal else []):
        index.apply(0, event)
    stored = [event for event in index.everything() if isinstance(event, BlockStored)]
    told = {(event.medium, name) for event in stored for name in event.block_hashes}
    pools = zip(("GPU", "CPU"), [cache.pages, *cache.host_pools] if cache.journal else [], strict=False)
    held = [(medium, pool._item_of.keys() - pool._private.values()) for medium, pool in pools]
    assert told == {(medium, int.from_bytes(key[:8])) for medium, keys in held for key in keys}


def run_traffic(seed, kind):
    """Each worker takes requests of its own, and most of the other's tickets."""
    rng = random.Random(seed)
    network, page_size = Network(rng, rng.choice([0, 0, 0.1])), rng.choice([1, 2, 4, 8])
    engines = [random_worker(rng, network, kind, page_size) for _ in range(2)]
    requests, lent, aborted = [], [], []

    def submit(engine, prompt, sampling, **options):
        reply = engine.submit(prompt, sampling, priority=rng.randint(0, 2), **options)
        requests.append((prompt, sampling, reply))
        owners[id(reply)] = engine
        return reply

    owners = {}
    for tick in range(5000):
        while tick < 150 and rng.random() < 0.25:
            prompt, sampling = random_request(rng, requests)
            side, salt, lends = rng.randrange(2), rng.choice([None, None, "blue"]), rng.random() < 0.4
            reply = submit(engines[side], prompt, ONCE if lends else sampling, cache_salt=salt, lends=lends)
            lent += [(engines[1 - side], prompt, sampling, salt, reply)] * lends
        for entry in [entry for entry in lent if entry[-1].finish_reason and rng.random() < 0.5]:
            lent.remove(entry)
            engine, prompt, sampling, salt, reply = entry
            prompt = prompt if rng.random() < 0.9 else [3, *prompt]
            for _ in range(rng.choice([0, 1, 1, 1, 2])):
                submit(engine, prompt, sampling, cache_salt=salt, ticket=reply.ticket)
        if requests and rng.random() < 0.1:
            aborted.append(reply := rng.choice(requests[-6:])[2])
            owners[id(reply)].abort(reply)
        if rng.random() < 0.005:
            rng.choice(engines).loop.handle(ResetPrefixCache())
        network.now += rng.choice([0.1] * 20 + [handover.LEASE_SECONDS * 0.7])
        for engine in engines:
            engine.loop.step()
        if (
            tick >= 150
            and not lent
            and not any(each.busy or each.scheduler.lender.leases for each in engines)
        ):
            break
    else:
        raise AssertionError("it never came to rest")
    for engine in engines:
        engine.finish()
        assert_events_describe_the_cache(engine)
    for prompt, sampling, reply in requests:
        check(prompt, sampling, reply, any(reply is each for each in aborted), 64)
    return engines


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["plain", "draft head", "slot state", "everything"])
def test_no_page_leaks_or_is_read_before_it_is_whole(kind, seeds, monkeypatch):
    monkeypatch.setattr("moeserve.scheduler.cache.WORTH_WAITING_TOKENS", 8)
    monkeypatch.setattr("moeserve.scheduler.cache.TAIL_SHARE", 0.25)
    engines = [engine for seed in seeds for engine in run_traffic(seed, kind)]
    for field in ("host_hits", "peer_hits", "preemptions"):
        assert any(total(engine, field) for engine in engines), field
    assert set(sum(map(outcomes, engines), Counter())) == {"done", "refused", "failed"}


def unpin_transfers(monkeypatch):
    monkeypatch.setattr("moeserve.scheduler.transfers._on_device", lambda transfer: [[], []])


def ignore_failures(monkeypatch):
    finish = Transfers.finish
    monkeypatch.setattr(
        Transfers, "finish", lambda self, finished: finish(self, replace(finished, error=None))
    )


def skip_the_wait(monkeypatch):
    load = Scheduler._load

    def load_wrongly(self, sequence, *rest):
        load(self, sequence, *rest)
        sequence.loading = None

    monkeypatch.setattr(Scheduler, "_load", load_wrongly)


@pytest.mark.parametrize("plant", [unpin_transfers, ignore_failures, skip_the_wait])
def test_a_planted_fault_is_noticed(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="stale or unwritten"):
        for seed in range(100):
            run_traffic(seed, "plain")


def with_host(host, most_polls=0, **capacity):
    runner = FakeRunner(**capacity)
    copier = FakeCopier(runner, host, most_polls=most_polls)
    return copier, Offline(runner, copier=copier)


def hit(engine, prompt, **options):
    [reply] = engine.generate([prompt], FEW, **options)
    assert reply.token_ids == expected_reply(prompt, FEW)
    return reply.cached_tokens


@pytest.mark.parametrize(("state", "cached"), [({}, 192), (STATE, 176)])
def test_an_evicted_prompt_comes_back_whole_and_only_under_its_salt(state, cached):
    _, engine = with_host(HostCapacity(60, 8), num_pages=14, **state)
    for first in range(3):
        hit(engine, text(200, first), cache_salt="blue")
    assert [hit(engine, text(200), cache_salt=salt) for salt in ("red", "blue")] == [0, cached]
    assert total(engine, "host_hits") == cached


def test_a_host_smaller_than_the_device_still_adds_to_it():
    _, engine = with_host(HostCapacity(40), num_pages=80)
    for first in range(25):
        hit(engine, text(65, first))
    assert hit(engine, text(65)) == 64


def test_nothing_is_copied_while_the_device_has_room():
    copier, engine = with_host(HostCapacity(100), num_pages=200)
    for first in range(10):
        hit(engine, text(200, first))
    assert not copier.started


def test_a_load_that_costs_more_than_computing_is_not_made():
    copier, engine = with_host(HostCapacity(60, start_seconds=1e6), num_pages=14)
    for first in (0, 1, 0):
        hit(engine, text(200, first))
    assert copier.started and total(engine, "host_hits") == 0


def test_a_reset_empties_the_host_too():
    _, engine = with_host(HostCapacity(60), num_pages=14)
    hit(engine, text(200))
    hit(engine, text(200, 1))
    engine.loop.handle(ResetPrefixCache())
    assert hit(engine, text(200)) == 0


def test_others_decode_while_a_request_waits_for_its_load():
    copier, engine = with_host(HostCapacity(200), num_pages=24)
    for first in range(3):
        hit(engine, text(200, first))
    other, loading = engine.submit([1], SamplingParams(30)), engine.submit(text(200), ONCE)
    finished, copier.finished = copier.finished, list
    for _ in range(32):
        engine.loop.step()
    assert (other.finish_reason, loading.token_ids) == ("length", [])
    copier.finished = finished
    engine.finish()
    assert loading.cached_tokens == 192


def test_agents_that_need_three_times_the_device_hit_as_with_no_limit(monkeypatch):
    monkeypatch.setattr("moeserve.scheduler.cache.TAIL_SHARE", 0)  # the host keeps only whole pages

    def cached_share(engine):
        histories, cached, read = [text(256) + [agent] * 64 for agent in range(16)], 0, 0
        for _ in range(6):
            replies = engine.generate(histories, SamplingParams(8))
            cached, read = (
                cached + sum(each.cached_tokens for each in replies),
                read + sum(map(len, histories)),
            )
            histories = [old + new.token_ids + [1] * 64 for old, new in zip(histories, replies, strict=True)]
        return cached / read

    needed = (256 + 16 * 6 * 72) // 16
    unlimited = cached_share(Offline(FakeRunner(checks=False)))
    assert cached_share(Offline(FakeRunner(num_pages=needed // 3, checks=False))) < unlimited - 0.1
    assert (
        cached_share(with_host(HostCapacity(needed), 3, num_pages=needed // 3, checks=False)[1]) == unlimited
    )


@pytest.fixture
def network():
    return Network()


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("state", "cached"), [({}, 192), (STATE, 176)])
def test_a_ticket_serves_once_and_frees_its_pages(network, state, cached, caching):
    prefill, decode, late = (network.join(FakeRunner(**state), prefix_caching=caching) for _ in range(3))
    ticket = lend(prefill, text(200))
    assert [hit(engine, text(200), ticket=ticket) for engine in (decode, late)] == [cached, 0]
    assert (outcomes(decode), outcomes(late)) == ({"done": 1}, {"refused": 1})
    prefill.loop.step()
    prefill.finish()


def test_only_the_pages_that_the_decode_worker_lacks_are_pulled(network):
    runner = FakeRunner()
    prefill, decode = (
        network.join(FakeRunner()),
        network.join(runner, copier := FakeCopier(runner, None, network)),
    )
    hit(decode, text(100))
    assert hit(decode, text(200), ticket=lend(prefill, text(200))) == 192
    assert [len(transfer.pages.sources) for transfer in copier.started] == [6]


@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        ({"host": "elsewhere"}, "--kv-transfer-peers"),
        ({"secret": "guessed"}, "unknown"),
        ({"prompt": text(200, 1)}, "another prompt"),
        ({"prompt": text(100)}, "another prompt"),
        ({"cache_salt": "red"}, "cache_salt"),
        ({"traits": {"--block-size": "64"}}, "--block-size is 16 there, and 64 here"),
        ({"wait": handover.LEASE_SECONDS}, "expired"),
    ],
)
def test_a_wrong_ticket_is_refused_by_name_and_the_prompt_computed(network, forge, reason, caplog):
    prefill = network.join(FakeRunner(), traits={"--block-size": "16"})
    decode = network.join(FakeRunner(), traits=forge.get("traits"))
    ticket = replace(
        lend(prefill, text(200)), **{key: forge[key] for key in forge.keys() & {"host", "secret"}}
    )
    network.now += forge.get("wait", 0)
    assert hit(decode, forge.get("prompt", text(200)), ticket=ticket, cache_salt=forge.get("cache_salt")) == 0
    assert outcomes(decode) == {"refused": 1} and reason in caplog.text


def test_a_queued_request_keeps_its_lease_alive(network):
    prefill, decode = network.join(FakeRunner()), network.join(FakeRunner(num_slots=1))
    decode.submit([1], SamplingParams(100))
    queued = decode.submit(text(200), ONCE, ticket=lend(prefill, text(200)))
    while not queued.finish_reason:
        network.now += 1
        prefill.loop.step()
        decode.loop.step()
    assert network.now > 3 * handover.LEASE_SECONDS and queued.cached_tokens == 192


def test_workers_whose_leases_block_each_other_do_not_wait_for_ever(network):
    workers, prompts = [network.join(FakeRunner(num_pages=14)) for _ in range(2)], [text(200), text(200, 1)]
    tickets = list(map(lend, workers, prompts))
    replies = [workers[1 - side].submit(prompts[side], FEW, ticket=tickets[side]) for side in range(2)]
    while network.now < 2 * handover.LEASE_SECONDS:
        network.now += 1
        for worker in workers:
            worker.loop.step()
    assert [reply.token_ids for reply in replies] == [expected_reply(prompt, FEW) for prompt in prompts]


def test_pages_that_were_reused_during_a_pull_are_not_trusted(network):
    runner = FakeRunner()
    prefill = network.join(FakeRunner(num_pages=14))
    decode = network.join(runner, copier := FakeCopier(runner, None, network))
    reply = decode.submit(text(200), FEW, ticket=lend(prefill, text(200)))
    while not copier.started:
        decode.loop.step()
    network.now += handover.LEASE_SECONDS
    hit(prefill, text(200, 1))
    decode.finish()
    assert (reply.token_ids, reply.cached_tokens) == (expected_reply(text(200), FEW), 0)
    assert outcomes(decode) == {"failed": 1}
