"""A rank that has a scheduler, joined to its sockets."""

from moeserve.config import Settings
from moeserve.engine.interface import Runner
from moeserve.engine.loop import Loop
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.peers import Alone, Peers
from moeserve.engine.screen import Screen
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.engine.structured_output.manager import StructuredOutputManager
from moeserve.errors import StartupError
from moeserve.ipc.protocol import RankReady, SequenceOutput, StepReport, Submit, ToRank
from moeserve.ipc.wiring import RankAddress, Wiring
from moeserve.scheduler.scheduler import Scheduler


class Leader:
    """Creating one tells every API process that this data-parallel rank is ready."""

    def __init__(
        self, runner: Runner, compiler: GrammarCompiler, mailbox: Mailbox, settings: Settings, wiring: Wiring
    ) -> None:
        rank = wiring.ranks.index(mailbox.address) // settings.parallel.tensor_parallel_size
        capacity = runner.capacity
        self.scheduler = scheduler = Scheduler(capacity, settings.scheduler, len(wiring.api))
        if scheduler.max_model_len < 2:
            raise StartupError("The cache is too small for any request: give it more memory.")
        self._mailbox, self._apis, self._rank = mailbox, wiring.api, rank
        self._screen = Screen(runner.vocab_size, len(wiring.api))
        self._loop = Loop(
            runner,
            scheduler,
            StructuredOutputManager(compiler, scheduler),
            _find_peers(mailbox, settings, wiring, rank),
            self._send,
            rank,
            settings.scheduler.draft_token_budget or capacity.draft_token_budget,
        )
        limits = (scheduler.max_model_len, scheduler.max_num_seqs, capacity.page_size, capacity.num_pages)
        mailbox.send(wiring.api, RankAddress(rank, mailbox.address))
        mailbox.send(wiring.api, RankReady(rank, runner.device_name, runner.vocab_size, *limits))

    def turn(self) -> None:
        requests = self._mailbox.requests
        self._mailbox.fetch(0 if requests else self._loop.idle_seconds)
        while requests:
            if self._screen.admits(request := requests.popleft()):
                self._handle(request)
        self._loop.step()

    def _handle(self, request: ToRank) -> None:
        if isinstance(request, Submit) and (field := self._screen.field_out_of_range(request)):
            output = SequenceOutput(request.sequence_id, [], "error", error=f"{field} is out of range")
            self._send(request.api_index, StepReport(self._rank, [output], self.scheduler.load()))
        else:
            self._loop.handle(request)

    def _send(self, api_index: int, report: StepReport) -> None:
        self._screen.note_sent(report.outputs)
        self._mailbox.send([self._apis[api_index]], report)


def _find_peers(mailbox: Mailbox, settings: Settings, wiring: Wiring, rank: int) -> Peers | Alone:
    size = settings.parallel.tensor_parallel_size
    followers = wiring.ranks[rank * size + 1 : (rank + 1) * size]
    leaders = wiring.ranks[::size] if settings.parallel.enable_expert_parallel else []
    schedulers = [address for address in leaders if address != mailbox.address]
    return Peers(mailbox, schedulers, followers) if schedulers or followers else Alone()
