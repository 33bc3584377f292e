"""The frontend: the one `generate()` that every protocol adapts, and the server's state as callers see it."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from moeserve.config import Settings
from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.engine_client import EngineClient, EngineError
from moeserve.frontend.errors import InvalidRequest, Unavailable, UnknownModel
from moeserve.frontend.events import Update
from moeserve.frontend.generation import Generation, Shared
from moeserve.frontend.handover import read_handover
from moeserve.frontend.images.loader import ImageLoader
from moeserve.frontend.input import preparation
from moeserve.frontend.input.admission import BodyCharge, QueueLimits
from moeserve.frontend.input.encoding import Encoder
from moeserve.frontend.input.validation import check_chat, check_limit, check_request, check_token_ids
from moeserve.frontend.input.workers import Workers
from moeserve.frontend.kv_events.hub import KvEventHub
from moeserve.frontend.request import GenerationRequest
from moeserve.frontend.served_model import ServedModel, load_model_text
from moeserve.frontend.telemetry.metrics import Metrics
from moeserve.frontend.telemetry.shared_cells import SharedCells
from moeserve.frontend.telemetry.tracing import Tracer
from moeserve.ipc.protocol import RankLoad, RankReady, StepReport

logger = logging.getLogger(__name__)
Reply = TypeVar("Reply")

_SEEDS = 2**63


class Frontend:
    """Each API process has one. They share the queue's limits and the metrics through a file in `run_dir`."""

    def __init__(self, settings: Settings, engine: EngineClient, run_dir: Path, api_index: int = 0) -> None:
        self.settings = settings
        self.run_dir = run_dir
        self.model_names = settings.api.served_model_name or (settings.model.model,)
        self.started_at = int(time.time())
        self._engine = engine
        self._cells = cells = SharedCells(run_dir / "counters", api_index, settings.api.api_server_count)
        self._loaded_cell = cells.reserve()
        self._metrics = Metrics(cells, settings, self.model_names[0])
        admission = QueueLimits(cells, settings.limits, self._metrics.rejections)
        self._shared = Shared(engine, admission, self._metrics, settings.limits, self._on_close)
        endpoint = settings.api.otlp_traces_endpoint
        self._tracer = Tracer(endpoint, self.model_names[0]) if endpoint else None
        seed = settings.model.seed
        self._random = random.Random(None if seed is None else f"{seed}/{api_index}")
        self._model: ServedModel | None = None
        self._draining = False
        self._open: set[Generation] = set()
        self._drained = asyncio.Event()
        self._workers = Workers()
        self._images = ImageLoader(settings)
        events, ranks = settings.kv.events, settings.parallel.api_ranks
        self.kv_events = KvEventHub(events, ranks, publishes=api_index == 0) if events else None

    async def load(self, folder: Path, tokenizer_folder: Path) -> None:
        """Return once requests can be answered."""
        text = await asyncio.to_thread(load_model_text, self.settings, folder, tokenizer_folder)
        self._model = text.served_by(await self._engine.ready())
        self._cells.own[self._loaded_cell] = 1

    @property
    def _loaded(self) -> bool:
        """In every API process: a probe reaches one of them, and the next request may reach any."""
        return self._cells.total(self._loaded_cell) == self.settings.api.api_server_count

    @property
    def alive(self) -> bool:
        """True while loading, too."""
        return self._engine.healthy

    @property
    def ready(self) -> bool:
        return self._loaded and self.alive and not self._draining

    def check_healthy(self) -> ServedModel:
        if not self.alive:
            raise Unavailable("The engine has stopped.")
        return self.model

    def check_ready(self) -> ServedModel:
        if self._draining:
            raise Unavailable("The server is shutting down.")
        return self.check_healthy()

    @property
    def model(self) -> ServedModel:
        if self._model is None or not self._loaded:
            raise Unavailable("The model is still loading.")
        return self._model

    def ranks(self) -> list[RankReady]:
        return self._engine.ranks if self._model else []

    def loads(self) -> list[RankLoad]:
        return self._engine.loads

    def on_report(self, report: StepReport) -> None:
        if report.stats:
            self._metrics.record_step(report.stats)
        if report.kv_events and self.kv_events:
            self.kv_events.take(report.rank, report.kv_events)

    def render_metrics(self) -> str:
        return self._metrics.render(self.ready, self.ranks(), self.loads())

    def body_charge(self) -> BodyCharge:
        """The caller must close it when the request ends."""
        return BodyCharge(self._shared.admission.request_bytes)

    def check_model_name(self, name: str | None) -> None:
        # Load tools take the checkpoint's own name from the list of models, and send it back.
        if name and name not in self.model_names and name != self.settings.model.model:
            served = self.model_names[0]
            raise UnknownModel(
                f"The model `{name[:200]}` does not exist; this server has `{served}`.", "model"
            )

    async def generate(self, request: GenerationRequest) -> Generation:
        """Refuse the request with a RequestError, or queue all of it. The caller must close what it gets."""
        self.check_model_name(request.model)
        if not self.ready:
            self._metrics.rejections["unavailable"].add()
        model, limits = self.check_ready(), self.settings.limits
        check_request(request, limits, model.vocab_size)
        handover = read_handover(request, self.settings.kv)
        generation = Generation(request, self._shared)
        self._open.add(generation)
        with contextlib.ExitStack() as unless_started:
            unless_started.enter_context(generation)
            prompts = await self._prepare(request, model, generation.pixels)
            try:
                generation.start(prompts, self._seeds(request), model.tokenizer, handover)
            except EngineError as error:
                raise Unavailable(f"The engine has stopped: {error}") from None
            unless_started.pop_all()
        return generation

    async def _prepare(
        self, request: GenerationRequest, model: ServedModel, pixels: BodyCharge
    ) -> list[preparation.PreparedPrompt]:
        with Encoder(model.tokenizer) as encoder, self.body_charge() as downloads:
            images, reading = None, (model.image_format, request.cache_salt, downloads.raise_to)
            if request.chat:
                chat, images = await self._images.read_chat(request.chat, *reading)
                request = replace(request, chat=chat)
            elif request.images:
                images = await self._images.read(request.images, *reading)
            work = partial(preparation.prepare, request, model, self.settings.limits, encoder, images)
            prompts = await self._workers.prepare(request, work)
            if images:
                pixels.raise_to(sum({each.key: each.size_bytes for each in prompts[0].images}.values()))
                prompts[0].images = await self._images.with_pixels(prompts[0].images, images)
            return prompts

    async def whole_reply(self, generation: Generation, write: Callable[[list[Update]], Reply]) -> Reply:
        """Collect the choices and write them, off the event loop if that could hold up other streams."""
        choices = await generation.collect()
        request, usage = generation.request, generation.usage
        values = usage.completion_tokens * (1 + (request.logprobs or 0))
        if request.prompt_logprobs is not None:
            values += usage.prompt_tokens * request.n * (1 + request.prompt_logprobs)
        return await self._workers.write(values, partial(write, choices))

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        model, limits = self.model, self.settings.limits
        with Encoder(model.tokenizer) as encoder, self.body_charge() as downloads:
            images = None
            if isinstance(prompt, Chat):
                check_chat(prompt, limits)
                prompt, images = await self._images.read_chat(
                    prompt, model.image_format, None, downloads.raise_to
                )
            work = partial(preparation.tokenize, prompt, add_special_tokens, model, limits, encoder, images)
            return await self._workers.run([prompt], work)

    async def detokenize(self, token_ids: list[int]) -> str:
        check_limit("tokens", len(token_ids), self.settings.limits, "max_tokenize_chars", "ids")
        check_token_ids(token_ids, self.model.vocab_size, "tokens")
        return await self._workers.run([token_ids], partial(self.model.tokenizer.decode, token_ids))

    def reset_prefix_cache(self) -> None:
        self.check_ready()
        self._engine.reset_prefix_cache()

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the open ones so long to finish. Those that do not get an error."""
        self._draining = True
        if self._open:
            logger.info("Waiting up to %g s for %d open requests.", seconds, len(self._open))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)
        for generation in list(self._open):
            generation.fail(Unavailable("The server shut down before this request had finished."))

    def close(self) -> None:
        self._workers.close()
        self._images.close()
        if self.kv_events:
            self.kv_events.close()
        if self._tracer:
            self._tracer.close()

    def _seeds(self, request: GenerationRequest) -> list[int]:
        """One for each of the `n` samples, so that a prompt's reply does not depend on those sent with it."""
        seed = request.sampling.seed
        first = self._random.randrange(_SEEDS) if seed is None or seed == -1 else seed
        return [(first + sample) % _SEEDS for sample in range(request.n)]

    def _on_close(self, generation: Generation) -> None:
        self._open.remove(generation)
        if self._draining and not self._open:
            self._drained.set()
        if generation.finish_reasons:
            self._report(generation)

    def _report(self, generation: Generation) -> None:
        if self._tracer:
            self._tracer.record(generation)
        extra = {"request_id": generation.request.request_id}
        if isinstance(generation.error, InvalidRequest):  # its message may quote the request's grammar
            logger.warning("A request was cut short by its own grammar or size.", extra=extra)
        elif generation.error:
            logger.warning("A request failed: %s", generation.error, extra=extra)
        elif self.settings.api.enable_log_requests:
            usage, timings = generation.usage, generation.timings
            logger.info(
                "Finished (%s): %d prompt tokens, %d cached, %d generated; first in %.3f s, last in %.3f s.",
                *("/".join(sorted(set(generation.finish_reasons))), usage.prompt_tokens, usage.cached_tokens),
                *(usage.completion_tokens, timings.first_token, timings.total),
                extra=extra,
            )
