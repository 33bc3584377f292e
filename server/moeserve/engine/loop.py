"""The rank's one loop: plan and launch a step, then commit the one before it while the device works."""

import time
from collections.abc import Callable
from typing import NamedTuple, assert_never

from moeserve.engine.draft_lengths import DraftLengths
from moeserve.engine.interface import Copier, PendingStep, Runner, StepShape
from moeserve.engine.peers import Alone, Peers
from moeserve.engine.step_time import StepTimeEstimator
from moeserve.engine.structured_output.manager import StructuredOutputManager
from moeserve.ipc.protocol import Abort, ResetPrefixCache, StepReport, StepStats, Submit, ToRank
from moeserve.scheduler.scheduler import Scheduler, Step

HEARTBEAT_SECONDS = 0.25
BACKGROUND_POLL_SECONDS = 0.001  # for grammars and transfers
# A shorter wait for more prompts would gather few, and leave little time to launch the next step.
SHORTEST_PREFILL_DELAY_SECONDS = 0.005
PREFILL_DELAY_POLL_SECONDS = 0.001


class InFlight(NamedTuple):
    step: Step
    shape: StepShape
    pending: PendingStep
    launched_at: float


class Loop:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        grammars: StructuredOutputManager,
        peers: Peers | Alone,
        send: Callable[[int, StepReport], None],
        rank: int = 0,
        draft_budget: int = 0,
        copier: Copier | None = None,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._grammars = grammars
        self._peers = peers
        self._copier = copier
        self._send = send
        self._rank = rank
        self._draft_lengths = DraftLengths(runner.capacity, draft_budget)
        self._num_drafts = self._draft_lengths.longest(0)  # for the next step
        self._prompt_budget: int | None = None  # likewise
        self._in_flight: InFlight | None = None
        self._committed_at = 0.0
        self._reported_at = 0.0
        self._pace = StepTimeEstimator()
        self._delay_until = 0.0
        self._last_plan_empty = False

    @property
    def idle_seconds(self) -> float:
        """How long the caller may wait for a message before the next `step`."""
        scheduler = self._scheduler
        if self._delaying_prefill():
            return PREFILL_DELAY_POLL_SECONDS
        if self._in_flight or self._peers.expects_round:
            return 0
        if self._grammars.has_background_jobs or scheduler.awaits_transfers:
            return BACKGROUND_POLL_SECONDS if self._last_plan_empty else 0
        return 0 if scheduler.running or scheduler.waiting else HEARTBEAT_SECONDS

    def handle(self, message: ToRank) -> None:
        match message:
            case Submit():
                self._grammars.submit(message)
            case Abort():
                for sequence_id in message.sequence_ids:
                    self._grammars.abort(sequence_id)
            case ResetPrefixCache():
                self._scheduler.cache.reset()
            case _:
                assert_never(message)

    def step(self) -> None:
        if self._in_flight and self._in_flight.pending.ready():
            self.commit()  # there is nothing to overlap with, so its tokens go out now
        if self._grammars.has_background_jobs:
            self._grammars.poll()
        if self._delaying_prefill():
            return
        step = self._plan()
        running = len(self._scheduler.running)  # these may decode in the next step, and no others can
        shape, self._num_drafts, self._prompt_budget = self._peers.agree(
            step.plan, running, self._draft_lengths.choose(running), step.backlog
        )
        self._last_plan_empty = not (shape.max_tokens or self._in_flight)
        if not shape.max_tokens:
            self.commit()
            if self._scheduler.has_outputs or time.monotonic() >= self._reported_at + HEARTBEAT_SECONDS:
                self._report(None)
            self._runner.idle()
            return
        launched_at = time.monotonic()
        self._peers.share_plan(step.plan, shape)
        self._runner.forward(step.plan, shape)
        self.commit()
        masks = self._grammars.bitmasks(step)
        self._peers.share_masks(masks)
        self._in_flight = InFlight(step, shape, self._runner.sample(masks), launched_at)
        half = self._pace.least_seconds(step.plan.num_tokens) / 2 if step.plan.chunks else 0
        if half >= SHORTEST_PREFILL_DELAY_SECONDS:
            self._delay_until = max(launched_at, self._committed_at) + half

    def commit(self) -> None:
        """Wait for the step in flight, if there is one, and report it."""
        if self._in_flight is None:
            return
        (step, shape, pending, launched_at), self._in_flight = self._in_flight, None
        result, self._delay_until = pending.result(), 0.0
        began_at, self._committed_at = max(launched_at, self._committed_at), time.monotonic()
        self._scheduler.commit(step, result)
        self._grammars.after_commit(step, result)
        stats = self._scheduler.take_stats()
        stats.seconds = self._committed_at - began_at
        self._draft_lengths.note(step.plan, shape, result, stats.seconds)
        if step.plan.chunks and not step.plan.encodes:
            self._pace.note(step.plan.num_tokens, stats.seconds)
            if self._scheduler.host:
                self._scheduler.host.token_seconds = self._pace.token_seconds
        stats.floor_seconds, stats.expert_imbalance = result.floor_seconds, result.expert_imbalance
        stats.expert_moves = result.expert_moves
        self._report(stats)

    def _plan(self) -> Step:
        """Transfers start before the step's launch, so that they run beside it and not behind it."""
        copier, transfers = self._copier, self._scheduler.transfers
        for finished in copier.finished() if copier and transfers else ():
            transfers.finish(finished)
        step = self._scheduler.plan(self._num_drafts, self._prompt_budget)
        if copier:
            for transfer in transfers.take_planned():
                copier.start(transfer)
        return step

    def _delaying_prefill(self) -> bool:
        """Prompts that arrive in the first half of a long step share the next, and stall the decodes once."""
        return time.monotonic() < self._delay_until and not self._scheduler.prompts_fill_a_step

    def _report(self, stats: StepStats | None) -> None:
        load = self._scheduler.load()
        load.waiting += self._grammars.num_compiling
        journal = self._scheduler.cache.journal
        events = journal.take() if journal else []
        for api_index, outputs in enumerate(self._scheduler.take_outputs()):
            self._send(api_index, StepReport(self._rank, outputs, load, None if api_index else stats, events))
            self._grammars.forget_finished(outputs)
        self._reported_at = time.monotonic()
