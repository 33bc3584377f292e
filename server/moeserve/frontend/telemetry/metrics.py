"""What the server measures: vLLM's series under vLLM's names, and ours under `moeserve_`."""

from collections.abc import Sequence

from moeserve.config import Settings
from moeserve.frontend.telemetry.series import SeriesSet
from moeserve.frontend.telemetry.shared_cells import SharedCells
from moeserve.ipc.protocol import RankLoad, RankReady, Started, StepStats

# vLLM's edges, with finer ones among them.
_FAST = (0.0005, 0.001, 0.002, 0.003, 0.004, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05, 0.075)
_TOKEN_SECONDS = (*_FAST, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_REQUEST_SECONDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5),
    *(10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680),
)
_TOKENS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_IMBALANCE = (1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 2, 3, 4, 8)


class Metrics:
    """The `engine` label is always 0 and covers all ranks, since an endpoint picker reads only one series."""

    def __init__(self, cells: SharedCells, settings: Settings, model_name: str) -> None:
        self._settings = settings
        self._series = series = SeriesSet(cells, {"model_name": model_name, "engine": 0})
        self._declare_counts(series)
        self._declare_latencies(series)
        self._declare_steps(series)
        self._declare_tiers(series)
        self._declare_drafts(series)

    def _declare_counts(self, series: SeriesSet) -> None:
        self._prompt_tokens = series.counter("vllm:prompt_tokens_total", "Prompt tokens, cached or not.")
        self.generation_tokens = series.counter("vllm:generation_tokens_total", "Tokens generated.")
        self.finished = series.counters(
            "vllm:request_success_total",
            "Sequences that have ended.",
            "finished_reason",
            ("stop", "length", "abort", "error"),
        )
        self.rejections = series.counters(
            "vllm:admission_rejections_total",
            "Requests refused for a full queue or a server that is not ready.",
            "reason",
            ("queued_reqs", "queued_tokens", "request_bytes", "unavailable"),
        )
        self._prompt_length = series.histogram("vllm:request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self._reply_length = series.histogram("vllm:request_generation_tokens", "Reply lengths.", _TOKENS)
        self.longest_reply = series.histogram(
            "vllm:request_max_num_generation_tokens", "The longest reply of each request.", _TOKENS
        )

    def _declare_latencies(self, series: SeriesSet) -> None:
        self._first_token = series.histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.inter_token = series.histogram(
            "vllm:inter_token_latency_seconds", "From one output to the next.", _TOKEN_SECONDS
        )
        self._per_token = series.histogram(
            "vllm:request_time_per_output_token_seconds", "A reply's mean time for a token.", _TOKEN_SECONDS
        )
        self._end_to_end, self._queue, self._prefill, self._decode, self._inference = (
            series.histogram(f"vllm:{name}_seconds", meaning, _REQUEST_SECONDS)
            for name, meaning in (
                ("e2e_request_latency", "From arrival to the last token."),
                ("request_queue_time", "Waiting to be scheduled."),
                ("request_prefill_time", "From being scheduled to the first token."),
                ("request_decode_time", "From the first token to the last."),
                ("request_inference_time", "From being scheduled to the last token."),
            )
        )

    def _declare_steps(self, series: SeriesSet) -> None:
        self._step_tokens = series.histogram("vllm:iteration_tokens_total", "Tokens in a step.", _STEP_TOKENS)
        self._preemptions = series.counter("vllm:num_preemptions_total", "Sequences put back to wait.")
        self._prefix_queries = series.counter("vllm:prefix_cache_queries_total", "Tokens looked up.")
        self._prefix_hits = series.counter("vllm:prefix_cache_hits_total", "Tokens found in the cache.")
        self._step_seconds = series.histogram("moeserve_step_seconds", "The time of a step.", _TOKEN_SECONDS)
        self._floor_seconds = series.counter(
            "moeserve_step_floor_seconds_total", "What the steps' bytes cost at the device's bandwidth."
        )
        self._imbalance = series.histogram(
            "moeserve_expert_imbalance", "The busiest rank's expert load over the mean.", _IMBALANCE
        )
        self._moves = series.counter("moeserve_expert_moves_total", "Experts copied to another rank.")

    def _declare_tiers(self, series: SeriesSet) -> None:
        self._external_queries, self._external_hits = (
            series.counter(f"vllm:external_prefix_cache_{name}_total", meaning)
            for name, meaning in (
                ("queries", "Tokens that the GPU's cache lacked."),
                ("hits", "Tokens loaded from host memory or a prefill worker."),
            )
        )
        self._tier_hits = series.counters(
            "moeserve_cached_tokens_total", "Prompt tokens not computed.", "tier", ("gpu", "host", "peer")
        )
        self._handovers = series.counters(
            "moeserve_kv_transfers_total",
            "Pulls from prefill workers.",
            "outcome",
            ("done", "refused", "failed"),
        )

    def _declare_drafts(self, series: SeriesSet) -> None:
        drafts = self._settings.runner.speculative_config
        self._drafts = series.counter("vllm:spec_decode_num_drafts_total", "Drafts checked.")
        self._draft_tokens = series.counter("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.")
        self._accepted = series.counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens kept.")
        self._accepted_by_position = series.counters(
            "vllm:spec_decode_num_accepted_tokens_per_pos_total",
            "Draft tokens kept, by their place in the draft.",
            "position",
            map(str, range(drafts.num_speculative_tokens if drafts else 0)),
        )

    def record_start(self, started: Started, prompt_tokens: int, since_arrival: float) -> None:
        self._prompt_tokens.add(prompt_tokens)
        self._prompt_length.observe(prompt_tokens)
        self._first_token.observe(since_arrival)
        self._queue.observe(started.queue_seconds)
        self._prefill.observe(started.prefill_seconds)

    def record_finish(
        self, started: Started, tokens: int, decode_seconds: float, since_arrival: float
    ) -> None:
        self._reply_length.observe(tokens)
        self._decode.observe(decode_seconds)
        self._inference.observe(started.prefill_seconds + decode_seconds)
        self._end_to_end.observe(since_arrival)
        if tokens > 1:
            self._per_token.observe(decode_seconds / (tokens - 1))

    def record_step(self, stats: StepStats) -> None:
        self._step_tokens.observe(stats.tokens)
        self._step_seconds.observe(stats.seconds)
        self._floor_seconds.add(stats.floor_seconds)
        self._preemptions.add(stats.preemptions)
        self._prefix_queries.add(stats.prefix_queries)
        self._prefix_hits.add(stats.prefix_hits)
        if stats.prefix_queries:
            self._external_queries.add(stats.prefix_queries - stats.prefix_hits)
            self._external_hits.add(stats.host_hits + stats.peer_hits)
            for tier, tokens in (
                ("gpu", stats.prefix_hits),
                ("host", stats.host_hits),
                ("peer", stats.peer_hits),
            ):
                self._tier_hits[tier].add(tokens)
        for outcome, count in stats.handovers.items():
            self._handovers[outcome].add(count)
        if stats.expert_imbalance is not None:
            self._imbalance.observe(stats.expert_imbalance)
        if stats.expert_moves:
            self._moves.add(stats.expert_moves)
        if stats.drafts:
            self._drafts.add(stats.drafts)
            self._draft_tokens.add(stats.draft_tokens)
            self._accepted.add(sum(stats.accepted_by_position))
            by_position = zip(self._accepted_by_position.values(), stats.accepted_by_position, strict=False)
            for counter, accepted in by_position:
                counter.add(accepted)

    def render(self, ready: bool, ranks: Sequence[RankReady], loads: Sequence[RankLoad]) -> str:
        lines = self._series.gauge_lines("moeserve_ready", "1 while new requests are taken.", ({}, ready))
        return "\n".join(
            [*lines, *self._load_lines(loads), *self._cache_lines(ranks), *self._series.lines(), ""]
        )

    def _load_lines(self, loads: Sequence[RankLoad]) -> list[str]:
        gauge = self._series.gauge_lines
        lines = []
        for field, vllm_name, meaning, divisor in (
            ("running", "num_requests_running", "Sequences in the batch.", 1),
            ("waiting", "num_requests_waiting", "Sequences waiting to be scheduled.", 1),
            ("cache_usage", "kv_cache_usage_perc", "The share of the cache in use, 0 to 1.", len(loads) or 1),
        ):
            values = [getattr(load, field) for load in loads]
            by_rank = (({"rank": rank}, value) for rank, value in enumerate(values))
            lines += gauge(f"vllm:{vllm_name}", meaning, ({}, sum(values) / divisor))
            lines += gauge(f"moeserve_rank_{field}", meaning, *by_rank)
        return lines

    def _cache_lines(self, ranks: Sequence[RankReady]) -> list[str]:
        if not ranks:
            return []
        labels = {
            "block_size": ranks[0].page_size,
            "num_gpu_blocks": sum(rank.num_pages for rank in ranks),
            "cache_dtype": self._settings.cache.kv_cache_dtype,
            "enable_prefix_caching": self._settings.scheduler.enable_prefix_caching,
        }
        return self._series.gauge_lines("vllm:cache_config_info", "The cache's shape.", (labels, 1))
