"""What draft heads read of an image. Replies would be the same if they read only its placeholders."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from moeserve.engine.runner.drafts import HeadDrafter
from moeserve.layers.decoder import Decoder
from tests.support.deepseek_vision import IMAGE_TOKEN, TOWER, SeeingV41, random_tower
from tests.support.draft_heads import DRAFTS, HIDDEN, V41, V41Dspark
from tests.support.offline import Offline
from tests.support.qwen import HEAD_DRAFTS
from tests.support.runners import EXACT, greedy, random_prompt, runner_for
from tests.support.vision import picture, prompt_of, write_seeing


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen4_exp_text"])
def test_an_mtp_head_reads_the_row_that_the_model_reads_next(tmp_path, family):
    """Chunks end inside each image, and where the second has yet to be encoded."""
    write_seeing(tmp_path, family)
    runner = runner_for(tmp_path, f"{EXACT} --load-format dummy", drafts=HEAD_DRAFTS)
    model, head = runner._parts.model, type(runner._parts.drafter._head)
    parts = random_prompt(3), picture(130, 90), random_prompt(2), picture(64, 160, 1), random_prompt(4)
    tokens, images = prompt_of(runner.capacity.encoder.format, *parts)
    read = {"model": {}, "head": {}}
    run_model, run_head = Decoder.__call__, head.__call__

    def note(reader, embedded, batch):
        if batch.chunks:
            read[reader] |= zip(batch.positions.tolist(), embedded.clone(), strict=True)

    def model_reading(decoder, embedded, batch, *taps):
        if decoder is model.decoder:
            note("model", embedded, batch)
        return run_model(decoder, embedded, batch, *taps)

    def head_reading(head, hidden, embedded, batch):
        note("head", embedded, batch)
        return run_head(head, hidden, embedded, batch)

    with patch.object(Decoder, "__call__", model_reading), patch.object(head, "__call__", head_reading):
        Offline(runner, long_prefill_token_threshold=7).generate([tokens], greedy(1), images=images)
    assert not torch.equal(read["model"][images[1].start], read["model"][images[1].start + 1])
    assert all(torch.equal(read["head"][p], read["model"][p + 1]) for p in range(len(tokens) - 1))


class SeeingTrunk(V41, SeeingV41):
    def logprobs(self, tokens):
        with patch.object(self, "embed", lambda _: self.rows):
            return SeeingV41.logprobs(self, tokens, self.images, self.pictures)


def test_dsparks_drafts_after_an_image_are_the_references(tmp_path):
    """The image ends the prompt, so that it is in the head's window."""
    headed, seen, choose = V41Dspark(), [], HeadDrafter._choose
    tower = random_tower(SimpleNamespace(**TOWER), HIDDEN)
    headed.trunk = trunk = SeeingTrunk(None, headed.trunk.config, headed.trunk.tensors | tower)
    headed.config_keys |= {"vision_config": TOWER, "image_token_id": IMAGE_TOKEN}
    runner = runner_for(headed.save(tmp_path).folder, drafts=headed.speculative_config)
    trunk.pictures = [picture(200, 150)]
    tokens, trunk.images = prompt_of(runner.capacity.encoder.format, random_prompt(40), *trunk.pictures)

    def recording(drafter, logits, *rest):
        seen.append(logits.clone())
        return choose(drafter, logits, *rest)

    for chunk in 256, 11:
        engine = Offline(runner, long_prefill_token_threshold=chunk)
        with patch.object(HeadDrafter, "_choose", recording):
            reply = engine.submit(tokens, greedy(9), images=trunk.images)
            while len(reply.token_ids) < 2:
                engine.loop.step()
                engine.loop.commit()
        expected = headed.draft(tokens + reply.token_ids, lambda logits, _: int(logits.argmax()))
        torch.testing.assert_close(torch.cat(seen[-DRAFTS:]), torch.stack(list(expected)), atol=1e-3, rtol=0)
