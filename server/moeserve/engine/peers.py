"""The other ranks that must take the same steps as this one."""

from collections.abc import Sequence
from typing import NamedTuple

from moeserve.engine.interface import Copier, PendingStep, Runner, StepShape, Work
from moeserve.engine.mailbox import Forward, Mailbox, Manifest, Offer, Sample
from moeserve.engine.prompt_balance import BacklogWatch, prompt_budget
from moeserve.scheduler.plan import StepPlan, TokenMasks

POLL_SECONDS = 0.25
TRANSFER_POLL_SECONDS = 0.001


class Agreement(NamedTuple):
    shape: StepShape  # no step is taken if it has no tokens
    next_drafts: int  # the draft length of the step after: the busiest rank's choice
    prompt_budget: int | None = None  # the most prompt tokens that the step after may take from a rank


class Alone:
    """A rank with no peers."""

    expects_round = False

    def agree(self, plan: StepPlan, running: int, next_drafts: int, backlog: int) -> Agreement:
        return Agreement(StepShape(plan.width, not plan.chunks, plan.num_drafts), next_drafts)

    def share_plan(self, plan: StepPlan, shape: StepShape) -> None:
        pass

    def share_masks(self, masks: TokenMasks | None) -> None:
        pass


class Peers:
    """`schedulers` share experts with this rank. `followers` are its tensor-parallel ranks.

    In a round, every scheduler sends its offer to all the others. One with work opens a round, and the
    offer wakes the rest. Rounds follow each other until one in which nobody has work; then all sleep.
    """

    def __init__(
        self, mailbox: Mailbox, schedulers: Sequence[str], followers: Sequence[str], max_delay_steps: int
    ) -> None:
        self._mailbox = mailbox
        self._schedulers = schedulers
        self._followers = followers
        self._backlog = BacklogWatch(max_delay_steps)
        self._round = 0
        self._awake = False

    @property
    def expects_round(self) -> bool:
        return self._awake or bool(self._mailbox.offers)

    def agree(self, plan: StepPlan, running: int, next_drafts: int, backlog: int) -> Agreement:
        work = Work.of(plan) if plan.num_tokens else None
        behind = self._backlog.after_step(bool(plan.chunks), backlog)
        offers = [Offer(self._round, plan.width, not plan.chunks, running, next_drafts, work, behind)]
        agreed = plan.num_drafts  # it changes only in a round, or ranks would differ
        if offers[0].tokens or self.expects_round:
            offers += self._exchange(offers[0])
            _, agreed = max((offer.running, offer.next_drafts) for offer in offers)
        max_tokens = max(offer.tokens for offer in offers)
        self._awake = max_tokens > 0
        everyones = tuple(sorted(offer.work for offer in offers if offer.work))
        shape = StepShape(max_tokens, all(offer.decode_only for offer in offers), plan.num_drafts, everyones)
        if not self._awake:
            self._backlog.sleep()
            return Agreement(shape, agreed)
        budget = prompt_budget([offer.backlog for offer in offers], sum(work.decodes for work in everyones))
        return Agreement(shape, agreed, budget)

    def share_plan(self, plan: StepPlan, shape: StepShape) -> None:
        if self._followers:
            self._mailbox.send(self._followers, Forward(plan, shape))

    def share_masks(self, masks: TokenMasks | None) -> None:
        if self._followers:
            self._mailbox.send(self._followers, Sample(masks))

    def _exchange(self, own: Offer) -> list[Offer]:
        mailbox = self._mailbox
        mailbox.send(self._schedulers, own)
        # A quick peer's offer for the next round can come before a slow one's for this.
        while len(theirs := [o for o in mailbox.offers if o.round == own.round]) < len(self._schedulers):
            mailbox.fetch(POLL_SECONDS)
        mailbox.offers = [offer for offer in mailbox.offers if offer.round != own.round]
        self._round += 1
        return theirs


class Follower:
    """A tensor-parallel rank without a scheduler: it makes the same calls as its leader."""

    def __init__(
        self, runner: Runner, mailbox: Mailbox, copier: Copier | None = None, leader: str = ""
    ) -> None:
        self._runner = runner
        self._mailbox = mailbox
        self._copier, self._leader, self._transfers = copier, leader, 0
        self._pending: PendingStep | None = None
        if copier:
            mailbox.send([leader], Manifest(mailbox.address, copier.manifest))

    def turn(self) -> None:
        self._mailbox.fetch(TRANSFER_POLL_SECONDS if self._transfers else POLL_SECONDS)
        while self._mailbox.orders:
            order = self._mailbox.orders.popleft()
            if isinstance(order, Sample):
                self._pending = self._runner.sample(order.masks)
            elif isinstance(order, Forward):
                self._runner.forward(order.plan, order.shape)
                if self._pending:
                    self._pending.result()  # so that launches stay at most one step ahead of the device
            elif self._copier:
                self._copier.start(order)
                self._transfers += 1
            self._report_transfers()
        self._report_transfers()

    def _report_transfers(self) -> None:
        for finished in self._copier.finished() if self._copier and self._transfers else ():
            self._mailbox.send([self._leader], finished)
            self._transfers -= 1
