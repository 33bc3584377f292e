"""Follows the sequences that a grammar or a thinking budget constrains, from arrival to finish.

A bitmask is normally computed while the forward pass that needs it runs. A sequence with slow bitmasks is
paused after each token instead, and rejoins the batch when the next is ready, so it delays nobody else.

A fixed number of places bounds the memory. A sequence waits for a place before it compiles a small matcher.
If it outgrows that, it frees it and waits for one of the few places for a large matcher.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.engine.structured_output.matcher import Bitmask, GrammarError, GrammarMatcher, Outgrown
from moeserve.engine.structured_output.places import Places
from moeserve.engine.structured_output.workers import MaskJob, MaskWorkers
from moeserve.ipc.protocol import SequenceOutput, Submit
from moeserve.scheduler.plan import NULL_SLOT, StepResult, TokenMasks
from moeserve.scheduler.scheduler import Scheduler, Step
from moeserve.scheduler.sequence import Sequence

# A bitmask that takes more CPU time than this no longer hides behind a forward pass.
SLOW_SECONDS = 0.01
_FIRST_BACKOFF = 8
_MATCHERS_PER_SLOT = 2  # small ones: one that runs, and one that is ready to follow it
LARGE_MATCHERS = 8


class _Constrained:
    """At most one of its jobs runs at a time, and only jobs touch its matcher."""

    def __init__(self, request: Submit, compiler: GrammarCompiler, pool: ThreadPoolExecutor) -> None:
        self.request = request
        self.drafts: list[int] = []
        self.paused_steps = 0  # how many more of its steps are each followed by a pause
        self._compiler, self._pool = compiler, pool
        self._matcher: GrammarMatcher | None = None
        self._known = len(request.prompt)  # the sequence's length when `job` was made
        self._reply: list[int] = []
        self._read = 0  # how much of the reply the matcher has seen
        self._small = True
        self._backoff = _FIRST_BACKOFF
        self.job = MaskJob(partial(self._bitmasks, []), request.sampling.grammar)

    def start(self) -> None:
        self._pool.submit(self.job.run)

    def enlarge(self) -> None:
        """Drop the small matcher. `start` then makes a large one, which reads the reply from its start."""
        self._matcher, self._read, self._small = None, 0, False
        self.job = MaskJob(partial(self._bitmasks, self.drafts), self.job.grammar)

    def renew_job(self, sequence: Sequence, drafts: list[int]) -> bool:
        """False if the present job already serves the sequence's next token."""
        if self._known == len(sequence.tokens) and not self.job.future.cancelled():
            return False
        self._reply += sequence.tokens[self._known :]
        self._known = len(sequence.tokens)
        self.job = MaskJob(partial(self._bitmasks, drafts), self.job.grammar)
        return True

    def run_in_background(self, sequence: Sequence) -> None:
        if self.renew_job(sequence, self.drafts):
            self.start()

    def back_off(self) -> None:
        """Exponential back-off: each step that it delays doubles how long it runs in the background."""
        if not self.paused_steps:
            self._backoff *= 2
        self.paused_steps = self._backoff

    def _bitmasks(self, drafts: list[int]) -> list[Bitmask | None]:
        self._matcher = self._matcher or self._compiler.compile(self.request.sampling, self._small)
        tokens, self._read = self._reply[self._read :], len(self._reply)
        self._matcher.advance(tokens)
        return self._matcher.bitmasks(drafts)

    @property
    def has_outgrown(self) -> bool:
        return isinstance(self.job.future.exception(), Outgrown)

    @property
    def was_slow(self) -> bool:
        """The first job also compiles, which says nothing of the later ones."""
        return self.job.cpu_seconds > SLOW_SECONDS and self._known > len(self.request.prompt)


