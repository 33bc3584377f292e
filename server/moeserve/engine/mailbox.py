"""A rank's sockets, and the messages that ranks send each other."""

from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack

import msgspec
import zmq
from msgspec import Struct

from moeserve.engine.interface import StepShape, Work
from moeserve.engine.prompt_balance import Backlog
from moeserve.ipc.protocol import ToRank
from moeserve.ipc.wiring import Network, drain, open_context, open_inbox, open_outbox
from moeserve.scheduler.plan import StepPlan, TokenMasks
from moeserve.scheduler.transfers import Finished, Transfer

# A flood of requests may delay a step by only so much.
MAX_MESSAGES_A_STEP = 512


class Offer(Struct, tag=True):
    """What a scheduler would run in one round, sent to all that share its experts."""

    round: int
    tokens: int
    decode_only: bool
    running: int
    next_drafts: int = 0  # the draft length that it would choose for the step after
    work: Work | None = None  # none if it has no tokens
    backlog: Backlog = Backlog()


class Forward(Struct, tag=True):
    plan: StepPlan
    shape: StepShape


class Sample(Struct, tag=True):
    masks: TokenMasks | None


class Manifest(Struct, tag=True):
    """Where a follower's caches are."""

    sender: str
    data: bytes


class Mailbox:
    def __init__(self, address: str, network: Network | None = None) -> None:
        self.address = address
        self.requests: deque[ToRank] = deque()
        self.offers: list[Offer] = []
        self.orders: deque[Forward | Sample | Transfer] = deque()
        self.finished: list[Finished] = []
        self.manifests: dict[str, bytes] = {}
        self._network = network
        self._held = ExitStack()
        self._context = self._held.enter_context(open_context(network))
        self._inbox = open_inbox(self._context, address, network)
        self._outboxes: dict[str, zmq.Socket] = {}
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(
            ToRank | Offer | Forward | Sample | Transfer | Finished | Manifest
        )

    def fetch(self, wait_seconds: float) -> None:
        """Sort what has arrived by its kind."""
        if wait_seconds:
            self._inbox.poll(int(wait_seconds * 1000))
        for message in drain(self._inbox, self._decoder, MAX_MESSAGES_A_STEP):
            if isinstance(message, Offer):
                self.offers.append(message)
            elif isinstance(message, Forward | Sample | Transfer):
                self.orders.append(message)
            elif isinstance(message, Finished):
                self.finished.append(message)
            elif isinstance(message, Manifest):
                self.manifests[message.sender] = message.data
            else:
                self.requests.append(message)

    def send(self, addresses: Iterable[str], message: Struct) -> None:
        data = self._encoder.encode(message)
        for address in addresses:
            if address not in self._outboxes:
                self._outboxes[address] = open_outbox(self._context, address, self._network)
            self._outboxes[address].send(data)

    def close(self) -> None:
        self._held.close()
