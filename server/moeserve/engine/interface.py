"""What the loop needs of a runner and a copier. Tests put fakes behind them."""

from typing import Protocol

from msgspec import Struct

from moeserve.scheduler.host_tier import HostCapacity
from moeserve.scheduler.plan import Capacity, StepPlan, StepResult, TokenMasks
from moeserve.scheduler.transfers import Finished, Transfer


class Work(Struct, frozen=True, array_like=True, order=True):
    """As much of a plan as decides which graph holds it."""

    decodes: int
    chunks: tuple[tuple[int, int], ...]  # each one's start and length

    @classmethod
    def of(cls, plan: StepPlan) -> "Work":
        return cls(len(plan.decode_slots), tuple((chunk.start, chunk.length) for chunk in plan.chunks))

    @property
    def chunk_tokens(self) -> int:
        return sum(length for _, length in self.chunks)


class StepShape(Struct, frozen=True):
    """What ranks that share experts agree on before a step."""

    max_tokens: int  # on the busiest rank
    decode_only: bool  # on every rank
    num_drafts: int  # the same on every rank that decodes
    work: tuple[Work, ...] = ()  # of each rank that has any, so that all choose the same graph


class PendingStep(Protocol):
    def ready(self) -> bool:
        """Whether `result` would return at once."""

    def result(self) -> StepResult:
        """Wait for the device."""


class Runner(Protocol):
    capacity: Capacity
    vocab_size: int
    device_name: str

    def forward(self, plan: StepPlan, shape: StepShape) -> None:
        """Launch the model without waiting for it. An empty plan still joins every collective."""

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        """Launch sampling and drafting for the last `forward`."""

    def idle(self) -> None:
        """Called again and again while there is no step to run."""


class Copier(Protocol):
    """Runs transfers beside the steps. No call waits for one."""

    host: HostCapacity | None
    manifest: bytes  # tells a decode worker where the caches are
    traits: dict[str, str]

    def start(self, transfer: Transfer) -> None: ...

    def finished(self) -> list[Finished]:
        """Those that have ended since the last call, and touch no page any more."""
