"""Samples the server's Prometheus page during a run: its queue, its cache and its accepted drafts."""

import asyncio
import time
from collections import defaultdict

import aiohttp
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from moeserve_loadtest.clients.http import open_session
from moeserve_loadtest.results.result import ServerSeries
from moeserve_loadtest.settings import Endpoint

SERIES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "cache",
    "vllm:gpu_cache_usage_perc": "cache",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:token_usage": "cache",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "position",
}
SHORTEST_PERIOD = 0.25
SAMPLES_PER_RUN = 200  # the period grows with the run, so a long one stores little more than this
TIMEOUT_SECONDS = 5.0


class Sample(Struct):
    at: float
    values: dict[str, float]


def parse(page: str) -> dict[str, float]:
    """Adds up the engines, except for their cache use, which is averaged."""
    # The parser is slow, and would otherwise stall the streams for a page of histograms.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(SERIES)))
    found: dict[str, list[float]] = defaultdict(list)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if sample.name in SERIES and abs(sample.value) < float("inf"):
                found[SERIES[sample.name] + sample.labels.get("position", "")].append(sample.value)
    return {name: sum(values) / (len(values) if name == "cache" else 1) for name, values in found.items()}


class Scraper:
    """Samples from entry to exit. A server with no such page leaves no samples."""

    def __init__(self, url: str | None, endpoint: Endpoint) -> None:
        # The key is the server's, so it goes to no other address.
        is_own = url is not None and url.startswith(f"{endpoint.base_url}/")
        self._url, self._endpoint = url, endpoint if is_own else replace(endpoint, headers={})
        self._samples: list[Sample] = []

    async def __aenter__(self) -> "Scraper":
        self._session = open_session(self._endpoint, TIMEOUT_SECONDS)
        await self._sample()
        self._task = asyncio.create_task(self._poll())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        if self._samples:
            await self._sample()
        await self._session.close()

    def series(self, start: float) -> ServerSeries | None:
        if not self._samples:
            return None

        def column(name: str) -> list[float]:
            values = [sample.values.get(name) for sample in self._samples]
            return [value or 0.0 for value in values] if values[-1] is not None else []

        times = [round(max(sample.at - start, 0.0), 3) for sample in self._samples]
        return ServerSeries(times, column("running"), column("waiting"), column("cache"))

    def counter_figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        if (preemptions := self._increase("preemptions")) is not None:
            figures["preemptions"] = preemptions
        drafts, drafted = self._increase("drafts"), self._increase("draft_tokens")
        if drafts and drafted:
            accepted = self._increase("accepted") or 0
            figures |= {
                "spec_decode_acceptance_rate": 100 * accepted / drafted,
                "spec_decode_acceptance_length": 1 + accepted / drafts,
                "spec_decode_num_drafts": drafts,
                "spec_decode_draft_tokens": drafted,
                "spec_decode_accepted_tokens": accepted,
            }
        return figures

    def acceptance_by_position(self) -> list[float]:
        """The share of all drafts whose token at each position was accepted."""
        rates: list[float] = []
        drafts = self._increase("drafts")
        while drafts and (accepted := self._increase(f"position{len(rates)}")) is not None:
            rates.append(accepted / drafts)
        return rates

    def _increase(self, counter: str) -> int | None:
        if len(self._samples) < 2 or counter not in self._samples[-1].values:
            return None
        increase = round(self._samples[-1].values[counter] - self._samples[0].values.get(counter, 0.0))
        return increase if increase >= 0 else None  # the server restarted

    async def _poll(self) -> None:
        while self._samples:
            elapsed = time.perf_counter() - self._samples[0].at
            await asyncio.sleep(max(SHORTEST_PERIOD, elapsed / SAMPLES_PER_RUN))
            await self._sample()

    async def _sample(self) -> None:
        if self._url is None:
            return
        try:
            async with self._session.get(self._url, raise_for_status=True) as response:
                values = parse(await response.text())
        except (aiohttp.ClientError, OSError, ValueError):
            return
        if values:
            self._samples.append(Sample(time.perf_counter(), values))
