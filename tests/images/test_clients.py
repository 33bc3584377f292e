"""`moeserve chat` and `moeserve bench serve` send images."""

import asyncio
import io
import json
from collections import Counter

import pytest

from moeserve.api.grpc.requests import chat_of
from moeserve.cli import chat
from moeserve.config.api import Limits
from moeserve.v1 import inference_pb2 as pb
from moeserve_loadtest.cli.configure import read_settings
from moeserve_loadtest.cli.flags import build_parser
from moeserve_loadtest.cli.main import main as bench
from moeserve_loadtest.clients.grpc import _chat_message
from moeserve_loadtest.errors import BenchError
from tests.images.test_apis import FORMAT, TALL, WIDE, assert_saw, data_url, user
from tests.support.scripted_api import serving


async def test_chat_attaches_images_to_the_next_message(tmp_path, monkeypatch, capsys):
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "my tall.png")
    lines = f"One\n/image {tmp_path}/missing\n/image '{tmp_path}/my tall.png'\nTwo\n/clear\nThree\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    async with serving(image_format=FORMAT) as server:
        assert (
            await asyncio.to_thread(chat.main, ["--url", server.url, "--image", f"{tmp_path}/wide.png"]) == 1
        )
    assert "missing cannot be read" in capsys.readouterr().err
    for submitted, pictures in zip(server.engine.submitted, ([WIDE], [WIDE, TALL], []), strict=True):
        assert_saw(submitted, *pictures)


async def test_the_load_tester_sends_new_images_of_the_sizes_asked_for(tmp_path):
    flags = "serve --dataset-name random-mm --num-prompts 12 --input-len 40 --output-len 2 --save-result"
    flags += " --random-mm-base-items-per-request 2 --random-mm-num-mm-items-range-ratio 0.5"
    buckets = "--random-mm-bucket-config", "{(64, 96, 1): 0.5, (32, 32, 1): 0.5, (64, 64, 16): 0}"
    async with serving(image_format=FORMAT) as server:
        argv = [*flags.split(), *buckets, "--base-url", server.url, "--result-dir", str(tmp_path)]
        assert await asyncio.to_thread(bench, argv) == 0
    turns = [submitted.images for submitted in server.engine.submitted if submitted.images]
    images = [image for turn in turns for image in turn]
    assert len(turns) == 12 and set(map(len, turns)) == {1, 2, 3}
    assert {(image.width, image.height) for image in images} == {(96, 64), (32, 32)}
    assert max(Counter(bytes(image.pixels) for image in images).values()) == 1
    (result,) = tmp_path.glob("*.json")
    assert json.loads(result.read_text())["images"] == "1 to 3 images of 96×64 (50%) or 32×32 (50%)"


def test_its_grpc_client_keeps_a_messages_images():
    (message,) = chat_of(pb.Chat(messages=[_chat_message(user("Look", WIDE))]), Limits()).messages
    assert message.parts[0] == "Look" and [image.data for image in message.images] == [data_url(WIDE)]


def test_flags_that_would_send_no_image_are_refused(capsys):
    def settings(*flags):
        return read_settings(build_parser().parse_args(["serve", *flags]))

    assert settings("--dataset-name=random-mm", "--random-mm-bucket-config=8x4").dataset.pictures.sizes == (
        (8, 4),
    )
    assert settings("--dataset-name=random-mm", "--base-url=grpc://127.0.0.1:1").backend == "grpc-chat"
    with pytest.raises(BenchError, match="openai-chat"):
        settings("--dataset-name=random-mm", "--backend=openai")
    with pytest.raises(BenchError, match="random-mm"):
        settings("--random-mm-bucket-config=8x4")
    with pytest.raises(SystemExit):
        settings("--dataset-name=random-mm", "--random-mm-bucket-config={(8, 8, 16): 1}")
    assert "video" in capsys.readouterr().err
