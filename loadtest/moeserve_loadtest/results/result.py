"""A run's result."""

import math
from typing import Any

from msgspec import Struct

from moeserve_loadtest.settings import RANDOM_DATASETS

FORMAT_VERSION = 1
LATENCIES = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
}
# The percentiles that describe a distribution in a result file.
PERCENTILE_GRID = (*range(100), 99.5, 99.9, 100)


class Failure(Struct):
    cause: str
    count: int
    example: str


class RequestTable(Struct):
    """A column for each fact, in the order of sending. Times are seconds from the start of the run."""

    scheduled: list[float]
    sent: list[float]
    first_token: list[float | None]
    ended: list[float]
    input_tokens: list[int]
    output_tokens: list[int]
    failure: list[str | None]
    prompt: list[str] = []


class Timeline(Struct):
    """Means over equal steps of the run."""

    step: float
    output_tokens_per_s: list[float]
    open_requests: list[float]


class ServerSeries(Struct):
    """Gauges from the server's metrics page. One that it lacks is empty."""

    times: list[float]
    running: list[float]
    waiting: list[float]
    cache: list[float]


class Run(Struct, kw_only=True):
    """A file spreads `figures`, `lists` and `metadata` among its top-level keys, as vLLM does."""

    date: str = ""
    backend: str = ""
    label: str | None = None
    model_id: str | None = None
    tokenizer_id: str | None = None
    num_prompts: int = 0
    request_rate: float = math.inf
    burstiness: float = 1.0
    max_concurrency: int | None = None
    ramp_up_strategy: str | None = None
    ramp_up_start_rps: float | None = None
    ramp_up_end_rps: float | None = None
    spec_decode_per_position_acceptance_rates: list[float] = []

    dataset_name: str | None = None
    input_len: int | None = None
    output_len: int | None = None
    prefix_len: int = 0
    num_prefixes: int = 1
    multi_turn: bool = False
    images: str | None = None
    seed: int | None = None
    metadata: dict[str, str] = {}
    goodput_limits_ms: dict[str, float] = {}
    meets_objective: bool | None = None
    interrupted: bool = False
    warnings: list[str] = []
    failures: list[Failure] = []
    relative_errors: dict[str, float] = {}
    percentiles_ms: dict[str, list[float]] = {}
    requests: RequestTable | None = None
    timeline: Timeline | None = None
    server: ServerSeries | None = None

    figures: dict[str, float] = {}
    lists: dict[str, list[Any]] = {}

    def figure(self, name: str) -> float | None:
        """Files give a latency of 0 where there was nothing to measure."""
        value = self.figures.get(name)
        return None if value == 0 and name.endswith("_ms") else value

    @property
    def lengths(self) -> tuple[int, int]:
        """Input and output tokens a request: as asked for, or else the mean."""
        completed = self.figures["completed"] or 1
        return (
            self.input_len or round(self.figures.get("total_input_tokens", 0) / completed),
            self.output_len or round(self.figures.get("total_output_tokens", 0) / completed),
        )

    @property
    def is_scheduled(self) -> bool:
        """Whether requests had arrival times of their own, rather than all being due at once."""
        return math.isfinite(self.request_rate) or bool(self.ramp_up_strategy) or self.is_replay

    @property
    def is_replay(self) -> bool:
        return self.dataset_name == "timed_trace"

    @property
    def load_name(self) -> str:
        parts = []
        if self.ramp_up_strategy:
            parts.append(f"ramp {self.ramp_up_start_rps or 0:g} to {self.ramp_up_end_rps or 0:g} req/s")
        elif math.isfinite(self.request_rate):
            parts.append(f"{self.request_rate:.4g} req/s")
        elif self.is_replay:
            parts.append("trace")
        if self.max_concurrency:
            parts.append(f"concurrency {self.max_concurrency}")
        return ", ".join(parts) or "all at once"

    @property
    def workload_name(self) -> str:
        is_random = self.dataset_name in (None, *RANDOM_DATASETS)
        base = "{:,} in, {:,} out".format(*self.lengths) if is_random else str(self.dataset_name)
        prefix = f"{self.prefix_len:,} shared + " if self.prefix_len else ""
        prefixes = f", {self.num_prefixes:,} prefixes" if self.num_prefixes > 1 else ""
        images = f", {self.images}" if self.images else ""
        return prefix + base + prefixes + images + (", multi-turn" if self.multi_turn else "")
