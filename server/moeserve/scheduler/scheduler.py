"""Spends each step's token budget, and turns what the runner sampled into outputs.

A step is planned while the one before it still runs, so at most two are uncommitted. The device runs
steps in order. That is why a sequence can give up its slot and pages at any moment: whatever a step in
flight still writes there is overwritten by the next owner, and its result is dropped at commit.
Transfers run beside the steps, so they hold their pages themselves.
"""

import time
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from moeserve.config.scheduler import SchedulerSettings
from moeserve.ipc.protocol import FinishReason, HandoverOutcome, RankLoad, SequenceOutput, StepStats, Submit
from moeserve.scheduler.cache import CacheManager, Hit
from moeserve.scheduler.encoder import EncoderPlanner
from moeserve.scheduler.handover import Borrower, Lender, Worker
from moeserve.scheduler.host_tier import HostCapacity, HostTier
from moeserve.scheduler.journal import Journal
from moeserve.scheduler.plan import NULL_SLOT, Admission, Capacity, Chunk, PageGrant, StepPlan, StepResult
from moeserve.scheduler.sequence import Sequence
from moeserve.scheduler.transfers import Load, Moves, Transfers

# Admission looks this far past sequences that wait for another's prefix.
MAX_DEFERRED = 32

_order = attrgetter("order")


