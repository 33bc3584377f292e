"""What the scheduler knows about one sequence."""

import time

from moeserve.ipc.protocol import Logprobs, Started, Submit
from moeserve.scheduler.plan import NULL_SLOT


class Sequence:
    __slots__ = (
        "admitted_at",
        "api_index",
        "arrived_at",
        "cached_tokens",
        "decoding",
        "entered",
        "host_tokens",
        "id",
        "images",
        "keys",
        "lends",
        "loading",
        "max_len",
        "order",
        "pages",
        "paused",
        "peer_tokens",
        "planned",
        "prefill_end",
        "prompt_len",
        "prompt_logprobs",
        "published",
        "restores",
        "room",
        "salt",
        "sampling",
        "shared_prefix",
        "slot",
        "snapshot_points",
        "started",
        "stop_ids",
        "tokens",
    )

    def __init__(self, request: Submit, order: tuple[int, int], max_model_len: int) -> None:
        self.id = request.sequence_id
        self.api_index = request.api_index
        self.sampling = request.sampling
        self.salt = request.cache_salt
        self.shared_prefix = request.shared_prefix
        self.lends = request.lends
        self.order = order  # lower is admitted first and preempted last
        self.tokens = list(request.prompt)  # the prompt, then every committed token
        self.prompt_len = len(request.prompt)
        self.images = request.images
        self.max_len = min(self.prompt_len + request.sampling.max_tokens, max_model_len)
        self.stop_ids = frozenset(request.sampling.stop_token_ids)
        self.keys: list[bytes] = []  # the prefix cache's, one for each full page
        self.paused = False  # no step is planned for it

        # These describe its current stay in a slot.
        self.slot = NULL_SLOT
        self.pages: list[int] = []
        self.loading: object = None  # stands for the load that it waits for, if any
        self.host_tokens = self.peer_tokens = 0  # what that load adds to its hit
        self.restores: int | None = None  # the snapshot that it starts from, held until it enters
        self.entered = False  # the runner has been told of it
        self.room = 0  # the longest context that its pages allow
        self.prefill_end = 0  # the tokens known at admission, which run as chunks
        self.planned = 0  # positions computed once every launched step is done; with drafts, a bound
        self.decoding = False  # its last chunk is committed
        self.published = 0  # pages offered to the prefix cache
        self.snapshot_points: list[int] = []  # positions ahead at which to save a snapshot, in order

        self.started = False  # its first output has gone out
        self.arrived_at = time.monotonic()
        self.admitted_at: float | None = None
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprobs] = []

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.started

    def start(self) -> Started:
        """Mark the first output, and describe the prefill that led to it."""
        assert self.admitted_at is not None
        scores = self.prompt_logprobs if self.scores_prompt else None
        self.started, self.prompt_logprobs = True, []
        return Started(
            self.cached_tokens,
            self.admitted_at - self.arrived_at,
            time.monotonic() - self.admitted_at,
            scores,
        )
