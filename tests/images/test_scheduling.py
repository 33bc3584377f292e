"""The tower's share of each step, the cache of its results, and the pixels' way to a rank."""

import random

import pytest
from msgspec.structs import replace

from moeserve.config.scheduler import SchedulerSettings
from moeserve.engine.screen import Screen
from moeserve.ipc import images as ipc
from moeserve.ipc.images import Image, PixelLink, QwenImageFormat
from moeserve.ipc.protocol import SamplingParams, Submit
from moeserve.scheduler.plan import Capacity, EncoderCapacity, StepResult
from moeserve.scheduler.scheduler import Scheduler

FORMAT = QwenImageFormat(1, (), (), 1, 1, 10_000)
BUDGET = 64


def image(tokens, start=0):
    return Image(b"%d" % tokens, tokens, 1, start, tokens, bytes([tokens] * 3 * tokens))


def request(number, draws):
    prompt, images = [draws.randrange(2, 4)] * draws.randrange(1, 30), []
    for _ in range(draws.randrange(4)):
        images.append(image(draws.choice((3, 17, 40, 41, 90, 100)), len(prompt)))
        prompt += [1] * images[-1].tokens + [2] * draws.randrange(20)
    return Submit(
        number, 0, prompt, SamplingParams(draws.randrange(1, 40)), draws.randrange(3), images=images
    )


@pytest.mark.parametrize("seed", range(12))
def test_chunks_find_their_images_and_steps_keep_their_budget(seed):
    draws, encoder = random.Random(seed), EncoderCapacity(FORMAT, 5, 130, 0.2, 0.006)
    capacity = Capacity(4, 150, 6, 500, BUDGET, encoder=encoder)
    scheduler = Scheduler(capacity, SchedulerSettings(scheduling_policy="priority"))
    waiting = [request(number, draws) for number in range(25)]
    held, slots, split = {}, {}, False  # as a runner would: blocks done by key, and images by slot
    for _ in range(5000):
        if waiting and draws.random() < 0.2:
            scheduler.add(waiting.pop())
        if scheduler.running and draws.random() < 0.01:
            scheduler.end(draws.choice(scheduler.running).id, "abort")
        step = scheduler.plan()
        plan, cost = step.plan, 0
        assert plan.width or not (plan.admissions or scheduler.running)
        for each in plan.encodes:
            for key in each.evicts:
                del held[key]
            assert held.get(each.image.key, 0) == each.first_block < each.end_block
            assert (each.image.pixels is None) == (each.first_block > 0)
            held[each.image.key], split = each.end_block, split or each.first_block > 0
            cost += (each.end_block - each.first_block) * encoder.block_cost(each.image.tokens)
        assert sum(map(int, held)) <= encoder.cache_tokens and plan.num_tokens <= BUDGET
        one_block = [each.end_block - each.first_block for each in plan.encodes] == [1]
        assert cost + plan.num_tokens <= BUDGET + len(plan.encodes) or one_block
        slots |= {admission.slot: admission.images for admission in plan.admissions}
        for chunk in plan.chunks:
            for each in slots[chunk.slot]:
                if each.start < chunk.start + chunk.length and chunk.start < each.end:
                    assert held[each.key] == encoder.blocks
        scheduler.commit(step, StepResult([[2] for _ in plan.sampling_slots]))
        if not (waiting or scheduler.running or scheduler.waiting):
            break
    assert split and scheduler.cache.pages.available == capacity.num_pages and not scheduler.waiting


def test_pixels_travel_again_only_once_the_rank_has_dropped_them(monkeypatch):
    monkeypatch.setattr(ipc, "KEPT_PIXEL_BYTES", 100)
    api, rank, draws, spared = PixelLink(1), PixelLink(1), random.Random(0), 0
    for _ in range(300):
        images = [image(draws.choice((2, 3, 5, 8, 13, 21, 34))) for _ in range(draws.randrange(1, 5))]
        sent = api.to_send(images)
        assert rank.received(sent) == images
        spared += sum(each.pixels is None for each in sent)
    assert spared > 100


@pytest.mark.parametrize("fault", [{"pixels": None}, {"tokens": 3}, {"start": 7}, {"start": 1}, {"width": 0}])
def test_a_rank_screens_out_an_image_that_would_end_it(fault):
    def problem(format, *images):
        submit = Submit(0, 0, [1] * 10, SamplingParams(1), images=list(images))
        return Screen(9, 1, format).field_out_of_range(submit)

    assert problem(FORMAT, image(2), image(4, 6)) is None
    assert problem(FORMAT, image(2), replace(image(4, 6), **fault)) == problem(None, image(2)) == "images"
