"""Images from the SDKs and over gRPC, as far as the engine."""

import asyncio
import base64
import gc
from pathlib import Path
from unittest.mock import patch

import anthropic
import httpx
import openai
import pytest
from jinja2.sandbox import SandboxedEnvironment
from msgspec.structs import replace
from PIL.PngImagePlugin import PngImageFile
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from moeserve.api.grpc.requests import chat_of
from moeserve.config.api import Limits
from moeserve.frontend.images import loader
from moeserve.frontend.images.placing import ImageFile
from moeserve.frontend.request import GenerationRequest
from moeserve.ipc.images import DeepseekImageFormat, QwenImageFormat
from moeserve.v1 import inference_pb2 as pb
from tests.support.scripted_api import TOKENIZER, encode, serving, until
from tests.support.vision import picture, saved

FORMAT = QwenImageFormat(*encode("#"), tuple(encode("[")), tuple(encode("]")), 32, 1024, 2**24)
WIDE, TALL = picture(96, 32), picture(32, 64, 1)
TEMPLATES = Path(__file__).parents[3] / "shared/chat_templates"


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def user(*parts, role="user"):
    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return each if isinstance(each, dict) else {"type": "image_url", "image_url": {"url": data_url(each)}}

    return {"role": role, "content": list(map(part, parts))}


@pytest.fixture
async def server():
    async with serving(image_format=FORMAT, model={"limit_mm_per_prompt": {"image": 3}}) as server:
        yield server


async def chat(server, *messages, path="/v1/chat/completions", **fields):
    async with httpx.AsyncClient(timeout=60) as http:
        return await http.post(server.url + path, json={"messages": messages, **fields})


def assert_saw(submitted, *pictures):
    assert [image.pixels for image in submitted.images] == [each.tobytes() for each in pictures]
    for image in submitted.images:
        assert (
            TOKENIZER.decode(submitted.prompt[image.start - 1 : image.end + 1]) == f"[{'#' * image.tokens}]"
        )


async def test_openais_sdk_sends_images_to_chat_and_responses(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = await client.chat.completions.create(
            model="m", messages=[user("a [#]", WIDE, "b", "c", TALL)]
        )
        image = {"type": "input_image", "image_url": data_url(TALL), "detail": "auto"}
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": [image]}
        first = await client.responses.create(
            model="m", input=[{"role": "user", "content": [image]}, call, result]
        )
        await client.responses.create(model="m", input="More", previous_response_id=first.id)
    asked, responded, continued = server.engine.submitted
    assert "user\na [#][###]b\nc[##]<|im_end|>" in asked.text and reply.usage.prompt_tokens == len(
        asked.prompt
    )
    assert "tool\n[##]<|im_end|>" in responded.text
    assert_saw(asked, WIDE, TALL)
    assert_saw(responded, TALL, TALL)
    assert_saw(continued, TALL, TALL)


async def test_anthropics_sdk_sends_and_counts_images(server):
    def block(image):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)},
        }

    messages = [
        {"role": "user", "content": [block(WIDE), {"type": "text", "text": "Look"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [block(TALL)]}]},
    ]
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as client:
        await client.messages.create(model="m", messages=messages, max_tokens=9)
        counted = await client.messages.count_tokens(model="m", messages=messages)
    assert_saw(server.engine.submitted[0], WIDE, TALL)
    assert counted.input_tokens == len(server.engine.submitted[0].prompt)


async def test_an_image_that_must_not_shrink_is_refused_if_it_would():
    def message(image):
        source = {"type": "url", "url": data_url(image)}
        return user({"type": "image", "source": source, "transformations": {"oversized_image": "error"}})

    async with serving(image_format=replace(FORMAT, max_pixels=4096)) as server:
        fits, too_large = [
            await chat(server, message(picture(side, side)), path="/v1/messages", max_tokens=9)
            for side in (70, 200)
        ]
    assert fits.status_code == 200 and "is 200x200, and would be shrunk to 64x64" in too_large.text


