"""A copier and a side channel for fake runners. Their transfers end late, fail, or lose their answers."""

import random

import msgspec

from moeserve.ipc.protocol import SamplingParams
from moeserve.scheduler.handover import Answer, Worker
from moeserve.scheduler.transfers import Finished
from tests.support.offline import Offline


class FakeCopier:
    """Targets hold rubbish until a transfer ends, and its sources are read only then."""

    traits = {}

    def __init__(self, runner, host=None, network=None, rng=None, most_polls=0, failure_rate=0.0):
        self.host, self.manifest = host, b""
        self.started = []
        self._device, self._memory = (runner.rows, runner.snapshots), ({}, {})
        self._offsets, self._network = range(runner.capacity.page_size), network
        self._rng, self._most_polls, self._failure_rate = rng or random.Random(0), most_polls, failure_rate
        self._polls_left = {}

    def start(self, transfer):
        self.started.append(transfer)
        self._polls_left[transfer.id] = self._rng.randint(0, self._most_polls), transfer
        self._write(transfer, ({}, {}))

    def finished(self):
        ended = []
        for polls, transfer in list(self._polls_left.values()):
            if polls:
                self._polls_left[transfer.id] = polls - 1, transfer
                continue
            del self._polls_left[transfer.id]
            fails = self._rng.random() < self._failure_rate
            self._write(transfer, ({}, {}) if fails else self._source(transfer))
            ended.append(Finished(transfer.id, "planted" if fails else None))
        return ended

    def _source(self, transfer):
        if transfer.kind == "pull":
            runner = self._network.runners[int(transfer.manifest)]
            return runner.rows, runner.snapshots
        return self._device if transfer.kind == "store" else self._memory

    def _write(self, transfer, source):
        rows, snapshots = self._memory if transfer.kind == "store" else self._device
        for read, written in zip(transfer.pages.sources, transfer.pages.targets, strict=True):
            rows.update({(written, row): source[0].get((read, row), "torn") for row in self._offsets})
        for read, written in zip(transfer.snapshots.sources, transfer.snapshots.targets, strict=True):
            snapshots[written] = source[1].get(read, "torn")


class Network:
    """Workers in one process, under one clock. A worker's port is its place in `engines`."""

    def __init__(self, rng=None, loss=0.0):
        self.now, self.engines, self.runners = 0.0, [], []
        self.rng, self.loss = rng or random.Random(0), loss

    def join(self, runner, copier=None, traits=None, **options):
        port = len(self.engines)
        copier = copier or FakeCopier(runner, network=self)
        manifest = msgspec.msgpack.encode([copier.manifest]) if copier.manifest else str(port).encode()
        worker = Worker(Channel(self), ("here", port), traits or copier.traits, manifest, lambda: self.now)
        self.runners.append(runner)
        self.engines.append(Offline(runner, copier=copier, worker=worker, **options))
        return self.engines[-1]


def lend(prefill, prompt):
    reply = prefill.submit(prompt, SamplingParams(1), lends=True)
    while not reply.finish_reason:
        prefill.loop.step()
    return reply.ticket


class Channel:
    def __init__(self, network):
        self._network, self._answers = network, []

    def allows(self, host):
        return host == "here"

    def ask(self, ticket, question):
        network = self._network
        if ticket.port < len(network.engines) and network.rng.random() >= network.loss:
            answer = network.engines[ticket.port].scheduler.lender.answer(question)
            if network.rng.random() >= network.loss:
                self._answers.append(msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=Answer))

    def answers(self):
        answers, self._answers = self._answers, []
        return answers

    def hang_up(self, ticket):
        pass
