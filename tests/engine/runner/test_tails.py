"""Real caches under a next turn that carries on in the last reply's partly written page."""

from unittest.mock import patch

import pytest
import torch

from moeserve.engine.runner.drafts import HeadDrafter
from moeserve.ipc.protocol import SamplingParams
from tests.engine.runner.test_draft_heads import HOT, unpruned_runner
from tests.support.draft_heads import HEADS
from tests.support.offline import Offline
from tests.support.runners import random_prompt, values


@pytest.mark.parametrize("ending", ["length", "stop", "abort"])
def test_a_tail_changes_neither_the_reply_nor_its_drafts(ending, tmp_path):
    runner, choose = unpruned_runner(HEADS["V3"]().save(tmp_path)), HeadDrafter._choose
    prompt, hot = random_prompt(18), {"seed": 1, "temperature": HOT}
    [whole] = Offline(runner).generate([prompt], SamplingParams(7, **hot))
    engine, stops = Offline(runner), tuple(whole.token_ids[-1:]) if ending == "stop" else ()
    first = engine.submit(
        prompt, SamplingParams(7 if ending == "length" else 30, stop_token_ids=stops, **hot)
    )
    while len(first.token_ids) < 7 and not first.finish_reason:
        engine.loop.step()
    engine.abort(first)
    engine.finish()
    assert first.finish_reason == ending

    def next_turn(engine):
        seen = []

        def recording(drafter, logits, *rest):
            seen.append(logits.clone())
            return choose(drafter, logits, *rest)

        with patch.object(HeadDrafter, "_choose", recording):
            [reply] = engine.generate([[*prompt, *first.token_ids, 5]], SamplingParams(8, logprobs=0, **hot))
        return reply, torch.cat(seen)

    (warm, warm_drafts), (cold, cold_drafts) = next_turn(engine), next_turn(Offline(runner))
    assert warm.cached_tokens == len(prompt) + len(first.token_ids) - 1
    assert warm.cached_tokens % runner.capacity.page_size and warm.token_ids == cold.token_ids
    torch.testing.assert_close(values(warm.logprobs), values(cold.logprobs), atol=1e-3, rtol=0)
    torch.testing.assert_close(warm_drafts, cold_drafts, atol=1e-3, rtol=0)