async def test_low_detail_fits_an_image_into_512_pixels(server):
    url = data_url(picture(1024, 256))
    for detail in "low", "high":
        await chat(server, user({"type": "image_url", "image_url": {"url": url, "detail": detail}}))
    parts = [{"type": "input_image", "image_url": each, "detail": "low"} for each in (url, data_url(WIDE))]
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        first = await client.responses.create(model="m", input=[{"role": "user", "content": parts}])
        await client.responses.create(model="m", input="More", previous_response_id=first.id)
    sizes = [[(image.width, image.height) for image in each.images] for each in server.engine.submitted]
    assert sizes == [[(512, 128)], [(1024, 256)], *[[(512, 128), (96, 32)]] * 2]


async def test_grpcs_parts_make_the_same_prompt(server):
    parts = [{"text": "a"}, {"image": saved(WIDE)}, {"image_url": data_url(TALL)}]
    message = pb.Chat(messages=[{"role": "user", "parts": parts}])
    await chat(server, user("a", WIDE, TALL))
    assert await server.frontend.tokenize(chat_of(message, Limits())) == server.engine.submitted[0].prompt


async def test_an_image_in_the_history_is_decoded_once_for_each_salt(server):
    with patch.object(loader, "decode", wraps=loader.decode) as decode:
        await chat(server, user(WIDE, WIDE))
        await chat(server, user(WIDE), {"role": "assistant", "content": "Yes"}, user(TALL), n=2)
        assert decode.call_count == 2
    await chat(server, user(WIDE), cache_salt="other")
    first, second, choice, salted = server.engine.submitted
    assert_saw(choice, WIDE, TALL)
    assert first.images[0].key == second.images[0].key != salted.images[0].key


@pytest.mark.parametrize(
    ("messages", "fields", "problem"),
    [
        ([user(WIDE, saved(TALL)[:900])], {}, "Image 2 of messages is damaged"),
        ([user(b"<html>")], {}, "Image 1 of messages is damaged, or is not a PNG"),
        ([user(picture(402, 2))], {}, "200 times"),
        ([user(WIDE, WIDE), user(WIDE, WIDE)], {}, "--limit-mm-per-prompt allows 3"),
        ([user({"type": "image_url"})], {}, "no URL or data"),
        (
            [user({"type": "image_url", "image_url": {"url": "file:///cat.png"}})],
            {},
            "allowed-local-media-path",
        ),
        ([user({"type": "video_url", "video_url": {"url": "data:,"}})], {}, "`video_url`"),
        ([user(WIDE, role="system"), user("Hi")], {}, "system message cannot hold an image"),
        ([user(WIDE)], {"truncate_prompt_tokens": 5}, "cannot cut a prompt with images"),
        ([user(WIDE)], {"mm_processor_kwargs": {"max_pixel": 1024}}, "unknown field `max_pixel`"),
        ([user(WIDE)], {"mm_processor_kwargs": {"max_pixels": 0}}, "mm_processor_kwargs is not valid"),
        ([user(WIDE)], {"mm_processor_kwargs": {"min_pixels": 2**63}}, "mm_processor_kwargs is not valid"),
        ([user(WIDE)], {"mm_processor_kwargs": {"min_pixels": 2**25}}, "--mm-processor-kwargs allow 16,384"),
        ([user(WIDE, "x" * 4080)], {}, "maximum context length"),
    ],
)
async def test_a_refusal_names_its_cause(server, messages, fields, problem):
    response = await chat(server, *messages, **fields)
    assert response.status_code == 400 and problem in response.json()["error"]["message"]
    assert not server.engine.submitted


async def test_an_image_in_anthropics_system_prompt_is_refused(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(WIDE)}}
    response = await chat(server, user("Hi"), path="/v1/messages", system=[image], max_tokens=4)
    assert response.status_code == 400 and "system message cannot hold an image" in response.text


