"""What a decode step costs a rank's host outside the runner: sockets, planning, committing and reporting.

python benchmarks/scheduler_step.py
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import zmq
from tokenizers import Tokenizer, models

from moeserve.config import Settings
from moeserve.engine.interface import StepShape
from moeserve.engine.leader import Leader
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.ipc.protocol import SamplingParams, Submit
from moeserve.ipc.wiring import local_wiring, open_inbox
from moeserve.scheduler.plan import Capacity, StepPlan, StepResult, TokenMasks

PROMPT_TOKENS = 1024
STEPS = 256


class InstantRunner:
    """It is its own pending step, and looks busy so that the loop overlaps as it does on a GPU."""

    capacity = Capacity(
        page_size=16, num_pages=2**17, num_slots=1024, max_model_len=4096, max_step_tokens=2**20
    )
    vocab_size = 2048
    device_name = "none"

    def __init__(self) -> None:
        self._counts: list[int] = []

    def forward(self, plan: StepPlan, shape: StepShape) -> None:
        self._counts.append(len(plan.sampling_slots))

    def sample(self, masks: TokenMasks | None) -> "InstantRunner":
        return self

    def idle(self) -> None:
        pass

    def ready(self) -> bool:
        return False

    def result(self) -> StepResult:
        return StepResult([[1]] * self._counts.pop(0))


def measure(batch: int, folder: Path) -> float:
    """Seconds of this thread's CPU time for a step."""
    wiring = local_wiring(Settings(), folder)
    compiler = GrammarCompiler(folder / "tokenizer.json", InstantRunner.vocab_size)
    with (
        zmq.Context() as context,
        open_inbox(context, wiring.api[0]),
        closing(Mailbox(wiring.ranks[0])) as mailbox,
    ):
        leader = Leader(InstantRunner(), compiler, mailbox, Settings(), wiring)
        sampling = SamplingParams(2 * STEPS, stop_token_ids=(0,))
        mailbox.requests += [Submit(n, 0, [n] * (PROMPT_TOKENS + n % 16), sampling) for n in range(batch)]
        for _ in range(3):
            leader.turn()
        began = time.thread_time()
        for _ in range(STEPS):
            leader.turn()
        return (time.thread_time() - began) / STEPS


def main() -> None:
    for batch in (1, 8, 32, 256, 1000):
        with tempfile.TemporaryDirectory() as folder:
            Tokenizer(models.BPE()).save(f"{folder}/tokenizer.json")
            print(f"{batch:5} decodes: {1000 * measure(batch, Path(folder)):.3f} ms a step")


if __name__ == "__main__":
    main()
