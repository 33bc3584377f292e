"""Images through the whole engine, against transformers and V4.1's plain reference."""

import json
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from moeserve.cli import main
from moeserve.engine.runner import encoder, graphs
from moeserve.engine.runner.batch import GraphKey
from moeserve.engine.runner.drafts import NgramDrafter
from moeserve.errors import StartupError
from moeserve.ipc import images as ipc
from tests.support.deepseek import NGRAM_DRAFTS
from tests.support.deepseek_vision import write_seeing_v41
from tests.support.graphs import PretendGraph, counting_replays, pretend_graphs
from tests.support.offline import Offline
from tests.support.qwen import HEAD_DRAFTS, publish_with_vision, write_hybrid
from tests.support.runners import EXACT, greedy, random_prompt, runner_for, values
from tests.support.vision import TOKENS, TOWER, picture, prompt_of, write_seeing

NO_IMAGE_TOKEN = {TOKENS["image_token_id"]: -100.0}  # transformers would take one in the reply for an image


def text(length, seed=0):
    return random_prompt(length, seed, vocab_size=317)


def sampling(tokens=8, **options):
    return greedy(tokens, logprobs=0, logit_bias=NO_IMAGE_TOKEN, **options)


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "qwen4_exp_text", "deepseek_v41"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return (
        write_seeing_v41(folder) if request.param == "deepseek_v41" else write_seeing(folder, request.param)
    )


@pytest.fixture(scope="module")
def runner(checkpoint):
    return runner_for(checkpoint.folder)


class Question:
    def __init__(self, runner, *parts):
        self.pictures = [part for part in parts if not isinstance(part, list)]
        self.tokens, self.images = prompt_of(runner.capacity.encoder.format, *parts)

    def ask(self, engine, params=None):
        return engine.submit(self.tokens, params or sampling(), images=self.images)

    def answer(self, engine, params=None, preempt_at=()):
        reply = self.ask(engine, params)
        engine.finish(preempt_at)
        return reply

    def check(self, checkpoint, replies):
        said = next(iter(replies.values())).token_ids
        tokens, length = self.tokens + said, len(self.tokens)
        logprobs = checkpoint.logprobs(tokens, self.images, self.pictures)[:-1]
        expected = logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        for way, reply in replies.items():
            assert reply.token_ids == said, way
            assert (values(reply.logprobs) - expected[length - 1 :]).abs().max() < 1e-3, way
            if reply.prompt_logprobs:
                assert (values(reply.prompt_logprobs) - expected[: length - 1]).abs().max() < 1e-3, way


@contextmanager
def encoded_images(runner):
    """The size of each image that enters the tower."""
    tower, sizes = runner._parts.encoder.tower, []
    embed = tower.embed
    with patch.object(tower, "embed", lambda pixels: sizes.append(tuple(pixels.shape)) or embed(pixels)):
        yield sizes


@contextmanager
def pretend_tower_graphs(runner):
    with (
        patch.multiple(graphs, Graph=PretendGraph, capturing=nullcontext),
        patch.object(encoder, "GRAPH_PATCHES", (24, 100)),
        patch.dict(runner._parts.encoder._graphs),
    ):
        runner._parts.encoder.capture_graphs()
        yield


def test_it_equals_its_oracle_however_it_is_scheduled(checkpoint, runner):
    """One image grows, one shrinks, and the last ends the prompt, so that decodes look back into it."""
    question = Question(
        runner, text(5), picture(30, 21), text(33, 1), picture(420, 260, 1), picture(70, 150, 2)
    )
    other = Question(runner, text(2, 2), picture(100, 64, 3), text(9, 3))
    scored = sampling(prompt_logprobs=0)
    replies = {
        "alone": question.answer(Offline(runner), scored),
        "chunked": question.answer(Offline(runner, long_prefill_token_threshold=7), scored),
    }
    busy = Offline(runner, max_step_tokens=40)
    beside, _ = other.ask(busy), busy.submit(text(30, 4), sampling(20))
    replies["batched"] = question.answer(busy)
    warm = Offline(runner)
    question.answer(warm)
    replies["prefix hit"] = question.answer(warm)
    assert replies["prefix hit"].cached_tokens > question.images[0].end
    cold = Offline(runner, prefix_caching=False)
    replies["preempted"] = question.answer(cold, preempt_at=(3,))
    assert cold.preemptions
    keys = [GraphKey(3, 1), GraphKey(3, 1, 43)]
    with pretend_graphs(runner, keys), counting_replays(runner) as replays, pretend_tower_graphs(runner):
        padded = Offline(runner, max_step_tokens=40)
        padded.submit(text(4), sampling(30))
        replies["padded"] = question.answer(padded)
    assert replays[keys[1], "forward"] >= len(question.tokens) / 40 and replays[keys[0], "forward"]
    with patch.object(ipc, "SLICE_TOKENS", 11):
        replies["sliced"] = question.answer(Offline(runner, max_step_tokens=50))
    question.check(checkpoint, replies)
    other.check(checkpoint, {"beside": beside})


