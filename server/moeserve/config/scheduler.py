"""How a step's work is chosen."""

from typing import Annotated, Literal

from moeserve.config.section import Positive, Section, flag


class SchedulerSettings(Section, frozen=True):
    max_num_seqs: Annotated[Positive | None, flag("requests running at once", "--max-running-requests")] = (
        None
    )
    max_num_batched_tokens: Annotated[
        Positive | None, flag("tokens computed in one step", "--chunked-prefill-size")
    ] = None
    long_prefill_token_threshold: Annotated[int, flag("a prompt's largest chunk; 0 is no limit", ge=0)] = 0
    max_prefill_delay_steps: Annotated[
        int,
        flag(
            "under -dp with -ep, the steps for which a prompt may be slowed to run beside other ranks'",
            "--prefill-delayer-max-delay-passes",
            ge=0,
        ),
    ] = 32
    scheduling_policy: Annotated[Literal["fcfs", "priority"], flag("the order of waiting requests")] = "fcfs"
    enable_prefix_caching: Annotated[bool, flag("reuse the cache of prompts that start alike")] = True
    draft_token_budget: Annotated[
        Positive | None,
        flag("drafts shorten to keep a step's decodes within this many tokens (GPU 1024, CPU 16)"),
    ] = None
