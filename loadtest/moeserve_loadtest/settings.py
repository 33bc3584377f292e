"""What the flags say, parsed once."""

import math
from pathlib import Path
from typing import Any

from msgspec import Struct

HTTP_PORT, GRPC_PORT = 8000, 50051
RANDOM_DATASETS = ("random", "random-mm", "prefix_repetition")


class Endpoint(Struct, frozen=True):
    """Where requests go, and what all of them carry."""

    base_url: str
    grpc: bool = False
    chat: bool = False
    route: str = ""
    model: str = ""
    headers: dict[str, str] = {}
    body: dict[str, Any] = {}
    insecure: bool = False
    timeout: float = 6 * 3600


class Ramp(Struct, frozen=True):
    strategy: str
    start_rps: float
    end_rps: float


class Load(Struct, frozen=True):
    """How hard one run pushes. A length of None leaves the choice to the dataset."""

    num_prompts: int | None = None
    duration: float | None = None
    request_rate: float = math.inf
    burstiness: float = 1.0
    ramp: Ramp | None = None
    max_concurrency: int | None = None
    input_len: int | None = None
    output_len: int | None = None


class Pictures(Struct, frozen=True):
    """The images in each user turn."""

    sizes: tuple[tuple[int, int], ...]  # widths and heights
    weights: tuple[float, ...]
    fewest: int
    most: int

    def __str__(self) -> str:
        count = str(self.most) if self.fewest == self.most else f"{self.fewest} to {self.most}"
        sizes = [
            f"{width}×{height}" + (f" ({weight / sum(self.weights):.0%})" if len(self.sizes) > 1 else "")
            for (width, height), weight in zip(self.sizes, self.weights, strict=True)
        ]
        return f"{count} image{'s' * (self.most != 1)} of {' or '.join(sizes)}"


class Dataset(Struct, frozen=True):
    """Where prompts come from."""

    name: str = "random"
    path: Path | None = None
    seed: int = 0
    shuffle: bool = True
    fresh: bool | None = None
    prefix_len: int = 0
    num_prefixes: int = 1
    range_ratio: float = 0.0
    turns: int | None = None  # None: single requests, not conversations
    turn_input_len: int | None = None
    turn_delay: float = 0.0
    self_timed: bool = False
    trace_block: int | None = None
    trace_seconds: float = 1.0
    pictures: Pictures | None = None

    @property
    def is_random(self) -> bool:
        """Whether prompts are made up, rather than read from a file."""
        return self.name in RANDOM_DATASETS


class Reporting(Struct, frozen=True):
    """What a result holds besides the standard figures."""

    label: str | None = None
    metadata: dict[str, str] = {}
    goodput: dict[str, float] = {}  # the limit in ms on each latency
    percentiles: tuple[float, ...] = (99,)
    printed: tuple[str, ...] = ("ttft", "tpot", "itl", "e2el")
    detailed: bool = False


class Settings(Struct, frozen=True):
    """Everything that stays the same from one run to the next."""

    backend: str
    endpoint: Endpoint
    dataset: Dataset
    reporting: Reporting
    tokenizer: str | None = None
    checkpoint: str | None = None  # --model, which may name the tokenizer when the server uses another name
    metrics_url: str | None = None
    processes: int = 1
    num_warmups: int = 0
    ready_timeout: float = 0.0
    progress: bool = True