def test_drafts_that_fail_next_to_an_image_are_rolled_back(checkpoint, runner):
    question = Question(runner, text(3), picture(130, 90))
    plain = question.answer(Offline(runner), sampling(14))
    guesses = torch.tensor([*question.tokens, *plain.token_ids, *[0] * 8], dtype=torch.int32)
    guesses[[len(question.tokens) + offset for offset in (1, 3, 9)]] ^= 1

    def draft(drafter, step, state, batches):
        for slot in step.sampling_slots.tolist():
            ahead = slice(int(state.tables.lengths[slot]), int(state.tables.lengths[slot]) + 3)
            state.tables.history[slot, ahead] = guesses[ahead]

    engine = Offline(runner_for(checkpoint.folder, drafts=NGRAM_DRAFTS))
    with patch.object(NgramDrafter, "__call__", draft):
        drafted = question.answer(engine, sampling(14))
    assert len(engine.stats) < 12
    question.check(checkpoint, {"plain": plain, "drafted": drafted})


def test_two_images_share_no_page_and_each_is_encoded_once(checkpoint, runner):
    first, second = (Question(runner, text(3), picture(190, 160, seed), text(50)) for seed in (0, 1))
    assert first.tokens == second.tokens
    engine = Offline(runner)
    with encoded_images(runner) as sizes:
        first.answer(engine, sampling(1))
        different = second.answer(engine, sampling(2))
        moved = Question(runner, text(4, 1), first.pictures[0], text(1))
        elsewhere = moved.answer(engine, sampling(2))
    assert different.cached_tokens == elsewhere.cached_tokens == 0 and len(sizes) == 2
    second.check(checkpoint, {"different": different})
    moved.check(checkpoint, {"from the encoder's cache": elsewhere})


def test_text_after_an_image_in_the_same_slot_is_unchanged(checkpoint, runner):
    before = Offline(runner).generate([text(9)], sampling(3))[0]
    engine = Offline(runner)
    Question(runner, text(1), picture(128, 128), text(6)).answer(engine, sampling(2))
    assert engine.generate([text(9)], sampling(3))[0].logprobs == before.logprobs


def test_a_cache_for_one_image_serves_several(checkpoint, runner):
    question = Question(
        runner, *(part for seed in range(3) for part in (picture(100, 100, seed), text(2, seed)))
    )
    small = replace(runner.capacity.encoder, cache_tokens=question.images[0].tokens)
    with patch.object(runner, "capacity", replace(runner.capacity, encoder=small)):
        question.check(checkpoint, {"evicting": question.answer(Offline(runner), sampling(2))})


@pytest.mark.parametrize("flags", ["--language-model-only", '--limit-mm-per-prompt {"image":0}'])
def test_the_tower_can_be_left_out(checkpoint, flags):
    assert runner_for(checkpoint.folder, f"{EXACT} {flags}").capacity.encoder is None


def test_a_checkpoint_without_the_towers_tensors_serves_text(tmp_path):
    write_hybrid(tmp_path, "qwen3_5_moe_text")
    publish_with_vision(tmp_path)
    assert runner_for(tmp_path).capacity.encoder is None


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen4_exp_text"])
def test_a_draft_head_changes_no_answer(tmp_path, family):
    write_seeing(tmp_path, family)
    runners = [
        runner_for(tmp_path, f"{EXACT} --load-format dummy", drafts=each) for each in (None, HEAD_DRAFTS)
    ]
    question = Question(runners[0], text(3), picture(130, 90))
    plain, drafted = (question.answer(Offline(each, long_prefill_token_threshold=9)) for each in runners)
    assert drafted.token_ids == plain.token_ids
    assert (values(drafted.logprobs) - values(plain.logprobs)).abs().max() < 1e-3


def test_inspect_counts_the_tower(tmp_path, capsys):
    tower = write_seeing(tmp_path, "qwen3_5_moe_text").oracle.model.visual
    reports = []
    for flags in [], ["--language-model-only"]:
        capsys.readouterr()
        assert main(["inspect", str(tmp_path), "--json", *flags]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    seeing, blind = reports
    assert seeing["tower_parameters"] == seeing["parameters"] - blind["parameters"] == tower.num_parameters()
    assert seeing["active_parameters"] == blind["active_parameters"]
    assert seeing["memory"]["weight_bytes"] > blind["memory"]["weight_bytes"] + tower.num_parameters()


def test_deepseek_refuses_processor_kwargs(tmp_path):
    write_seeing_v41(tmp_path)
    with pytest.raises(StartupError, match=r"--mm-processor-kwargs .*vision_config"):
        runner_for(tmp_path, '--mm-processor-kwargs {"max_pixels":9216}')


def test_qwens_settings_are_followed_or_refused_by_name(tmp_path):
    write_seeing(tmp_path, "qwen3_5_moe_text")
    flags = '--mm-processor-kwargs {"max_pixels":9216,"videos_kwargs":{"size":{"longest_edge":1}}}'
    format = runner_for(tmp_path, flags).capacity.encoder.format
    assert format.fit(500, 500) == (96, 96)
    with pytest.raises(StartupError, match=r"kwargs is not valid: .*do_convert_rgb"):
        runner_for(tmp_path, '--mm-processor-kwargs {"do_convert_rgb":false}')
    deeper = json.dumps({"vision_config": TOWER | {"deepstack_visual_indexes": [1]}}, separators=",:")
    with pytest.raises(StartupError, match="deepstack_visual_indexes"):
        runner_for(tmp_path, f"--hf-overrides {deeper}")
