"""Simulates DeepSeek-V3 at -dp 8 -ep, with and without scheduling the ranks' prompts together.

The router, the schedulers and the budgets are the server's own. The time of a step is a model.

python -m benchmarks.prompt_balance
"""

import random
from dataclasses import dataclass
from math import inf, log
from statistics import mean, quantiles
from typing import NamedTuple

from moeserve.config.scheduler import SchedulerSettings
from moeserve.engine.prompt_balance import BacklogWatch, prompt_budget
from moeserve.frontend.dp_router import DpRouter
from moeserve.ipc.protocol import SamplingParams, Submit
from moeserve.scheduler.plan import Capacity, StepPlan, StepResult
from moeserve.scheduler.scheduler import Scheduler

RANKS = 8
CAPACITY = Capacity(page_size=64, num_pages=2**14, num_slots=256, max_model_len=2**17, max_step_tokens=8192)


class Traffic(NamedTuple):
    """Either a fixed number of clients, or Poisson arrivals. Lengths are log-normal about these means."""

    clients: int = 0
    requests_a_second: float = 0
    prompt_tokens: int = 2000
    reply_tokens: int = 400
    requests: int = 1500


class Outcome(NamedTuple):
    tokens_a_second: float
    median_first_token: float
    p99_first_token: float
    between_tokens: float


@dataclass
class Request:
    rank: int
    prompt_tokens: int
    sent: float
    first_token: float = 0
    last_token: float = 0
    tokens: int = 0


def step_seconds(plans: list[StepPlan]) -> float:
    """Attention waits for the busiest rank, while the experts' work spreads over all."""
    prompts = [sum(chunk.length for chunk in plan.chunks) for plan in plans]
    decodes = max(len(plan.decode_slots) for plan in plans)
    return 25e-3 + 120e-6 * decodes + 70e-6 * max(prompts) + 60e-6 * sum(prompts) / len(prompts)


class Simulation:
    def __init__(self, traffic: Traffic, max_delay_steps: int) -> None:
        self._traffic, self._random = traffic, random.Random(0)
        self._router = DpRouter([0] * RANKS)
        settings = SchedulerSettings(enable_prefix_caching=False)
        self._schedulers = [Scheduler(CAPACITY, settings) for _ in range(RANKS)]
        self._watches = [BacklogWatch(max_delay_steps) for _ in range(RANKS)]
        self._budget: int | None = None
        self._requests: list[Request] = []
        self._done: list[Request] = []
        self._now = 0.0

    def run(self) -> Outcome:
        """The first third of the requests to finish are a warm-up."""
        traffic = self._traffic
        for _ in range(traffic.clients):
            self._send(0)
        arrival = inf if traffic.clients else 0
        while len(self._done) < traffic.requests:
            if len(self._done) == len(self._requests):
                self._now = max(self._now, arrival)
            while arrival <= self._now:
                self._send(arrival)
                arrival += self._random.expovariate(traffic.requests_a_second)
            self._step()
        done = self._done[traffic.requests // 3 :]
        waits = quantiles((each.first_token - each.sent for each in done), n=100)
        rate = sum(each.tokens for each in done[1:]) / (done[-1].last_token - done[0].last_token)
        gaps = mean((each.last_token - each.first_token) / (each.tokens - 1) for each in done)
        return Outcome(rate, waits[49], waits[98], gaps)

    def _length(self, average: int, spread: float) -> int:
        return 2 + int(self._random.lognormvariate(log(average) - spread**2 / 2, spread))

    def _send(self, at: float) -> None:
        prompt = [0] * min(self._length(self._traffic.prompt_tokens, 0.8), CAPACITY.max_model_len // 2)
        sampling = SamplingParams(self._length(self._traffic.reply_tokens, 0.5))
        rank = self._router.assign(prompt, None)
        self._schedulers[rank].add(Submit(len(self._requests), 0, prompt, sampling))
        self._requests.append(Request(rank, len(prompt), at))

    def _step(self) -> None:
        steps = [scheduler.plan(0, self._budget) for scheduler in self._schedulers]
        backlogs = [
            watch.after_step(bool(step.plan.chunks), step.backlog)
            for watch, step in zip(self._watches, steps, strict=True)
        ]
        self._budget = prompt_budget(backlogs, sum(len(step.decoding) for step in steps))
        self._now += step_seconds([step.plan for step in steps])
        finished = len(self._done)
        for rank, (scheduler, step) in enumerate(zip(self._schedulers, steps, strict=True)):
            scheduler.commit(step, StepResult([[1]] * len(step.sampling)))
            for output in scheduler.take_outputs()[0]:
                request = self._requests[output.sequence_id]
                request.first_token, request.last_token = request.first_token or self._now, self._now
                request.tokens += 1
                if output.finish_reason:
                    self._router.release(rank, request.prompt_tokens)
                    self._done.append(request)
            self._router.observe(rank, scheduler.load())
        if len(self._done) == len(self._requests):
            self._budget = None
            for watch in self._watches:
                watch.sleep()
        for _ in self._done[finished:] if self._traffic.clients else ():
            self._send(self._now)


def main() -> None:
    loads = {
        "1 client": Traffic(1, reply_tokens=5, requests=300),
        "1 request/s": Traffic(0, 1, requests=300),
        "5 requests/s": Traffic(0, 5),
        "256 clients": Traffic(256),
        "256 clients, 8k prompts": Traffic(256, prompt_tokens=8000),
        "32 clients, 20-token replies": Traffic(32, reply_tokens=20),
        "16 requests/s, 2-token replies": Traffic(0, 16, reply_tokens=1),
    }
    print(f"{'':30}{'delay':>6}{'tokens/s':>10}{'TTFT p50':>10}{'TTFT p99':>10}{'TPOT':>8}")
    for name, traffic in loads.items():
        for delay in 0, SchedulerSettings().max_prefill_delay_steps:
            rate, median, worst, gap = Simulation(traffic, delay).run()
            print(f"{name:30}{delay:6}{rate:10,.0f}{median:8.2f} s{worst:8.2f} s{1000 * gap:5.0f} ms")


if __name__ == "__main__":
    main()