@pytest.mark.parametrize(
    "kwargs",
    [
        {"max_pixels": 9216},
        {"min_pixels": 200_000, "max_pixels": 2**40},
        {"size": {"shortest_edge": 1024, "longest_edge": 30_000}},
    ],
)
async def test_a_request_bounds_its_own_images_as_in_transformers(server, kwargs):
    image = picture(320, 224)
    size = kwargs.get("size", {})
    bounds = kwargs.get("min_pixels", 1024), kwargs.get("max_pixels") or size["longest_edge"]
    height, width = smart_resize(224, 320, 32, *bounds)
    given = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(image)}]}]
    await chat(server, user(image), mm_processor_kwargs=kwargs)
    await chat(server, path="/v1/responses", input=given, mm_processor_kwargs=kwargs)
    await chat(server, user(image))
    sizes = [(each.images[0].width, each.images[0].height) for each in server.engine.submitted]
    assert sizes == [(width, height), (width, height), (320, 224)] and sizes[0] != sizes[2]
    counted = await chat(server, user(image), path="/tokenize", mm_processor_kwargs=kwargs)
    assert counted.json()["tokens"] == list(server.engine.submitted[0].prompt)


async def test_deepseek_refuses_a_requests_bounds_unless_it_has_no_image():
    async with serving(image_format=DeepseekImageFormat(*encode("#"), 14, 3, 1024, 1024)) as server:
        fields = {"mm_processor_kwargs": {"max_pixels": 9216}}
        refused = (await chat(server, user(WIDE), **fields)).json()["error"]
        assert refused["param"] == "mm_processor_kwargs" and "vision_config" in refused["message"]
        assert (await chat(server, user("Hi"), **fields)).status_code == 200


async def test_a_refused_request_is_freed_without_the_collector(server):
    """The API collects seldom, and by then no limit counts these bytes."""

    def held():
        return [kind for kind in map(type, gc.get_objects()) if kind in kinds]

    kinds = GenerationRequest, ImageFile, PngImageFile
    too_large, cut = saved(picture(1, 1).resize((2080, 2080))), saved(TALL)[:900]
    missing = {"type": "image_url", "image_url": {"url": "file:///cat.png"}}
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        for parts in [too_large], [WIDE, cut, cut + b"!"], [WIDE, b"<html>"], [missing]:
            assert (await chat(server, user(*parts))).status_code == 400
        await until(lambda: not held())
    finally:
        gc.enable()
        gc.unfreeze()


async def test_limits_are_checked_before_any_image_is_decoded():
    async with serving(image_format=FORMAT, media={"max_request_pixels": 5000}) as server:
        with patch.object(loader, "decode", side_effect=AssertionError):
            assert "--max-request-pixels" in (await chat(server, user(WIDE, TALL))).text
            huge = saved(picture(1, 1).resize((2080, 2080)))
            assert "maximum context length" in (await chat(server, user(huge))).text


async def test_open_requests_share_a_limit_on_their_pixels():
    async with serving(image_format=FORMAT, limits={"max_total_image_bytes": 300_000}) as server:
        server.engine.moving.clear()
        first = asyncio.create_task(chat(server, user(picture(256, 256))))
        await until(lambda: server.engine.submitted)
        refused = await chat(server, user(picture(256, 256, 1)))
        assert refused.status_code == 429 and "--max-total-image-bytes" in refused.text
        server.engine.moving.set()
        assert (await first).status_code == 200
        await until(lambda: not server.frontend._open)
        assert (await chat(server, user(picture(256, 256, 1)))).status_code == 200


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("name", ["Qwen--Qwen3.5", "Qwen--Qwen3.8"])
async def test_the_prompt_is_what_qwens_template_makes_of_the_parts(name, numbered):
    if not (path := TEMPLATES / f"{name}.jinja").exists():
        pytest.skip("needs the published template")
    messages = [
        user(" Look: ", WIDE, "and ", TALL),
        {"role": "assistant", "content": "Yes"},
        user(WIDE, role="tool"),
    ]
    async with serving(image_format=FORMAT, chat={"chat_template": str(path)}) as server:
        await chat(server, *messages, chat_template_kwargs={"add_vision_id": numbered})
    template = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(path.read_text())
    expected = template.render(messages=messages, add_generation_prompt=True, add_vision_id=numbered)
    for tokens in 3, 2, 3:
        expected = expected.replace("<|vision_start|><|image_pad|><|vision_end|>", f"[{'#' * tokens}]", 1)
    assert server.engine.submitted[0].text == expected
