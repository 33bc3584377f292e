"""`moeserve tune`: finds the fastest tiles for a model's experts on this GPU."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table as Printed

from moeserve.cli.flags import parse_settings
from moeserve.engine.startup.footprint import settle_layout
from moeserve.errors import StartupError
from moeserve.loader.expert_shapes import expert_shapes
from moeserve.parallel.records import Steps, by_run, read_steps
from moeserve_kernels.bench.timing import stopwatch
from moeserve_kernels.core.buckets import BUCKETS
from moeserve_kernels.core.selection import NoKernelError, Selector
from moeserve_kernels.core.synthetic import random_like
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.experts import EXPERTS, ExpertsSpec
from moeserve_kernels.ops.moe.experts.fused import FusedExperts
from moeserve_kernels.runtime.triton_launch import compile_ahead
from moeserve_kernels.tuning import schema
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.lookup import Tuning, user_folder
from moeserve_kernels.tuning.search import BucketSearch, Stopwatch, Verdict
from moeserve_kernels.tuning.traffic import Traffic, all_experts


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moeserve tune",
        usage="%(prog)s [MODEL] [options] [flags of `serve`, such as -dp 4 -ep]",
        description="Tune the experts' tiles on this GPU. Only the model's config is read.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--traces", type=Path, action="append", default=[], help="what --record-expert-steps wrote"
    )
    parser.add_argument("--output", type=Path, default=user_folder(), help="the table's folder (%(default)s)")
    parser.add_argument("--again", action="store_true", help="also redo the buckets that the table has")
    args, serve_flags = parser.parse_known_args(argv)
    settings = settle_layout(parse_settings([*serve_flags, "--load-format", "dummy"], other_flags=vars(args)))
    if not (shapes := expert_shapes(settings)):
        raise StartupError("This model has no experts, so there is nothing to tune.")
    traffic = read_traffic(args.traces, shapes, bool(settings.parallel.enable_expert_parallel))
    if not torch.cuda.is_available():
        raise StartupError("Tuning needs a GPU.")

    path, table = _table_to_add_to(args.output, torch.cuda.get_device_name())
    quantize = settings.model.activation_quantization != "none"
    portable = settings.runner.kernel_backend == "portable"
    target = replace(Target.detect("cuda"), quantize_activations=quantize, portable=portable, tuning=Tuning())
    console = Console(markup=False, highlight=False)
    selector = Selector(target, {"experts": settings.runner.moe_backend})
    if args.again:
        # For all shapes before the first save, so that a stopped run does not look finished.
        for shape in shapes:
            _forget(BucketSearch(*_with_random_weights(shape, selector), BUCKETS[0], traffic), table)
    for shape in shapes:
        experts, spec = _with_random_weights(shape, selector)
        searches = [BucketSearch(experts, spec, tokens, traffic) for tokens in BUCKETS]
        searches = [search for search in searches if not is_done(search, table)]
        title = f"{EXPERTS.describe(spec)}, on {experts.name}"
        if done := len(BUCKETS) - len(searches):
            console.print(
                f"{title}: {done} of {len(BUCKETS)} buckets are tuned already. --again redoes them."
            )
        if not searches:
            continue
        console.print(f"Tuning on {_source(traffic, spec)}.")
        with console.status("Compiling"):
            compile_ahead(partial(list, map(BucketSearch.launch_candidates, searches)))
        verdicts = dict(tune(track(searches, "Timing", console=console), stopwatch, table, path))
        console.print(_printed(title, verdicts))
        if any(verdict.is_too_noisy for verdict in verdicts.values()):
            console.print("The noisy buckets are not saved. Run again with nothing else on the GPU.")
    console.print(f"The table is {path}", soft_wrap=True)
    return 0


def tune(
    searches: Iterable[BucketSearch], watch: Stopwatch, table: tables.Table, path: Path
) -> Iterator[tuple[int, Verdict]]:
    """The table is saved after every bucket, so that a stopped run goes on from there."""
    for search in searches:
        verdict = search.run(watch)
        if not verdict.is_too_noisy:  # "the default won" would be final, and overrule a shipped tile
            _save(search, verdict, table, path)
        yield search.load.tokens, verdict


def _save(search: BucketSearch, verdict: Verdict, table: tables.Table, path: Path) -> None:
    for gemm, tile in zip(search.gemms, verdict.tiles, strict=True):
        buckets = table.tiles.setdefault(gemm.tuning_key(search.load), {})
        buckets[search.load.tokens] = schema.fields_of(tile) if verdict.wins else None
    try:
        tables.write_table(path, table)
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None


def is_done(search: BucketSearch, table: tables.Table) -> bool:
    """A bucket whose tile does not exist, as after a slip in editing, is tuned again."""
    load = search.load
    for gemm in search.gemms:
        buckets = table.tiles.get(gemm.tuning_key(load), {})
        if load.tokens not in buckets:
            return False
        stored, allowed = buckets[load.tokens], gemm.allowed_tiles(load)
        if stored is not None and not any(schema.names_tile(stored, tile) for tile in allowed):
            return False
    return True


def _forget(search: BucketSearch, table: tables.Table) -> None:
    for gemm in search.gemms:
        table.tiles.pop(gemm.tuning_key(search.load), None)


def read_traffic(paths: Sequence[Path], shapes: Sequence[ExpertsSpec], shared_experts: bool) -> Traffic:
    """Traces that do not fit are refused, or the synthetic load would stand in for them unnoticed."""
    recordings, ours = read_steps(paths), set(map(all_experts, shapes))
    for path, steps in recordings.items():
        if (theirs := {layer.shape[1] for layer in steps.values()}) and not theirs & ours:
            has, wanted = (" or ".join(map(str, sorted(counts))) for counts in (theirs, ours))
            raise StartupError(f"{path} is of another model: its layers have {has} experts, not {wanted}.")
    runs = by_run(recordings) if shared_experts else [(steps,) for steps in recordings.values()]
    traffic = Traffic([layer for run in runs for layer in _summed_over_ranks(run)])
    if paths and not any(map(traffic.fitting, shapes)):
        raise StartupError("The traces hold no tokens.")
    return traffic


def _summed_over_ranks(recordings: Iterable[Steps]) -> list[np.ndarray]:
    """Every rank's tokens reach the same experts, so a step's load is their sum."""
    by_layer: dict[tuple[str, int], list[np.ndarray]] = {}
    for recording in recordings:
        for name, layer in recording.items():
            by_layer.setdefault((name, layer.shape[1]), []).append(layer)
    return [np.sum([x[: min(map(len, ranks))] for x in ranks], axis=0) for ranks in by_layer.values()]


def _table_to_add_to(folder: Path, device: str) -> tuple[Path, tables.Table]:
    """A folder that cannot take the results is refused before any time goes into them."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    empty = tables.new_table(device)
    path = folder / tables.file_name(empty)
    try:
        table = tables.read_table(path) if path.exists() else empty
        if (table.device, table.triton) != (empty.device, empty.triton):
            raise ValueError(f"it is for {table.device!r} and Triton {table.triton}")
    except ValueError as error:
        raise StartupError(f"Cannot add to {path}, so move it away: {error}.") from None
    return path, table


