"""Made-up steps, run before serving: to learn how much memory a step needs, and to load every kernel.

They are granted no pages, so they read and write only the null page.
"""

import time

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.runner import ModelRunner
from moeserve.ipc.protocol import SamplingParams
from moeserve.scheduler.plan import Admission, Capacity, Chunk, StepPlan, TokenMasks

PLAIN = SamplingParams(max_tokens=1)
COSTLIEST = SamplingParams(
    max_tokens=1,
    top_p=0.9,
    top_k=20,
    presence_penalty=1.0,
    logit_bias={0: 1.0},
    logprobs=1,
    prompt_logprobs=1,
)
# The chunk at the far end of the context is short, or a long context would take seconds.
FAR_CHUNK = 128


def decode_step(count: int, num_drafts: int, sampling: SamplingParams) -> StepPlan:
    slots = list(range(1, count + 1))
    admissions = [Admission(slot, [0], 1, 0, sampling) for slot in slots]
    return StepPlan(
        admissions, decode_slots=slots, decode_lengths=[1 + num_drafts] * count, num_drafts=num_drafts
    )


def mixed_step(capacity: Capacity, tokens: int) -> StepPlan:
    """Up to `tokens` tokens: decodes, a chunk that ends the longest context, and prompts that are scored."""
    context = capacity.max_model_len
    prompts = -(-tokens // context)
    plan = decode_step(max(min(capacity.num_slots - prompts - 1, tokens // 4), 0), 0, COSTLIEST)
    for slot in range(len(plan.decode_slots) + 1, capacity.num_slots + 1):
        length = min(tokens - plan.num_tokens, context)
        if not length:
            break
        if not plan.chunks and slot < capacity.num_slots and length > 1:
            length = min(length // 2, FAR_CHUNK)
            plan.chunks.append(Chunk(slot, context - length, length, samples=False))
        else:
            plan.chunks.append(Chunk(slot, 0, length, samples=True, scores_prompt=True))
        plan.admissions.append(Admission(slot, [0] * length, length, 0, COSTLIEST))
    return plan


def launch_bound_tokens(runner: ModelRunner) -> int:
    """About how many prompt tokens the GPU computes in the time that the host takes to launch a step."""

    def seconds(tokens: int) -> float:
        plan = StepPlan([Admission(1, [0] * tokens, tokens, 0, PLAIN)], chunks=[Chunk(1, 0, tokens, True)])
        began = time.perf_counter()
        dry_run(runner, plan)
        return time.perf_counter() - began

    most = min(runner.capacity.max_step_tokens, runner.capacity.max_model_len)
    _, large, *small = (seconds(tokens) for tokens in (most, most, min(most, 16), min(most, 16)))
    return int(most * min(small) / large)


def dry_run(runner: ModelRunner, plan: StepPlan, fixed_shapes: bool = False) -> None:
    """Every rank must rehearse the same plans, since they meet in collectives.

    With `fixed_shapes`, even a prompt is dispatched as decodes are, with room for the worst imbalance.
    """
    masked = plan.admissions[0].sampling is COSTLIEST
    rows = list(range(len(plan.sampling_slots))) if masked else []
    allow_all = b"\xff" * (4 * -(-runner.vocab_size // 32))
    runner.forward(plan, StepShape(plan.num_tokens, fixed_shapes, plan.num_drafts))
    runner.sample(TokenMasks(rows, allow_all * len(rows))).result()
