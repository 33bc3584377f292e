"""A tensor-parallel group's first rank: it has the scheduler, and talks to the API processes."""

import logging

from moeserve.config import Settings
from moeserve.engine.interface import Copier, Runner
from moeserve.engine.kv_transfer.group import GroupCopier
from moeserve.engine.kv_transfer.side_channel import ZmqSideChannel, resolve
from moeserve.engine.loop import Loop
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.peers import Alone, Peers
from moeserve.engine.screen import Screen
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.engine.structured_output.manager import StructuredOutputManager
from moeserve.errors import StartupError
from moeserve.ipc.images import PixelLink
from moeserve.ipc.protocol import RankReady, SequenceOutput, StepReport, Submit, ToRank
from moeserve.ipc.wiring import RankAddress, Wiring
from moeserve.scheduler.handover import Worker
from moeserve.scheduler.journal import Journal
from moeserve.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Leader:
    """Creating one tells every API process that this data-parallel rank is ready."""

    def __init__(
        self,
        runner: Runner,
        compiler: GrammarCompiler,
        mailbox: Mailbox,
        settings: Settings,
        wiring: Wiring,
        copier: Copier | None = None,
    ) -> None:
        size = settings.parallel.tensor_parallel_size
        rank = wiring.ranks.index(mailbox.address) // size
        followers = wiring.ranks[rank * size + 1 : (rank + 1) * size]
        capacity = runner.capacity
        copier = copier and GroupCopier(copier, mailbox, followers)
        self._channel: ZmqSideChannel | None = None
        worker = self._join_workers(settings, copier, rank) if copier else None
        rank = settings.parallel.api_ranks.index(rank)  # as its API knows it
        self.scheduler = scheduler = Scheduler(
            capacity,
            settings.scheduler,
            len(wiring.api),
            copier.host if copier else None,
            worker,
            Journal(capacity.page_size) if settings.kv.events else None,
        )
        if self._channel and scheduler.lender and worker and worker.address:
            self._channel.serve(scheduler.lender.answer)
        if scheduler.max_model_len < 2:
            raise StartupError("The cache is too small for any request: give it more memory.")
        self._mailbox, self._apis, self._rank = mailbox, wiring.api, rank
        images = capacity.encoder.format if capacity.encoder else None
        self._screen = Screen(runner.vocab_size, len(wiring.api), images)
        self._pixels = [PixelLink(len(wiring.api)) for _ in wiring.api]
        self._loop = Loop(
            runner,
            scheduler,
            StructuredOutputManager(compiler, scheduler, settings.scheduler.scheduling_policy == "priority"),
            _find_peers(mailbox, settings, wiring, followers),
            self._send,
            rank,
            settings.scheduler.draft_token_budget or capacity.draft_token_budget,
            copier,
        )
        limits = (scheduler.max_model_len, scheduler.max_num_seqs, capacity.page_size, capacity.num_pages)
        mailbox.send(wiring.api, RankAddress(rank, mailbox.address))
        host_pages = copier.host.num_pages if copier and copier.host else 0
        ready = RankReady(
            rank,
            runner.device_name,
            runner.vocab_size,
            *limits,
            capacity.num_snapshots > 0,
            images,
            host_pages,
        )
        mailbox.send(wiring.api, ready)

    def turn(self) -> None:
        requests = self._mailbox.requests
        self._mailbox.fetch(0 if requests else self._loop.idle_seconds)
        while requests:
            if self._screen.admits(request := requests.popleft()):
                self._handle(request)
        self._loop.step()

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _join_workers(self, settings: Settings, copier: Copier, rank: int) -> Worker | None:
        kv = settings.kv
        if not kv.nixl:
            return None
        self._channel = channel = ZmqSideChannel(resolve(kv.kv_transfer_host), kv.kv_transfer_peers)
        port = kv.kv_transfer_port and kv.kv_transfer_port + rank
        address = None if kv.nixl.kv_role == "kv_consumer" else channel.listen(port)
        if rank == 0:
            others = ", ".join(kv.kv_transfer_peers)
            logger.info(
                "KV transfers are allowed with workers on this host%s.",
                f" and at {others} (--kv-transfer-peers)"
                if others
                else " only: name others with --kv-transfer-peers",
            )
        return Worker(channel, address, copier.traits, copier.manifest)

    def _handle(self, request: ToRank) -> None:
        if isinstance(request, Submit) and request.images:
            request.images = self._pixels[request.api_index].received(request.images)
        if isinstance(request, Submit) and (field := self._screen.field_out_of_range(request)):
            output = SequenceOutput(request.sequence_id, [], "error", error=f"{field} is out of range")
            self._send(request.api_index, StepReport(self._rank, [output], self.scheduler.load()))
        else:
            self._loop.handle(request)

    def _send(self, api_index: int, report: StepReport) -> None:
        self._screen.note_sent(report.outputs)
        self._mailbox.send([self._apis[api_index]], report)


def _find_peers(mailbox: Mailbox, settings: Settings, wiring: Wiring, followers: list[str]) -> Peers | Alone:
    size = settings.parallel.tensor_parallel_size
    leaders = wiring.ranks[::size] if settings.parallel.enable_expert_parallel else []
    schedulers = [address for address in leaders if address != mailbox.address]
    if not (schedulers or followers):
        return Alone()
    return Peers(mailbox, schedulers, followers, settings.scheduler.max_prefill_delay_steps)
