"""First contact with a server: finds the model, loads its tokenizer and proves that requests are answered."""

import asyncio
import contextlib
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer

from moeserve_loadtest.clients import base
from moeserve_loadtest.clients.base import Client, ServedModel
from moeserve_loadtest.clients.connect import connect
from moeserve_loadtest.errors import BenchError, NotReadyError
from moeserve_loadtest.results.records import Request
from moeserve_loadtest.run.console import note
from moeserve_loadtest.settings import Endpoint, Settings
from moeserve_loadtest.workloads.words import HUB_ID, Words, load_tokenizer

FEW_WORDS, MANY_WORDS = 8, 136
RETRY_SECONDS = 0.5
BAD_KEY = {"HTTP 401", "HTTP 403", "gRPC UNAUTHENTICATED", "gRPC PERMISSION_DENIED"}
NOT_READY = {base.CONNECTION, "HTTP 502", "HTTP 503", "gRPC UNAVAILABLE"}
# Causes that every later request would share. Any other is the server's behaviour, which the run will report.
REFUSED = ("HTTP 3", "HTTP 40", "HTTP 422", "gRPC INVALID_ARGUMENT", "gRPC NOT_FOUND")


async def discover(settings: Settings) -> tuple[Settings, ServedModel, Words]:
    """The settings come back naming the model and the tokenizer that are in use."""
    deadline, words = time.monotonic() + settings.ready_timeout, None
    while True:
        try:
            async with contextlib.aclosing(connect(settings.endpoint)) as client:
                model = _choose(await client.models(), settings.endpoint)
            if words is None:
                name, tokenizer = _find_tokenizer(settings, model)
                words = Words(tokenizer)
            endpoint = replace(settings.endpoint, model=model.id)
            async with contextlib.aclosing(connect(endpoint)) as client:
                await _calibrate(client, endpoint, words, model.max_model_len)
            return replace(settings, endpoint=endpoint, tokenizer=name), model, words
        except NotReadyError:
            if time.monotonic() >= deadline:
                raise
            await asyncio.sleep(RETRY_SECONDS)


def _choose(models: list[ServedModel], endpoint: Endpoint) -> ServedModel:
    if not endpoint.model:
        if not models:
            raise BenchError(
                f"The server at {endpoint.base_url} lists no model: check the URL, or pass --model."
            )
        return models[0]
    matches = [model for model in models if model.id == endpoint.model]
    matches += [model for model in models if model.root == endpoint.model]
    return (
        matches[0] if matches else ServedModel(endpoint.model)
    )  # a gateway need not list all that it serves


def _find_tokenizer(settings: Settings, model: ServedModel) -> tuple[str | None, Tokenizer | None]:
    if settings.tokenizer:
        return settings.tokenizer, load_tokenizer(settings.tokenizer)
    for name in dict.fromkeys(filter(None, (settings.checkpoint, model.root, model.id))):
        with contextlib.suppress(BenchError, OSError):
            if Path(name).is_dir() or HUB_ID.fullmatch(name):
                return name, load_tokenizer(name)
    if settings.dataset.is_random:
        note(
            "Found no tokenizer, so prompts use common English words; --tokenizer gives the whole vocabulary."
        )
    return None, None


async def _calibrate(client: Client, endpoint: Endpoint, words: Words, context: int | None) -> None:
    """Two short prompts show what the server adds to a prompt, and whether a word is a token."""
    few = await _count_on_server(client, endpoint, words, FEW_WORDS)
    if few:
        count = min(MANY_WORDS, context // 2 * FEW_WORDS // few) if context else MANY_WORDS
        many = await _count_on_server(client, endpoint, words, count) if count > FEW_WORDS else 0
        words.calibrate((FEW_WORDS, few), (count, many))


async def _count_on_server(client: Client, endpoint: Endpoint, words: Words, count: int) -> int:
    """The prompt's tokens by the server's count, or 0 if it does not say."""
    prompt = " ".join(words.draw(np.random.default_rng(), count))
    record = await client.send(Request([{"role": "user", "content": prompt}], max_tokens=1))
    server, cause = f"The server at {endpoint.base_url}", record.failure or ""
    if cause in BAD_KEY:
        raise BenchError(f"{server} refused the API key ({cause}): {base.KEY_HINT}.")
    if cause in NOT_READY:
        raise NotReadyError(f"{server} is not ready ({cause}): {record.error.rstrip('.')}.")
    if cause.startswith(REFUSED):
        raise BenchError(f"{server} refused a trial request ({cause}): {record.error.rstrip('.')}.")
    return record.input_tokens