@dataclass(slots=True)
class Step:
    """A plan, and the sequences behind its slots."""

    plan: StepPlan
    decoding: list[Sequence] = field(default_factory=list)
    prefilling: list[Sequence] = field(default_factory=list)  # one for each chunk
    backlog: int = 0  # about how many more prompt tokens a larger budget would have taken

    @property
    def sampling(self) -> list[Sequence]:
        chunks = zip(self.prefilling, self.plan.chunks, strict=True)
        return self.decoding + [sequence for sequence, chunk in chunks if chunk.samples]


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        settings: SchedulerSettings,
        api_count: int = 1,
        host: HostCapacity | None = None,
        worker: Worker | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.cache = cache = CacheManager(capacity, settings.enable_prefix_caching, journal)
        self.transfers = transfers = Transfers(cache.pages, cache.snapshots)
        self.host = HostTier(cache, transfers, host) if host else None
        self.lender = Lender(cache, worker) if worker else None
        self.borrower = Borrower(cache, transfers, worker, self.resume, self._count) if worker else None
        self._encoder = capacity.encoder and EncoderPlanner(capacity.encoder, capacity.rows_look_ahead)
        # One sequence must fit the pool alone, with its drafts: then the oldest always advances.
        pool_tokens = capacity.num_pages * capacity.page_size - 2 * capacity.max_drafts
        self.max_model_len = min(capacity.max_model_len, pool_tokens)
        self.max_num_seqs = min(capacity.num_slots, capacity.max_step_tokens)
        self.running: list[Sequence] = []  # both are sorted by `order`
        self.waiting: list[Sequence] = []
        self._step_tokens = capacity.max_step_tokens
        self._chunk_tokens = settings.long_prefill_token_threshold or capacity.max_step_tokens
        self._by_priority = settings.scheduling_policy == "priority"
        self._free_slots = list(range(self.max_num_seqs, 0, -1))
        self._sequences: dict[int, Sequence] = {}
        self._waiting_tokens = 0
        self._arrivals = count()
        self._outputs: list[list[SequenceOutput]] = [[] for _ in range(api_count)]
        self._stats = StepStats()

    def add(self, request: Submit) -> None:
        order = (request.priority if self._by_priority else 0, next(self._arrivals))
        sequence = Sequence(request, order, self.max_model_len)
        self._sequences[sequence.id] = sequence
        self._enqueue(sequence)
        if not 0 < sequence.prompt_len <= self.max_model_len - min(request.sampling.max_tokens, 1):
            problem = (
                f"a prompt of {sequence.prompt_len} tokens does not fit a context of {self.max_model_len}"
            )
            self.end(sequence.id, "error", problem)
        elif request.ticket and self.borrower:
            self._dequeue(sequence)
            sequence.paused = True
            self.borrower.claim(sequence, request.ticket)

    def end(self, sequence_id: int, reason: FinishReason, error: str | None = None) -> None:
        """End a sequence from outside. One that has already ended is left alone."""
        if sequence := self._sequences.get(sequence_id):
            self.emit(sequence.api_index, SequenceOutput(sequence_id, [], reason, error=error))
            self._retire(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Take everything from a running sequence. It may not be readmitted before the next commit."""
        self._release(sequence)
        sequence.prompt_logprobs = []
        if not sequence.paused:
            self._enqueue(sequence)
        self._stats.preemptions += 1

    def pause(self, sequence: Sequence) -> None:
        """Leave a running sequence out of later plans. Its whole prompt must already be planned."""
        sequence.paused = True

    def resume(self, sequence: Sequence) -> None:
        sequence.paused = False
        if sequence.slot == NULL_SLOT:
            self._enqueue(sequence)

    def plan(self, num_drafts: int = 0, prompt_budget: int | None = None) -> Step:
        """Decodes go first, then prompts that have begun, then new ones."""
        step = Step(StepPlan(num_drafts=num_drafts))
        if self.lender and self.lender.leases:
            self.lender.collect()
        if self.borrower and self.borrower.loans:
            # Two workers whose leases fill their caches would otherwise renew each other's for ever.
            self.borrower.poll(renews=bool(self.running))
        if self._encoder:
            self._encoder.begin_step()
        num_running = len(self.running)
        unfinished_prompts = self._plan_decodes(step)
        budget = min(self._step_tokens - step.plan.num_tokens, prompt_budget or self._step_tokens)
        for sequence in unfinished_prompts:
            if budget and not sequence.loading:
                budget -= self._plan_chunk(step, sequence, budget)
        if len(self.running) == num_running:  # a step that preempts admits nothing
            budget = self._plan_admissions(step, budget)
        step.backlog = _unplanned({*unfinished_prompts, *step.prefilling})
        if self._free_slots and not budget:  # otherwise the waiting lack more than budget
            step.backlog += self._waiting_tokens
        # A load in this plan would have overwritten these before the step restored them.
        self.cache.snapshots.release(
            each.snapshot for each in step.plan.admissions if each.snapshot is not None
        )
        if self.host:
            self.host.plan_stores()
        return step

    def commit(self, step: Step, result: StepResult) -> None:
        sampling = step.sampling
        if result.non_finite_slots:
            self._fail_non_finite(step, set(result.non_finite_slots))
        for sequence, chunk in zip(step.prefilling, step.plan.chunks, strict=True):
            self._commit_chunk(sequence, chunk, result)
        if step.plan.num_drafts and step.decoding:
            self._settle_drafts(step, result)
        self._commit_tokens(sampling, result)
        self._stats.tokens += step.plan.num_tokens

    def emit(self, api_index: int, output: SequenceOutput) -> None:
        self._outputs[api_index].append(output)

    @property
    def prompts_fill_a_step(self) -> bool:
        return _unplanned(self.running) + self._waiting_tokens >= self._step_tokens

    @property
    def awaits_transfers(self) -> bool:
        """Whether progress may depend on something other than a step or a new request."""
        lent = self.waiting and self.lender and self.lender.leases
        return bool(self.transfers or lent or (self.borrower and self.borrower.loans))

    @property
    def has_outputs(self) -> bool:
        return any(self._outputs)

    def take_outputs(self) -> list[list[SequenceOutput]]:
        """What is new for each API process."""
        outputs, self._outputs = self._outputs, [[] for _ in self._outputs]
        return outputs

    def take_stats(self) -> StepStats:
        stats, self._stats = self._stats, StepStats()
        return stats

    def load(self) -> RankLoad:
        tokens = self._waiting_tokens + sum([len(sequence.tokens) for sequence in self.running])
        usage = 1 - self.cache.pages.available / self.cache.pages.size
        running, prompt_tokens = len(self.running), _unplanned(self.running) + self._waiting_tokens
        return RankLoad(running, len(self._sequences) - running, tokens, usage, prompt_tokens)

    def _plan_decodes(self, step: Step) -> list[Sequence]:
        """Returns the running sequences that are not decoding yet."""
        plan, decoding = step.plan, step.decoding
        width = 1 + plan.num_drafts
        unfinished_prompts = []
        for sequence in self.running:  # preemption only ever shortens the part not yet visited
            planned = sequence.planned
            if planned < sequence.prefill_end:
                unfinished_prompts.append(sequence)
            # At its length limit, the step in flight may well be its last.
            elif planned + 1 < sequence.max_len and not sequence.paused:
                planned += width
                if planned <= sequence.room or self._make_room(plan, sequence, planned):
                    sequence.planned = planned
                    decoding.append(sequence)
        plan.decode_slots = [sequence.slot for sequence in decoding]
        plan.decode_lengths = [sequence.planned for sequence in decoding]
        return unfinished_prompts

    def _make_room(self, plan: StepPlan, sequence: Sequence, length: int) -> bool:
        while (grant := self.cache.grow(sequence, length)) is None:
            if self.transfers.ends_soon:
                return False  # it may free pages, and sitting out one step is cheaper than a preemption
            victim = self.running[-1]
            if victim.planned + 1 >= victim.max_len and victim.planned >= victim.prefill_end:
                return False  # it is about to finish
            self.preempt(victim)
            if victim is sequence:
                return False
        plan.grants.append(grant)
        return True

    def _plan_admissions(self, step: Step, budget: int) -> int:
        """Returns what is left of the budget."""
        deferred = 0
        while budget and self._free_slots and deferred < min(len(self.waiting), MAX_DEFERRED):
            sequence = self.waiting[deferred]
            hit = self._find(sequence)
            if hit is None:
                deferred += 1
            # A page is kept back for each running sequence, or the newcomer would soon be preempted.
            elif self.cache.admit(sequence, hit, spare_pages=len(self.running)):
                self._admit(sequence)
                if hit.load:
                    self._load(sequence, hit, hit.load)
                else:
                    budget -= self._plan_chunk(step, sequence, budget)
            else:
                break
        return budget

    def _find(self, sequence: Sequence) -> Hit | None:
        """The longest hit in any tier, and the nearest of equal ones."""
        if (own := self.cache.find(sequence)) is None:
            return None
        hits = [tier.extend(sequence, own) for tier in (self.host, self.borrower) if tier]
        return max(hits, key=lambda hit: len(hit.pages), default=own)

    def _admit(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        insort(self.running, sequence, key=_order)
        sequence.slot = self._free_slots.pop()
        sequence.prefill_end = len(sequence.tokens)
        sequence.host_tokens = sequence.peer_tokens = 0

    def _load(self, sequence: Sequence, hit: Hit, load: Load) -> None:
        """The sequence keeps its slot and pages meanwhile, but is in no step."""

        def ended(whole: bool) -> None:
            if sequence.loading is not load:  # it was aborted or preempted
                return
            sequence.loading = None
            if whole:
                self.cache.publish(sequence, sequence.planned, sequence.restores)
            else:
                self._release(sequence)
                self._enqueue(sequence)

        sequence.loading, gain = load, load.gain * self.cache.page_size
        sequence.host_tokens, sequence.peer_tokens = (gain, 0) if load.tier is self.host else (0, gain)
        pages = [page for page, found in zip(sequence.pages, hit.pages, strict=False) if found is None]
        snapshots = [sequence.restores] if load.snapshots and sequence.restores is not None else []
        load.tier.fetch(sequence, Moves(load.pages, pages), Moves(load.snapshots, snapshots), ended)

    def _enter(self, plan: StepPlan, sequence: Sequence) -> None:
        slot, cached, snapshot = sequence.slot, sequence.planned, sequence.restores
        sequence.entered, sequence.restores = True, None
        if self.borrower:
            self.borrower.drop(sequence)
        tokens, images = sequence.tokens[:], [replace(image, pixels=None) for image in sequence.images]
        plan.admissions.append(
            Admission(slot, tokens, sequence.prompt_len, cached, sequence.sampling, snapshot, images)
        )
        plan.grants.append(PageGrant(slot, 0, sequence.pages[:]))
        if sequence.admitted_at is None:
            sequence.admitted_at, sequence.cached_tokens = time.monotonic(), cached
            self._stats.prefix_queries += sequence.prompt_len
            self._stats.prefix_hits += cached - sequence.host_tokens - sequence.peer_tokens
            self._stats.host_hits += sequence.host_tokens
            self._stats.peer_hits += sequence.peer_tokens

    def _plan_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        """Returns what it takes of the budget."""
        start, share, encoding = sequence.planned, min(budget, self._chunk_tokens), 0
        end = min(sequence.prefill_end, start + share)
        if sequence.images and self._encoder:
            end, encoding = self._encoder.plan(step.plan, sequence.images, start, end, share)
            if end == start:
                return min(encoding, budget)
        if not sequence.entered:
            self._enter(step.plan, sequence)
        if sequence.snapshot_points:
            self.cache.serve_waiting(sequence, self.waiting[:MAX_DEFERRED])
        end, snapshot, point = self.cache.next_snapshot(sequence, end)
        sequence.planned = end
        samples = end == sequence.prefill_end
        step.plan.chunks.append(
            Chunk(sequence.slot, start, end - start, samples, sequence.scores_prompt, snapshot, point - start)
        )
        step.prefilling.append(sequence)
        return min(end - start + encoding, budget)

    def _fail_non_finite(self, step: Step, slots: set[int]) -> None:
        for sequence in step.decoding + step.prefilling:
            if sequence.slot in slots:
                sequence.decoding = False  # so that its release publishes nothing more
                self.cache.distrust(sequence)
                self.end(sequence.id, "error", "the model's logits were not finite")

    def _commit_chunk(self, sequence: Sequence, chunk: Chunk, result: StepResult) -> None:
        if sequence.slot != NULL_SLOT:
            self.cache.publish(sequence, chunk.start + chunk.cut, chunk.snapshot)
            self.cache.publish(sequence, chunk.start + chunk.length)
            sequence.decoding = chunk.samples
            if chunk.scores_prompt:
                sequence.prompt_logprobs += result.prompt_logprobs.get(chunk.slot, [])
        if chunk.snapshot is not None:
            self.cache.snapshots.release([chunk.snapshot])

    def _settle_drafts(self, step: Step, result: StepResult) -> None:
        """Correct the planned length, which assumed that every draft would be accepted."""
        num_drafts, stats = step.plan.num_drafts, self._stats
        accepted_by_position = [0] * num_drafts
        for sequence, token_ids in zip(step.decoding, result.token_ids, strict=False):
            if sequence.slot != NULL_SLOT:
                sequence.planned -= 1 + num_drafts - len(token_ids)
                stats.drafts += 1
                for position in range(len(token_ids) - 1):
                    accepted_by_position[position] += 1
        stats.draft_tokens = stats.drafts * num_drafts
        stats.accepted_by_position = accepted_by_position

    def _commit_tokens(self, sampling: list[Sequence], result: StepResult) -> None:
        outputs, logprobs = self._outputs, result.logprobs
        for sequence, token_ids in zip(sampling, result.token_ids, strict=True):
            if sequence.slot == NULL_SLOT:
                continue
            output = SequenceOutput(sequence.id, token_ids)
            outputs[sequence.api_index].append(output)
            if logprobs:
                output.logprobs = logprobs.get(sequence.slot)
            if not sequence.started:
                output.started = sequence.start()
                if sequence.lends and self.lender:
                    output.started.ticket = self.lender.lend(sequence)
            tokens = sequence.tokens
            if len(tokens) + len(token_ids) < sequence.max_len and sequence.stop_ids.isdisjoint(token_ids):
                tokens += token_ids
            else:
                _cut_at_end(output, sequence)
                tokens += output.token_ids
                self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        if sequence.slot != NULL_SLOT:
            self._release(sequence)
        elif not sequence.paused:
            self._dequeue(sequence)
        if self.borrower:
            self.borrower.drop(sequence)
        sequence.paused = False

    def _release(self, sequence: Sequence) -> None:
        """The one way out of a slot: for a finish, an abort, an error or a preemption."""
        if sequence.decoding:
            self.cache.publish_last(sequence)
        self.cache.release(sequence)
        del self.running[bisect_left(self.running, sequence.order, key=_order)]
        self._free_slots.append(sequence.slot)
        if self.borrower:
            self.borrower.drop(sequence)
        sequence.slot, sequence.decoding, sequence.entered, sequence.loading = NULL_SLOT, False, False, None

    def _count(self, outcome: HandoverOutcome) -> None:
        self._stats.handovers[outcome] = self._stats.handovers.get(outcome, 0) + 1

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_order)
        self._waiting_tokens += len(sequence.tokens)

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.order, key=_order)]
        self._waiting_tokens -= len(sequence.tokens)


def _unplanned(sequences: Iterable[Sequence]) -> int:
    return sum([each.prefill_end - each.planned for each in sequences if each.planned < each.prefill_end])


def _cut_at_end(output: SequenceOutput, sequence: Sequence) -> None:
    """Drop whatever follows a stop token or the length limit."""
    token_ids = output.token_ids[: sequence.max_len - len(sequence.tokens)]
    stop = next((index for index, token in enumerate(token_ids) if token in sequence.stop_ids), None)
    output.finish_reason = "length" if stop is None else "stop"
    output.token_ids = token_ids if stop is None else token_ids[: stop + 1]
    if output.logprobs is not None:
        output.logprobs = output.logprobs[: len(output.token_ids)]
