"""Split prefill and decode: one worker lends a prompt's pages, and another borrows them.

The borrower claims a ticket, pulls what it lacks, and releases the ticket. It trusts the pages only once
the lender has confirmed the release, which shows that they were not reused while it read them. Whatever
goes wrong, it computes the prompt itself.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from msgspec import Struct

from moeserve.ipc.protocol import HandoverOutcome, Ticket
from moeserve.scheduler.cache import CacheManager, Hit
from moeserve.scheduler.sequence import Sequence
from moeserve.scheduler.transfers import Finished, Moves, Transfers

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
RENEWAL_SECONDS = 5.0
ANSWER_SECONDS = 3.0
PULL_SECONDS = 30.0


class Claim(Struct, tag=True):
    """Also renews the lease."""

    secret: str
    claimant: str


class Release(Struct, tag=True):
    secret: str
    claimant: str


class Granted(Struct, tag=True):
    claimant: str
    traits: dict[str, str]
    key: bytes  # of the last page, so it stands for the tokens and the salt
    pages: list[int]
    snapshot: int | None
    manifest: bytes


class Released(Struct, tag=True):
    claimant: str


class Denied(Struct, tag=True):
    claimant: str
    reason: str


Question = Claim | Release
Answer = Granted | Released | Denied


class SideChannel(Protocol):
    def allows(self, host: str) -> bool: ...

    def ask(self, ticket: Ticket, question: Question) -> None:
        """Never blocks. The question may be lost."""

    def answers(self) -> list[Answer]: ...

    def hang_up(self, ticket: Ticket) -> None: ...


@dataclass(frozen=True)
class Worker:
    """This rank, as a party to handovers."""

    channel: SideChannel
    address: tuple[str, int] | None  # where it answers claims, if it lends
    traits: dict[str, str]  # what both parties must have alike, by the name that a user knows it by
    manifest: bytes
    clock: Callable[[], float] = time.monotonic


@dataclass
class Lease:
    key: bytes
    pages: list[int]
    snapshot: int | None
    expires_at: float
    claimants: set[str] = field(default_factory=set)  # one for each of a request's choices


class Lender:
    """`answer` is called from another thread, so that no claim waits for a step."""

    def __init__(self, cache: CacheManager, worker: Worker) -> None:
        self.leases: dict[str, Lease] = {}
        self._cache, self._worker = cache, worker
        self._lock = threading.Lock()

    def lend(self, sequence: Sequence) -> Ticket | None:
        """Keep the whole pages of a prompt that has just been computed."""
        cache = self._cache
        keys = sequence.keys[: (sequence.prompt_len - 1) // cache.page_size]
        length, snapshot = cache.last_snapshot(keys) if cache.needs_snapshots else (len(keys), None)
        if not (length and self._worker.address):
            return None
        lease = Lease(
            keys[length - 1], sequence.pages[:length], snapshot, self._worker.clock() + LEASE_SECONDS
        )
        cache.pages.hold(lease.pages)
        if snapshot is not None:
            cache.snapshots.hold([snapshot])
        with self._lock:
            self.leases[secret := secrets.token_urlsafe()] = lease
        return Ticket(*self._worker.address, secret)

    def answer(self, question: Question) -> Answer:
        claimant, worker = question.claimant, self._worker
        with self._lock:
            lease, now = self.leases.get(question.secret), worker.clock()
            if lease is None or lease.expires_at <= now:
                return Denied(claimant, "the ticket is unknown, used or expired")
            if isinstance(question, Claim):
                lease.claimants.add(claimant)
                lease.expires_at = now + LEASE_SECONDS
                return Granted(
                    claimant, worker.traits, lease.key, lease.pages, lease.snapshot, worker.manifest
                )
            lease.claimants.discard(claimant)
            if not lease.claimants:
                lease.expires_at = now
            return Released(claimant)

    def collect(self) -> None:
        """Take back the pages of leases that have ended."""
        with self._lock:
            now = self._worker.clock()
            ended = [secret for secret, lease in self.leases.items() if lease.expires_at <= now]
            for lease in map(self.leases.pop, ended):
                self._cache.pages.release(reversed(lease.pages))
                if lease.snapshot is not None:
                    self._cache.snapshots.release([lease.snapshot])


@dataclass(eq=False)
class Loan:
    sequence: Sequence
    ticket: Ticket
    claimant: str
    stage: Literal["claiming", "queued", "pulling", "releasing"]
    deadline: float
    renew_at: float
    grant: Granted | None = None
    then: Callable[[bool], None] | None = None


class Borrower:
    """A sequence with a ticket is paused until its claim is settled, and `resume` then queues it."""

    def __init__(
        self,
        cache: CacheManager,
        transfers: Transfers,
        worker: Worker,
        resume: Callable[[Sequence], None],
        count: Callable[[HandoverOutcome], None],
    ) -> None:
        self.loans: dict[str, Loan] = {}  # by claimant
        self._cache, self._transfers, self._worker = cache, transfers, worker
        self._resume, self._count = resume, count
        self._name = secrets.token_hex(8)

    def claim(self, sequence: Sequence, ticket: Ticket) -> None:
        if not self._worker.channel.allows(ticket.host):
            self._report(ticket, "refused", "its host is not among --kv-transfer-peers")
            self._resume(sequence)
            return
        now, claimant = self._worker.clock(), self._claimant(sequence)
        loan = Loan(sequence, ticket, claimant, "claiming", now + ANSWER_SECONDS, now + RENEWAL_SECONDS)
        self.loans[claimant] = loan
        self._worker.channel.ask(ticket, Claim(ticket.secret, claimant))

    def poll(self, renews: bool) -> None:
        channel = self._worker.channel
        for answer in channel.answers():
            if loan := self.loans.get(answer.claimant):
                self._take(loan, answer)
        now = self._worker.clock()
        for loan in list(self.loans.values()):
            if loan.stage != "queued" and loan.deadline <= now:
                self._give_up(loan, "failed", f"it timed out while {loan.stage}")
                channel.hang_up(loan.ticket)
            elif renews and loan.stage != "releasing" and loan.renew_at <= now:
                loan.renew_at = now + RENEWAL_SECONDS
                channel.ask(loan.ticket, Claim(loan.ticket.secret, loan.claimant))

    def extend(self, sequence: Sequence, hit: Hit) -> Hit:
        loan = self.loans.get(self._claimant(sequence))
        if not (loan and loan.grant):
            return hit
        keys = self._cache.usable_keys(sequence)[: len(loan.grant.pages)]
        if len(keys) <= len(hit.pages):
            return hit
        longer = self._cache.hit_through(self, keys, hit, loan.grant.pages.__getitem__, loan.grant.snapshot)
        return longer if longer.load and (longer.load.pages or longer.load.snapshots) else hit

    def fetch(self, sequence: Sequence, pages: Moves, snapshots: Moves, then: Callable[[bool], None]) -> None:
        loan = self.loans[self._claimant(sequence)]
        assert loan.grant is not None
        loan.stage, loan.deadline, loan.then = "pulling", self._worker.clock() + PULL_SECONDS, then

        def pulled(finished: Finished) -> None:
            if loan.claimant not in self.loans:
                return
            if finished.error:
                self._give_up(loan, "refused" if finished.refused else "failed", finished.error)
            else:
                self._release(loan)
                loan.stage, loan.deadline = "releasing", self._worker.clock() + ANSWER_SECONDS

        self._transfers.plan("pull", pages, snapshots, pulled, loan.grant.manifest)

    def drop(self, sequence: Sequence) -> None:
        """The sequence has no more use for its ticket, if it had one."""
        if self.loans and (loan := self.loans.pop(self._claimant(sequence), None)):
            self._release(loan)

    def _take(self, loan: Loan, answer: Answer) -> None:
        if isinstance(answer, Denied):
            self._give_up(loan, "refused" if loan.stage == "claiming" else "failed", answer.reason)
        elif isinstance(answer, Granted) and loan.stage == "claiming":
            if mismatch := self._mismatch(loan.sequence, answer):
                self._give_up(loan, "refused", mismatch)
            else:
                loan.stage, loan.grant = "queued", answer
                self._resume(loan.sequence)
        elif isinstance(answer, Released) and loan.stage == "releasing" and loan.then:
            del self.loans[loan.claimant]
            self._count("done")
            loan.then(True)

    def _mismatch(self, sequence: Sequence, grant: Granted) -> str | None:
        for name, ours in self._worker.traits.items():
            if (theirs := grant.traits.get(name)) != ours:
                return f"{name} is {theirs} there, and {ours} here"
        keys = self._cache.usable_keys(sequence)  # none if it scores its prompt, and so takes no hit
        if not sequence.scores_prompt and keys[len(grant.pages) - 1 : len(grant.pages)] != [grant.key]:
            return "the ticket is for another prompt or cache_salt"
        return None

    def _give_up(self, loan: Loan, outcome: HandoverOutcome, reason: str) -> None:
        self._report(loan.ticket, outcome, reason)
        self.drop(loan.sequence)
        if loan.stage == "claiming":
            self._resume(loan.sequence)
        elif loan.then:
            loan.then(False)

    def _release(self, loan: Loan) -> None:
        if loan.stage != "releasing":
            self._worker.channel.ask(loan.ticket, Release(loan.ticket.secret, loan.claimant))

    def _report(self, ticket: Ticket, outcome: HandoverOutcome, reason: str) -> None:
        self._count(outcome)
        logger.warning(
            "A KV transfer from %r, port %d, %s, so the prompt is computed here: %s.",
            *(ticket.host, ticket.port, "was refused" if outcome == "refused" else outcome, reason),
        )

    def _claimant(self, sequence: Sequence) -> str:
        return f"{self._name}/{sequence.id}"
