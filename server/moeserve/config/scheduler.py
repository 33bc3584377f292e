"""How a step's work is chosen."""

from typing import Annotated, Literal

from moeserve.config.section import Section, flag


class SchedulerSettings(Section):
    max_num_seqs: Annotated[int | None, flag("requests running at once", "--max-running-requests")] = None
    max_num_batched_tokens: Annotated[int | None, flag("tokens computed in one step")] = None
    long_prefill_token_threshold: Annotated[int, flag("a prompt's largest chunk; 0 is no limit", ge=0)] = 0
    scheduling_policy: Annotated[Literal["fcfs", "priority"], flag("the order of waiting requests")] = "fcfs"
    enable_prefix_caching: Annotated[bool, flag("reuse the cache of prompts that start alike")] = True
