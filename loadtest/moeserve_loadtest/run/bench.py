"""A connection to one server, on which runs are measured one after another."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator
from datetime import datetime

import msgspec

from moeserve_loadtest.clients import base
from moeserve_loadtest.clients.base import Sender
from moeserve_loadtest.clients.connect import connect
from moeserve_loadtest.clients.pool import WorkerPool
from moeserve_loadtest.clients.prometheus import Scraper
from moeserve_loadtest.clients.saturation import Saturation, SaturationGauge
from moeserve_loadtest.results.metrics import analyse
from moeserve_loadtest.results.records import Record, Request, text_of
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.results.warnings import find_warnings
from moeserve_loadtest.run.console import note, progress
from moeserve_loadtest.run.discovery import discover
from moeserve_loadtest.run.generator import LoadGenerator, Outcome
from moeserve_loadtest.settings import Load, Settings
from moeserve_loadtest.workloads.rows import read_rows
from moeserve_loadtest.workloads.words import Words
from moeserve_loadtest.workloads.workload import Plan, Workload

PROMPT_PREVIEW = 120


class Bench:
    def __init__(self, settings: Settings, sender: Sender, words: Words, workload: Workload) -> None:
        self.settings, self.workload = settings, workload
        self._sender, self._words = sender, words

    async def measure(self, load: Load, title: str) -> Run:
        settings = self.settings
        if settings.num_warmups:
            warm_up = self.workload.warm_up(load, settings.num_warmups)
            if (
                await self._drive(warm_up, Load(max_concurrency=load.max_concurrency), "Warm-up")
            ).interrupted:
                raise asyncio.CancelledError
        plan = self.workload.plan(load)
        gc.collect()
        gc.freeze()  # a full collection during the run would show up as the server's latency
        try:
            async with Scraper(settings.metrics_url, settings.endpoint) as scraper:
                with contextlib.closing(SaturationGauge()) as gauge:
                    await self._worker_saturations()
                    outcome = await self._drive(plan, load, title)
                    saturations = [gauge.read(), *await self._worker_saturations()]
        finally:
            gc.unfreeze()
        run = self._describe(load, plan, outcome)
        analyse(run, outcome, settings.reporting)
        run.figures |= scraper.counter_figures() | {
            "client_cpu": max(saturation.cpu for saturation in saturations)
        }
        run.server = scraper.series(outcome.start)
        run.spec_decode_per_position_acceptance_rates = scraper.acceptance_by_position()
        run.warnings = list(
            find_warnings(run, outcome.records, saturations, settings.dataset, self._words.overhead)
        )
        return run

    async def _worker_saturations(self) -> list[Saturation]:
        return await self._sender.saturations() if isinstance(self._sender, WorkerPool) else []

    async def _drive(self, plan: Plan, load: Load, title: str) -> Outcome:
        generator = LoadGenerator(self._send, load, self.settings.dataset.turn_delay)
        with progress(generator, title, plan.requests, load.duration, self.settings.progress):
            return await generator.run(plan)

    async def _send(self, request: Request) -> Record:
        detailed = self.settings.reporting.detailed
        request.keep_text |= detailed
        record = await self._sender.send(request)
        if detailed:
            record.prompt = text_of(request.messages[-1])[:PROMPT_PREVIEW]
        if record.failure:
            return record
        if not record.has_usage:
            self._count_tokens(request, record)
        # Text need not tokenise as it was generated, so without usage only the finish reason can tell.
        short = (
            record.output_tokens < request.max_tokens
            if record.has_usage
            else record.finish_reason != "length"
        )
        if short and self.settings.endpoint.body.get("ignore_eos"):
            got = f"{record.output_tokens} of {request.max_tokens} tokens"
            record.fail(base.SHORT, f"Got {got}. If the server lacks ignore_eos, pass --no-ignore-eos.")
        return record

    def _count_tokens(self, request: Request, record: Record) -> None:
        record.input_tokens = self._words.count(request.prompt)
        if self._words.tokenizer:
            record.output_tokens = max(1, self._words.count(record.text))
        else:
            record.output_tokens = (
                request.max_tokens if record.finish_reason == "length" else len(record.times)
            )

    def _describe(self, load: Load, plan: Plan, outcome: Outcome) -> Run:
        settings, dataset = self.settings, self.settings.dataset
        run = Run(
            date=f"{datetime.now():%Y%m%d-%H%M%S}",
            backend=settings.backend,
            label=settings.reporting.label,
            model_id=settings.endpoint.model,
            tokenizer_id=settings.tokenizer,
            num_prompts=len(outcome.records),
            request_rate=load.request_rate,
            burstiness=load.burstiness,
            max_concurrency=load.max_concurrency,
            dataset_name="custom"
            if dataset.name == "timed_trace" and not dataset.self_timed
            else dataset.name,
            input_len=plan.input_len,
            output_len=plan.output_len,
            prefix_len=dataset.prefix_len,
            num_prefixes=dataset.num_prefixes,
            multi_turn=dataset.turns is not None,
            images=str(dataset.pictures) if dataset.pictures else None,
            seed=dataset.seed,
            metadata=settings.reporting.metadata,
            goodput_limits_ms=settings.reporting.goodput,
            interrupted=outcome.interrupted,
        )
        if load.ramp:
            run.ramp_up_strategy, run.ramp_up_start_rps, run.ramp_up_end_rps = msgspec.structs.astuple(
                load.ramp
            )
        return run


@contextlib.asynccontextmanager
async def open_bench(settings: Settings) -> AsyncIterator[Bench]:
    rows = read_rows(settings.dataset.path, note) if settings.dataset.path else []
    settings, model, words = await discover(settings)
    endpoint = settings.endpoint
    sender = (
        await WorkerPool.start(endpoint, settings.processes) if settings.processes > 1 else connect(endpoint)
    )
    async with contextlib.aclosing(sender):
        yield Bench(settings, sender, words, Workload(settings.dataset, rows, words, model.max_model_len))
