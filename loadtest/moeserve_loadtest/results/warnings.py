"""The reasons to doubt a run's figures, as sentences."""

import re
from collections.abc import Iterator, Sequence

from moeserve_loadtest.clients.saturation import Saturation
from moeserve_loadtest.results.points import Point
from moeserve_loadtest.results.records import Record
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.settings import Dataset

CLIENT_BOUND = "The load tester may be the bottleneck"
BUSY_CPU = 0.85
NOTICEABLE_LAG_MS = 50.0
NOTICEABLE_STALL_MS = 10.0
NOTICEABLE_LENGTH_ERROR = 0.02


def find_warnings(
    run: Run, records: list[Record], saturations: list[Saturation], dataset: Dataset, overhead: int
) -> Iterator[str]:
    """`overhead` is the tokens that the server adds to a prompt."""
    if run.interrupted:
        yield "Interrupted: requests that were still open are left out, so throughput is understated."
    if failed := run.figures["failed"]:
        yield f"{failed:,} of {len(records):,} requests failed; throughput and latencies leave them out."
    if not run.figures["completed"]:
        return
    if signs := list(_signs_of_saturation(run, saturations)):
        yield f"{CLIENT_BOUND}: {'; '.join(signs)}. Give it more --processes, or a machine of its own."
    if any(not record.has_usage for record in records if not record.failure):
        source = (
            "come from the tokenizer" if run.tokenizer_id else "are estimates; --tokenizer would count them"
        )
        yield f"The server reported no usage, so token counts {source}."
    if dataset.is_random and dataset.turns is None:
        yield from _random_prompt_warnings(run, dataset, overhead)


def merged(points: Sequence[Point], names: Sequence[str]) -> list[tuple[str, str]]:
    """One warning of each kind, after the loads that it concerns. Its figures are those of the first."""
    kinds: dict[str, dict[str, str]] = {}
    for point, name in zip(points, names, strict=True):
        for warning in (warning for run in point.runs for warning in run.warnings):
            kind = re.sub(r"\d[\d,.]*", "", warning.partition(":")[0]).rstrip(".")
            kinds.setdefault(kind, {}).setdefault(name, warning)
    return [(_where(list(found), len(points)), next(iter(found.values()))) for found in kinds.values()]


def _where(names: list[str], total: int) -> str:
    if len(names) == 1:
        return names[0]
    return f"{'All' if len(names) == total else f'{len(names)} of'} {total} loads, such as {names[0]}"


def _signs_of_saturation(run: Run, saturations: list[Saturation]) -> Iterator[str]:
    figures = run.figures
    if (cpu := max(saturation.cpu for saturation in saturations)) > BUSY_CPU and figures["duration"] > 1:
        yield f"it used {cpu:.0%} of a core"
    if (lag := figures["p99_send_lag_ms"]) > max(NOTICEABLE_LAG_MS, 0.1 * figures["p99_ttft_ms"]):
        yield f"it sent requests up to {lag:,.0f} ms late"
    stall = 1000 * max(saturation.stall for saturation in saturations)
    if stall > max(NOTICEABLE_STALL_MS, 0.5 * figures["median_itl_ms"]):
        yield f"it read streams up to {stall:,.0f} ms late"


def _random_prompt_warnings(run: Run, dataset: Dataset, overhead: int) -> Iterator[str]:
    completed, total = run.figures["completed"], run.figures["total_input_tokens"]
    asked = (run.input_len or 0) + dataset.prefix_len
    is_fixed = not (dataset.range_ratio or dataset.pictures)  # only the server knows an image's tokens
    if is_fixed and abs(total / completed - asked) > max(1, NOTICEABLE_LENGTH_ERROR * asked):
        why = f": its template alone takes {overhead:,}" if overhead >= (run.input_len or 0) else ""
        counted = f"The server counted {total / completed:,.1f} tokens a prompt"
        yield f"{counted}, where {asked:,} were asked for{why}."
    unexpected = run.figures.get("total_cached_tokens", 0) - (dataset.prefix_len + overhead) * completed
    if unexpected > total / 2:
        yield f"{unexpected / total:.0%} of the input came from the prefix cache, besides what prompts share."
