"""The reasons to doubt a run's figures, as sentences."""

from collections.abc import Iterator

from moeserve_loadtest.clients.saturation import Strain
from moeserve_loadtest.results.records import Record
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.settings import Dataset

CLIENT_BOUND = "The load tester may be the bottleneck"
BUSY_CPU = 0.85
NOTICEABLE_LAG_MS = 50.0
NOTICEABLE_STALL_MS = 10.0


def cautions(
    run: Run, records: list[Record], strains: list[Strain], dataset: Dataset, overhead: int
) -> Iterator[str]:
    """`overhead` is the tokens that the server adds to a prompt."""
    if run.interrupted:
        yield "Interrupted: requests that were still open are left out, so throughput is understated."
    if failed := run.figures["failed"]:
        yield f"{failed:,} of {len(records):,} requests failed; throughput and latencies leave them out."
    if not run.figures["completed"]:
        return
    if signs := list(_signs_of_strain(run, strains)):
        yield f"{CLIENT_BOUND}: {'; '.join(signs)}. Give it more --processes, or a machine of its own."
    if any(not record.has_usage for record in records if not record.failure):
        source = (
            "come from the tokenizer" if run.tokenizer_id else "are estimates; --tokenizer would count them"
        )
        yield f"The server reported no usage, so token counts {source}."
    if dataset.name == "random" and dataset.turns is None:
        yield from _random_prompt_cautions(run, dataset, overhead)


def _signs_of_strain(run: Run, strains: list[Strain]) -> Iterator[str]:
    figures = run.figures
    if (cpu := max(strain.cpu for strain in strains)) > BUSY_CPU and figures["duration"] > 1:
        yield f"it used {cpu:.0%} of a core"
    if (lag := figures["p99_send_lag_ms"]) > max(NOTICEABLE_LAG_MS, 0.1 * figures["p99_ttft_ms"]):
        yield f"it sent requests up to {lag:,.0f} ms late"
    stall = 1000 * max(strain.stall for strain in strains)
    if stall > max(NOTICEABLE_STALL_MS, 0.5 * figures["median_itl_ms"]):
        yield f"it read streams up to {stall:,.0f} ms late"


def _random_prompt_cautions(run: Run, dataset: Dataset, overhead: int) -> Iterator[str]:
    completed, total = run.figures["completed"], run.figures["total_input_tokens"]
    asked = (run.input_len or 0) + dataset.prefix_len
    if not dataset.range_ratio and total != asked * completed:
        why = f": its template alone takes {overhead:,}" if overhead >= (run.input_len or 0) else ""
        counted = f"The server counted {total / completed:,.1f} tokens a prompt"
        yield f"{counted}, where {asked:,} were asked for{why}."
    unexpected = run.figures.get("total_cached_tokens", 0) - (dataset.prefix_len + overhead) * completed
    if unexpected > total / 2:
        yield f"{unexpected / total:.0%} of the input came from the prefix cache, besides what prompts share."
