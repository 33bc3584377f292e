"""Snapshots that the layers save from inside a chunk, for every kind of slot pool."""

from unittest.mock import patch

import pytest
import torch

from moeserve.engine.runner.drafts import HeadDrafter
from tests.support.draft_heads import HEADS
from tests.support.offline import Offline
from tests.support.runners import greedy, random_prompt, runner_for


def first_step(engine, prompt):
    """The hit, and the step's logprobs and draft logits in one row."""
    seen, choose = [], HeadDrafter._choose

    def recording(drafter, logits, *rest):
        seen.append(logits.flatten().clone())
        return choose(drafter, logits, *rest)

    with patch.object(HeadDrafter, "_choose", recording):
        (reply,) = engine.generate([prompt], greedy(1, logprobs=20))
    assert seen
    return reply.cached_tokens, torch.cat((torch.tensor(reply.logprobs[0].top_logprobs), *seen))


@pytest.mark.parametrize("family", ["V4.1 DSpark", "Flash-Next", "V4"])
def test_a_hit_continues_as_if_its_prefix_were_computed(tmp_path, family):
    headed = HEADS[family]().save(tmp_path)
    flags = "--max-model-len 600 --max-num-batched-tokens 600"
    runner = runner_for(headed.folder, flags, drafts=headed.speculative_config)
    page = runner.capacity.page_size
    # The cut is in the step's first half, and then in its second.
    for pages, in_halves in (1, False), (1, True), (2, True):
        prompt, runner._batches._overlap_tokens = random_prompt((pages + 1) * page + 9), None
        resumed = prompt[: pages * page + 5]
        _, expected = first_step(Offline(runner, prefix_caching=False), resumed)
        engine, runner._batches._overlap_tokens = Offline(runner), 1 if in_halves else None
        for stack in runner.pools.snapshots:
            stack.rows.fill_(255)
        first_step(engine, prompt)
        runner._batches._overlap_tokens = None
        cached, actual = first_step(engine, resumed)
        assert cached == pages * page
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
