"""An API process's line to the ranks. Everything here runs on the event loop, and nothing blocks it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec
import zmq
from msgspec.structs import replace

from moeserve.frontend.dp_router import DpRouter
from moeserve.ipc.images import Image, PixelLink
from moeserve.ipc.protocol import (
    Abort,
    FromRank,
    RankLoad,
    RankReady,
    ResetPrefixCache,
    SamplingParams,
    SequenceOutput,
    StepReport,
    Submit,
    Ticket,
    ToRank,
)
from moeserve.ipc.wiring import RankAddress, Wiring, drain, open_context, open_inbox, open_outbox

logger = logging.getLogger(__name__)

# After this many messages, other work gets a turn on the event loop.
MESSAGES_A_TURN = 8


class EngineError(Exception):
    """The engine has failed, or is not ready yet."""


class ApiReady(msgspec.Struct, tag=True):
    """From one API process to the others."""

    api_index: int


@dataclass(slots=True)
class OpenSequence:
    rank: int
    prompt_len: int
    on_output: Callable[[SequenceOutput], None] | None  # None once aborted, until the rank confirms


class EngineClient:
    def __init__(
        self,
        wiring: Wiring,
        api_index: int,
        on_report: Callable[[StepReport], None] | None = None,
        stall_seconds: float = 120,
    ) -> None:
        self.ranks: list[RankReady] = []  # filled once all are ready
        self.loads = [RankLoad() for _ in range(wiring.data_parallel_size)]
        self.failure: str | None = None
        self._api_index = api_index
        self._on_report = on_report
        self._stall_seconds = stall_seconds
        self._ids = count(api_index, len(wiring.api))
        self._open: dict[int, OpenSequence] = {}
        self._router = DpRouter([])
        self._pixels: defaultdict[int, PixelLink] = defaultdict(
            partial(PixelLink, len(wiring.api))
        )  # by rank
        self._announced: dict[int, RankReady] = {}
        self._heard_at: dict[int, float] = {}
        self._settled = asyncio.Event()  # ready, or failed
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(FromRank | RankAddress | ApiReady)
        self._held = ExitStack()
        context = self._held.enter_context(open_context(wiring.network))
        self._open_outbox = partial(open_outbox, context, network=wiring.network)
        self._inbox = open_inbox(context, wiring.api[api_index], wiring.network)
        self._outboxes: dict[int, zmq.Socket] = {}
        others = {index: address for index, address in enumerate(wiring.api) if index != api_index}
        self._siblings = [self._open_outbox(address) for address in others.values()]
        self._siblings_loading = set(others)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._inbox.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    @property
    def open_sequences(self) -> int:
        return len(self._open)

    @property
    def healthy(self) -> bool:
        """True while loading too: only a failure or a rank that has gone silent counts against it."""
        silent = self.ranks and time.monotonic() - min(self._heard_at.values()) > self._stall_seconds
        return self.failure is None and not silent

    async def ready(self) -> RankReady:
        """Wait for every rank, and for every API process to call this: one probe must speak for all.

        The limits returned hold on every rank.
        """
        for sibling in self._siblings:
            sibling.send(self._encoder.encode(ApiReady(self._api_index)))
        await self._settled.wait()
        self._check_usable()
        return min(self.ranks, key=lambda rank: rank.max_model_len)

    def submit(
        self,
        prompt: list[int],
        sampling: SamplingParams,
        on_output: Callable[[SequenceOutput], None],
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        shared_prefix: int = 0,
        lends: bool = False,
        ticket: Ticket | None = None,
        images: Sequence[Image] = (),
    ) -> int:
        """Start a sequence and return its id. The last call of `on_output` has a finish reason."""
        self._check_usable()
        sequence_id = next(self._ids)
        message = Submit(
            sequence_id, self._api_index, prompt, sampling, priority, cache_salt, shared_prefix, lends, ticket
        )
        message.images = [replace(image, pixels=None) for image in images]
        # Encoded first, so that a value which cannot be sent leaves nothing behind.
        data = self._encoder.encode(message)
        rank = self._router.assign(prompt, cache_salt, images)
        self._open[sequence_id] = OpenSequence(rank, len(prompt), on_output)
        if images:
            self._outboxes[rank].send_multipart([data, *self._pixels[rank].to_send(images)], copy=False)
        else:
            self._outboxes[rank].send(data)
        return sequence_id

    def abort(self, sequence_ids: Iterable[int]) -> None:
        """Their callbacks are not called again. Ids that have ended are ignored."""
        by_rank = defaultdict(list)
        for sequence_id in sequence_ids:
            sequence = self._open.get(sequence_id)
            if sequence and sequence.on_output:
                sequence.on_output = None
                by_rank[sequence.rank].append(sequence_id)
        for rank, ids in by_rank.items():
            self._send(rank, Abort(ids))

    def reset_prefix_cache(self) -> None:
        self._check_usable()
        self._router.forget_prefixes()
        for rank in self._outboxes:
            self._send(rank, ResetPrefixCache())

    def close(self) -> None:
        if not self._inbox.closed:
            self._fail("The server has shut down.")
            self._loop.remove_reader(self._inbox.fileno())
            self._held.close()

    def _check_usable(self) -> None:
        if self.failure or not self.ranks:
            raise EngineError(self.failure or "The model is still loading.")

    def _send(self, rank: int, message: ToRank) -> None:
        self._outboxes[rank].send(self._encoder.encode(message))

    def _receive(self) -> None:
        if self._inbox.closed:
            return
        messages = drain(self._inbox, self._decoder, MESSAGES_A_TURN)
        if len(messages) == MESSAGES_A_TURN:
            self._loop.call_soon(self._receive)  # ZeroMQ signals only once for all that is waiting
        for message in messages:
            if not 0 <= getattr(message, "rank", 0) < len(self.loads):
                logger.warning("Dropped a message from a rank that does not exist.")
            elif isinstance(message, StepReport):
                self._take_report(message)
            elif isinstance(message, RankAddress):
                self._outboxes[message.rank] = self._open_outbox(message.address)
            elif isinstance(message, RankReady):
                self._take_ready(message)
            elif isinstance(message, ApiReady):
                self._siblings_loading.discard(message.api_index)
                self._settle_if_ready()
            else:
                self._fail(message.reason)

    def _take_ready(self, ready: RankReady) -> None:
        self._announced[ready.rank] = ready
        self._heard_at[ready.rank] = time.monotonic()
        if len(self._announced) == len(self.loads):
            self.ranks = [self._announced[rank] for rank in range(len(self.loads))]
            cache_tokens = [(rank.num_pages + rank.num_host_pages) * rank.page_size for rank in self.ranks]
            self._router = DpRouter(cache_tokens, first_choice=self._api_index)
            self._settle_if_ready()

    def _settle_if_ready(self) -> None:
        if self.ranks and not self._siblings_loading:
            self._settled.set()

    def _take_report(self, report: StepReport) -> None:
        self._heard_at[report.rank] = time.monotonic()
        self.loads[report.rank] = report.load
        self._deliver(report.outputs)
        if self.ranks:
            self._router.observe(report.rank, report.load)
        if self._on_report:
            try:
                self._on_report(report)
            except Exception:
                logger.exception("Could not record a step")

    def _deliver(self, outputs: list[SequenceOutput]) -> None:
        for output in outputs:
            sequence = self._open.get(output.sequence_id)
            if sequence is None:
                continue
            if output.finish_reason:
                del self._open[output.sequence_id]
                self._router.release(sequence.rank, sequence.prompt_len)
            if sequence.on_output:
                try:
                    sequence.on_output(output)
                except Exception:
                    logger.exception("Aborting a sequence whose output could not be handled")
                    self.abort([output.sequence_id])

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._settled.set()
        self._deliver([SequenceOutput(sequence_id, [], "error", error=reason) for sequence_id in self._open])