class StructuredOutputManager:
    def __init__(self, compiler: GrammarCompiler, scheduler: Scheduler, by_priority: bool = False) -> None:
        self._compiler = compiler
        self._scheduler = scheduler
        self._workers = MaskWorkers()
        self._by_priority = by_priority
        self._small_places = Places(_MATCHERS_PER_SLOT * scheduler.max_num_seqs)
        self._large_places = Places(LARGE_MATCHERS)
        self._unplaced: dict[int, tuple[_Constrained, Sequence | None]] = {}  # with its sequence, if active
        self._compiling: dict[int, _Constrained] = {}
        self._active: dict[int, _Constrained] = {}  # those that the scheduler knows
        self._paused: dict[int, Sequence] = {}  # active, and in no step in flight

    @property
    def num_compiling(self) -> int:
        return len(self._compiling) + len(self._unplaced)

    @property
    def has_background_jobs(self) -> bool:
        return bool(self._compiling or self._paused or self._unplaced)

    def submit(self, request: Submit) -> None:
        """Pass a request to the scheduler: at once, or when its first bitmask is ready."""
        grammar, thinking = request.sampling.grammar, request.sampling.thinking
        if grammar is None and (thinking is None or thinking.budget is None):
            self._scheduler.add(request)
        else:
            pool = self._workers.background_pool(grammar)
            self._wait_for(self._small_places, _Constrained(request, self._compiler, pool), None)
            self._fill_places()

    def abort(self, sequence_id: int) -> None:
        entry, _ = self._unplaced.pop(sequence_id, (self._compiling.pop(sequence_id, None), None))
        if entry and sequence_id not in self._active:
            self._active[sequence_id] = entry
            self._scheduler.add(entry.request)  # so that every abort is confirmed in the same way
        self._forget(sequence_id)
        self._scheduler.end(sequence_id, "abort")

    def poll(self) -> None:
        """Hand the scheduler the sequences whose background jobs are done."""
        for sequence_id in [key for key, entry in self._compiling.items() if entry.job.future.done()]:
            if (entry := self._compiling.pop(sequence_id)).has_outgrown:
                self._enlarge(entry, None)
            else:
                self._active[sequence_id] = entry
                self._scheduler.add(entry.request)
                self._end_if_failed(entry)
        for sequence_id in [key for key in self._paused if self._active[key].job.future.done()]:
            entry, sequence = self._active[sequence_id], self._paused.pop(sequence_id)
            if entry.has_outgrown:
                self._enlarge(entry, sequence)
            else:
                self._scheduler.resume(sequence)
                self._end_if_failed(entry)
        self._fill_places()

    def bitmasks(self, step: Step) -> TokenMasks | None:
        """A launched step's masks. The step before it must have been committed."""
        if not self._active:
            return None
        wanted, jobs, row = [], [], 0
        for index, sequence in enumerate(step.sampling):
            num_drafts = step.plan.num_drafts if index < len(step.decoding) else 0
            if (entry := self._active.get(sequence.id)) and sequence.slot != NULL_SLOT:
                wanted.append((sequence, entry, range(row, row + 1 + num_drafts)))
                if entry.renew_job(sequence, entry.drafts[:num_drafts]):
                    jobs.append(entry.job)
            row += 1 + num_drafts
        self._workers.run_for_step(jobs)
        masks = {
            row: mask.data
            for sequence, entry, rows in wanted
            for row, mask in zip(rows, self._collect(sequence, entry), strict=False)
            if mask is not None
        }
        return TokenMasks(list(masks), b"".join(masks.values())) if masks else None

    def after_commit(self, step: Step, result: StepResult) -> None:
        if not self._active:
            return
        for index, sequence in enumerate(step.sampling):
            if entry := self._active.get(sequence.id):
                entry.drafts = result.next_drafts[index] if result.next_drafts else []
                if sequence.paused:
                    self._paused[sequence.id] = sequence
                    entry.run_in_background(sequence)

    def forget_finished(self, outputs: list[SequenceOutput]) -> None:
        if not self._active:
            return
        for output in outputs:
            if output.finish_reason:
                self._forget(output.sequence_id)

    def _forget(self, sequence_id: int) -> None:
        self._paused.pop(sequence_id, None)
        self._unplaced.pop(sequence_id, None)
        if entry := self._active.pop(sequence_id, None):
            entry.job.future.cancel()
            self._small_places.leave(sequence_id, entry.job.future)
            self._large_places.leave(sequence_id, entry.job.future)

    def _wait_for(self, places: Places, entry: _Constrained, sequence: Sequence | None) -> None:
        request = entry.request
        self._unplaced[request.sequence_id] = entry, sequence
        places.join(request.sequence_id, request.priority if self._by_priority else 0)

    def _fill_places(self) -> None:
        for sequence_id in (*self._small_places.admit(), *self._large_places.admit()):
            entry, sequence = self._unplaced.pop(sequence_id)
            if sequence is None:
                self._compiling[sequence_id] = entry
            else:
                self._paused[sequence_id] = sequence
            entry.start()

    def _enlarge(self, entry: _Constrained, sequence: Sequence | None) -> None:
        self._small_places.leave(entry.request.sequence_id, entry.job.future)
        entry.enlarge()
        self._wait_for(self._large_places, entry, sequence)
        if sequence and sequence.slot != NULL_SLOT:  # the holders of the places may need its slot to finish
            self._scheduler.preempt(sequence)

    def _collect(self, sequence: Sequence, entry: _Constrained) -> list[Bitmask | None]:
        future = entry.job.future
        if not future.done() or future.cancelled() or entry.has_outgrown:
            # The step will sample for it without a mask, and only a preemption takes that back.
            entry.back_off()
            self._scheduler.pause(sequence)
            self._scheduler.preempt(sequence)
            return []
        if self._end_if_failed(entry):
            return []
        if entry.was_slow:
            entry.back_off()
        if entry.paused_steps:
            entry.paused_steps -= 1
            self._scheduler.pause(sequence)
        return future.result()

    def _end_if_failed(self, entry: _Constrained) -> bool:
        error, sequence_id = entry.job.future.exception(), entry.request.sequence_id
        if isinstance(error, GrammarError):
            self._scheduler.end(sequence_id, "invalid", str(error))
        elif error is not None:
            self._scheduler.end(sequence_id, "error", f"The grammar engine failed: {error}")
        return error is not None