def _source(traffic: Traffic, spec: ExpertsSpec) -> str:
    if layers := traffic.fitting(spec):
        return f"the traces (layers: {len(layers)}, steps: {max(map(len, layers)):,})"
    return "a skewed synthetic load"


def _with_random_weights(shape: ExpertsSpec, selector: Selector) -> tuple[FusedExperts, ExpertsSpec]:
    weights = (shape.gate, shape.up, shape.down)
    gate, up, down = (random_like(weight, selector.target.device, i) for i, weight in enumerate(weights))
    spec = replace(shape, gate=gate, up=up, down=down)
    try:
        experts = selector.build(EXPERTS, spec)
    except NoKernelError as error:
        raise StartupError(str(error)) from None
    if not isinstance(experts, FusedExperts):
        raise StartupError(f"These experts run on the {experts.name} kernel, which has nothing to tune.")
    return experts, spec


def _printed(title: str, verdicts: dict[int, Verdict]) -> Printed:
    printed = Printed("tokens", "default µs", "tuned µs", "noise µs", "speed-up", "kept", title=title)
    for tokens, verdict in verdicts.items():
        times = verdict.default_seconds, verdict.tuned_seconds, verdict.noise_seconds
        figures = (f"{1e6 * seconds:.1f}" for seconds in times)
        printed.add_row(str(tokens), *figures, f"{times[0] / times[1]:.2f}", _kept(verdict))
    return printed


def _kept(verdict: Verdict) -> str:
    if not verdict.outputs_match:
        return "no: wrong output"
    return "yes" if verdict.wins else "no: too noisy" if verdict.is_too_noisy else "no"
