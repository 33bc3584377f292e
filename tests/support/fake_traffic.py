"""Streams held open against a server while a test does something to it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Semaphore
from typing import NamedTuple

import httpx


class Ending(NamedTuple):
    kind: str  # a finish reason, "error" for an error event, or "broken" for a lost connection
    detail: object  # the tokens counted, or the error's message


@contextmanager
def open_streams(url, count, max_tokens):
    """Enters once each stream has its first token. The list that it yields is filled on leaving."""
    began, endings = Semaphore(0), []

    def read(index):
        body = {"prompt": [index + 1], "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        chunks = []
        try:
            with client.stream("POST", f"{url}/v1/completions", json=body) as response:
                for line in response.raise_for_status().iter_lines():
                    if line.startswith("data: {"):
                        chunks.append(json.loads(line.removeprefix("data: ")))
                        if len(chunks) == 1:
                            began.release()
        except (httpx.RemoteProtocolError, httpx.ReadError):
            return Ending("broken", None)
        if "error" in chunks[-1]:
            return Ending("error", chunks[-1]["error"]["message"])
        return Ending(chunks[-2]["choices"][0]["finish_reason"], chunks[-1]["usage"]["completion_tokens"])

    with httpx.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor(count) as pool:
        reading = pool.map(read, range(count))
        assert all(began.acquire(timeout=60) for _ in range(count))
        yield endings
        endings += reading
