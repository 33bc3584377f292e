"""What an image adds to the first token, and how long it stalls another stream.

python -m benchmarks.images http://127.0.0.1:8000
"""

import base64
import io
import json
import random
import secrets
import statistics
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any
from urllib.request import Request, urlopen

from PIL import Image, ImageDraw, ImageFont

REPEATS = 8


def screenshot() -> Image.Image:
    """Three columns of coloured text, as in an editor. Each is new to every cache."""
    image, font = Image.new("RGB", (1920, 1080), (30, 30, 30)), ImageFont.load_default(14)
    draw = ImageDraw.Draw(image)
    for y in range(0, 1080, 20):
        for x, words in (10, 5), (320, random.randint(3, 16)), (1100, random.randint(3, 16)):
            line = " ".join(secrets.token_hex(random.randint(1, 4)) for _ in range(words))
            draw.text((x, y), line, tuple(random.choices(range(120, 256), k=3)), font)
    return image


def body(image: Image.Image | None = None, format: str = "PNG", text: str = "", **fields: Any) -> bytes:
    parts: list[Any] = [{"type": "text", "text": f"{secrets.token_hex(4)} What is this? {text}"}]
    if image:
        image.save(file := io.BytesIO(), format)
        url = f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1} | fields).encode()


def post(url: str, data: bytes) -> Any:
    return urlopen(Request(f"{url}/v1/chat/completions", data, {"content-type": "application/json"}))


def first_token(url: str, data: bytes) -> tuple[float, int]:
    """Milliseconds, and the prompt's tokens."""
    began = time.perf_counter()
    with post(url, data) as reply:
        tokens = json.load(reply)["usage"]["prompt_tokens"]
    return 1000 * (time.perf_counter() - began), tokens


def longest_gaps(url: str, data: bytes) -> list[int]:
    """In milliseconds, of a stream that runs while `data` is answered."""
    stream = body(max_tokens=3000, ignore_eos=True, stream=True, return_token_ids=True)
    with post(url, stream) as lines, ThreadPoolExecutor(1) as pool:
        events = (time.perf_counter() for line in lines if line.startswith(b"data"))
        times = [next(events) for _ in range(5)][-1:]
        other = pool.submit(first_token, url, data)
        for moment in events:
            times.append(moment)
            if other.done():
                break
        other.result()
    return sorted((round(1000 * (b - a)) for a, b in pairwise(times)), reverse=True)[:5]


def requests() -> tuple[dict[str, list[bytes]], dict[str, bytes]]:
    shots = [screenshot() for _ in range(REPEATS)]
    timed = {
        "text": [body() for _ in shots],
        "1920x1080 PNG": [body(shot) for shot in shots],
        "1920x1080 JPEG": [body(shot, "JPEG") for shot in shots],
        "that PNG after other text": [body(shot) for shot in shots],
        "256x256 PNG": [body(shot.resize((256, 256))) for shot in shots],
    }
    large = shots[0].resize((4096, 4096))
    digits = "".join(random.choices(string.digits, k=128 * 128))  # as many tokens as Qwen makes of that image
    return timed, {"a long prompt": body(text=digits), "4096x4096": body(large, "JPEG")}


def measure(url: str, timed: dict[str, list[bytes]], stalling: dict[str, bytes]) -> None:
    for name, bodies in timed.items():
        times, tokens = zip(*(first_token(url, data) for data in bodies), strict=True)
        print(
            f"{name}: {tokens[0]:,} tokens, median {statistics.median(times):.0f} ms, least {min(times):.0f}"
        )
    for name, data in stalling.items():
        print(f"Another stream's longest gaps beside {name}: {longest_gaps(url, data)} ms")


if __name__ == "__main__":
    measure(sys.argv[1].rstrip("/"), *requests())
