"""How a step's work is chosen."""

from typing import Annotated, Literal

from moeserve.config.section import Section, flag


class SchedulerSettings(Section, frozen=True):
    max_num_seqs: Annotated[int | None, flag("requests running at once", "--max-running-requests")] = None
    max_num_batched_tokens: Annotated[
        int | None, flag("tokens computed in one step", "--chunked-prefill-size")
    ] = None
    long_prefill_token_threshold: Annotated[int, flag("a prompt's largest chunk; 0 is no limit", ge=0)] = 0
    scheduling_policy: Annotated[Literal["fcfs", "priority"], flag("the order of waiting requests")] = "fcfs"
    enable_prefix_caching: Annotated[bool, flag("reuse the cache of prompts that start alike")] = True
    draft_token_budget: Annotated[
        int | None, flag("drafts shorten to keep a step's decodes within this many tokens (GPU 128, CPU 16)")
    ] = None

    def __post_init__(self) -> None:
        for name in ("max_num_seqs", "max_num_batched_tokens", "draft_token_budget"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ValueError(f"--{name.replace('_', '-')} must be at least 1")
