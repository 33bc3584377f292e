"""The tower's share of each step, the cache of its results, and the pixels' way to a rank."""

import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from moeserve.config.scheduler import SchedulerSettings
from moeserve.engine.screen import Screen
from moeserve.frontend.dp_router import DpRouter
from moeserve.ipc import images as ipc
from moeserve.ipc.images import Image, PixelLink, QwenImageFormat
from moeserve.ipc.protocol import SamplingParams, Submit
from moeserve.ipc.wiring import drain, open_context, open_inbox, open_outbox
from moeserve.scheduler.plan import Capacity, EncoderCapacity, StepResult
from moeserve.scheduler.scheduler import Scheduler

FORMAT = QwenImageFormat(1, (), (), 1, 1, 10_000)
BUDGET = 64


def image(tokens, start=0):
    return Image(
        b"%d" % tokens, tokens, 1, start, tokens, memoryview(random.Random(tokens).randbytes(3 * tokens))
    )


def request(number, draws):
    prompt, images = [draws.randrange(2, 4)] * draws.randrange(1, 30), []
    for _ in range(draws.randrange(4)):
        images.append(image(draws.choice((3, 17, 40, 41, 90, 100)), len(prompt)))
        prompt += [1] * images[-1].tokens + [2] * draws.randrange(20)
    return Submit(
        number, 0, prompt, SamplingParams(draws.randrange(1, 40)), draws.randrange(3), images=images
    )


@pytest.mark.parametrize("seed", range(12))
def test_chunks_find_their_images_and_steps_keep_their_budget(seed, monkeypatch):
    monkeypatch.setattr(ipc, "SLICE_TOKENS", 40 if seed % 2 else 100)
    draws, encoder = random.Random(seed), EncoderCapacity(FORMAT, 5, 130, 0.2, 0.006)
    capacity = Capacity(4, 150, 6, 500, BUDGET, encoder=encoder)
    scheduler = Scheduler(capacity, SchedulerSettings(scheduling_policy="priority"))
    waiting = [request(number, draws) for number in range(25)]
    held, pixels, slots, split = {}, {}, {}, False  # as a runner would: by key, and images by slot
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
                del held[key], pixels[key]
            key = each.image.key
            assert held.get(key, 0) == each.first_part < each.end_part
            held[key], split = each.end_part, split or each.first_part > 0
            pixels[key] = pixels.get(key, b"") + each.image.pixels
            cost += (each.end_part - each.first_part) * encoder.part_cost(each.image)
        assert sum(map(int, held)) <= encoder.cache_tokens and plan.num_tokens <= BUDGET
        slots |= {admission.slot: admission.images for admission in plan.admissions}
        for chunk in plan.chunks:
            for each in slots[chunk.slot]:
                if (shared := min(each.end, chunk.start + chunk.length) - max(each.start, chunk.start)) > 0:
                    cost += shared // 2
                    assert held[each.key] == (1 + encoder.blocks) * each.slices
                    assert pixels[each.key] == image(each.tokens).pixels
        one_part = [each.end_part - each.first_part for each in plan.encodes] == [1]
        assert cost + plan.num_tokens <= BUDGET + len(plan.encodes) or one_part
        scheduler.commit(step, StepResult([[2] for _ in plan.sampling_slots]))
        if not (waiting or scheduler.running or scheduler.waiting):
            break
    assert split and scheduler.cache.pages.available == capacity.num_pages and not scheduler.waiting


def test_pixels_travel_again_only_once_the_rank_has_dropped_them(monkeypatch):
    monkeypatch.setattr(ipc, "KEPT_PIXEL_BYTES", 100)
    api, rank, draws, spared = PixelLink(1), PixelLink(1), random.Random(0), 0
    with open_context(None) as context:
        inbox, outbox = open_inbox(context, "inproc://rank"), open_outbox(context, "inproc://rank")
        for _ in range(300):
            images = [image(draws.choice((2, 3, 5, 8, 13, 21, 34))) for _ in range(draws.randrange(1, 5))]
            submit = Submit(0, 0, [], SamplingParams(1), images=[replace(x, pixels=None) for x in images])
            outbox.send_multipart([msgpack.encode(submit), *api.to_send(images)], copy=False)
            (sent,) = drain(inbox, msgpack.Decoder(Submit), 2)
            assert rank.received(sent.images) == images
            spared += sum(each.pixels is None for each in sent.images)
    assert spared > 100


def test_the_router_tells_images_apart():
    router, prompt, first = DpRouter([10_000] * 2), [1] * 1000, image(90, 5)
    home = router.assign(prompt, None, [first])
    assert router.assign(prompt, None, [first]) == home
    assert router.assign(prompt, None, [replace(first, key=b"other")]) != home and prompt == [1] * 1000


@pytest.mark.parametrize("fault", [{"pixels": None}, {"tokens": 3}, {"start": 7}, {"start": 1}, {"width": 0}])
def test_a_rank_screens_out_an_image_that_would_end_it(fault):
    def problem(format, *images):
        submit = Submit(0, 0, [1] * 10, SamplingParams(1), images=list(images))
        return Screen(9, 1, format).field_out_of_range(submit)

    assert problem(FORMAT, image(2), image(4, 6)) is None
    assert problem(FORMAT, image(2), replace(image(4, 6), **fault)) == problem(None, image(2)) == "images"
