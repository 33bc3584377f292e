"""Rewrites the tables of docs/performance.md and the README's chart: `python -m benchmarks.summarize`.

They come from benchmarks/results/CHECKPOINT.SERVER.h200.json, where SERVER starts with moeserve or vllm.
For another folder or GPU, the tables are printed and no file is changed.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.race import LOADS, RESULTS

DOCS = Path(__file__).parents[1] / "docs"
TABLES = re.compile(r"(?s)(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)")
CHECKPOINTS = {
    "dsv41-flash-slice": "DeepSeek-V4.1-Flash slice",
    "qwen3.8-flash-next-slice-fp8": "Qwen3.8-Flash-Next slice, FP8",
    "qwen3.5-35b-fp8": "Qwen3.5-35B-A3B, FP8",
    "qwen3-30b-fp8": "Qwen3-30B-A3B, FP8",
    "qwen3-30b-fp8-kvfp8": "Qwen3-30B-A3B, FP8, with an FP8 cache",
    "qwen3-30b-nvfp4": "Qwen3-30B-A3B, NVFP4",
    "qwen3.5-35b-fp8-portable": "Qwen3.5-35B-A3B, FP8, with `--kernel-backend portable`",
    "qwen3-30b-fp8-portable": "Qwen3-30B-A3B, FP8, with `--kernel-backend portable`",
    "dsv4-flash-slice": "DeepSeek-V4-Flash slice",
    "dsv32-slice-fp8": "DeepSeek-V3.2 slice, FP8",
    "dsv3-slice-fp8": "DeepSeek-V3 slice, FP8",
}
PUBLISHED_GPU = "h200"
CHARTED_PEER = "vLLM 0.36"
# vLLM had less cache than its default there, and preempted.
UNFAIR = {("qwen3.5-35b-fp8", "1000x1024x128x1000")}
COLUMNS = {
    "Total tok/s": ("total_tok_s", ",.0f"),
    "Median TTFT": ("ttft_p50_ms", ",.0f"),
    "Median TPOT": ("tpot_p50_ms", ".2f"),
    "Median ITL": ("itl_p50_ms", ".2f"),
    "P99 ITL": ("itl_p99_ms", ".1f"),
}
WIN, LOSS = "#2563eb", "#dc2626"

Figures = dict[str, dict[str, float]]  # by load


class Race(NamedTuple):
    checkpoint: str
    ours: Figures
    theirs: Figures
    peer: str | None
    first_reply_s: float | None

    @property
    def title(self) -> str:
        return CHECKPOINTS.get(self.checkpoint, self.checkpoint)

    def ratios(self) -> dict[str, float]:
        """Of total throughput, for each load that both servers ran."""
        both = (load for load in self.ours if load in self.theirs)
        return {load: self.ours[load]["total_tok_s"] / self.theirs[load]["total_tok_s"] for load in both}


class Result(NamedTuple):
    figures: Figures
    version: str = ""  # what follows the server's name in the file's
    first_reply_s: float | None = None


def read_result(folder: Path, checkpoint: str, server: str, gpu: str) -> Result:
    paths = sorted(folder.glob(f"{checkpoint}.{server}*.{gpu}.json"))
    if len(paths) > 1:
        raise SystemExit(f"Keep only one of {' and '.join(map(str, paths))}.")
    if not paths:
        return Result({})
    content = json.loads(paths[0].read_text())
    found = {entry["load"]: entry for entry in content["loads"]}
    loads = [load for load in [*LOADS, *found] if load in found and (checkpoint, load) not in UNFAIR]
    figures = {load: found[load] for load in loads}
    version = paths[0].name.removeprefix(f"{checkpoint}.{server}").removesuffix(f".{gpu}.json")
    return Result(figures, version, content.get("first_reply_s"))


def read_races(folder: Path, gpu: str = PUBLISHED_GPU) -> list[Race]:
    """The published checkpoints in their order, and then any others."""
    names = {path.name.rpartition(".moeserve")[0] for path in folder.glob(f"*.moeserve*.{gpu}.json")}
    races = []
    for checkpoint in [*CHECKPOINTS, *sorted(names - CHECKPOINTS.keys())]:
        ours, theirs = (read_result(folder, checkpoint, server, gpu) for server in ("moeserve", "vllm"))
        peer = "vLLM " + re.sub(r"^0(?=\d)", "0.", theirs.version) if theirs.figures else None
        if ours.figures:
            races.append(Race(checkpoint, ours.figures, theirs.figures, peer, ours.first_reply_s))
    return races


def table(race: Race) -> str:
    ratios = race.ratios()
    rows = [["Load", *[f"÷ {race.peer}"] * bool(ratios), *COLUMNS]]
    rows.append(["---", *["--:"] * (len(rows[0]) - 1)])
    for load, ours in race.ours.items():
        sides = [ours, race.theirs[load]] if load in ratios else [ours]
        cells = [" / ".join(format(side[key], style) for side in sides) for key, style in COLUMNS.values()]
        if load.split("x")[2] == "2":  # a reply of two tokens has one gap, which is no decode step
            cells[2:] = [""] * len(cells[2:])
        ratio = f"**{ratios[load]:.2f}×**" if load in ratios else ""
        rows.append([LOADS.get(load, load), *[ratio] * bool(ratios), *cells])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    start = f" moeserve first replied {race.first_reply_s:.0f} s after launch." if race.first_reply_s else ""
    return f"### {race.title}\n\n`{race.checkpoint}`.{start}\n\n{lines}"


def page(text: str, races: list[Race]) -> str:
    return TABLES.sub(lambda _: "".join(f"\n{table(race)}" for race in races) + "\n", text)


def chart(races: list[Race]) -> Figure:
    """A panel for each checkpoint, with a bar for each load."""
    charted = [race for race in races if race.peer == CHARTED_PEER and race.ratios()]
    if not charted:
        raise SystemExit(f"There is nothing to chart: moeserve and {CHARTED_PEER} have no load in common.")
    raced = [load for race in charted for load in race.ratios()]
    loads = [load for load in dict.fromkeys([*LOADS, *raced]) if load in raced]
    figure = Figure(figsize=(11, 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(charted), sharex=True, sharey=True, squeeze=False)[0]
    for axes, race in zip(panels, charted, strict=True):
        ratios = race.ratios()
        colours = [WIN if ratio >= 1 else LOSS for ratio in ratios.values()]
        bars = axes.barh([loads.index(load) for load in ratios], list(ratios.values()), color=colours)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(bars, fmt="%.2f×", size=8, padding=3, bbox=backing)
        axes.axvline(1, color="black", linewidth=1, linestyle="--")
        axes.set_title(race.title, size=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(loads)), [LOADS.get(load, load) for load in loads], size=9)
    panels[0].set_xlim(0, 1.25 * max(1, *(max(race.ratios().values()) for race in charted)))
    panels[0].invert_yaxis()
    title = f"Total tokens a second ÷ {CHARTED_PEER}'s, on an H200. Red is a loss; a gap has no figure."
    figure.suptitle(title, size=11, x=0.01, ha="left")
    return figure


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: benchmarks/results")
    parser.add_argument("--gpu", default=PUBLISHED_GPU, help="as given to the race (default: %(default)s)")
    args = parser.parse_args(argv)
    if not (races := read_races(args.results, args.gpu)):
        parser.error(f"{args.results} has no CHECKPOINT.moeserve.{args.gpu}.json")
    if (args.results.resolve(), args.gpu) != (RESULTS.resolve(), PUBLISHED_GPU):
        print("\n".join(map(table, races)), end="")
        return
    document, picture = DOCS / "performance.md", DOCS / "images" / "speed.png"
    chart(races).savefig(picture)
    document.write_text(page(document.read_text(encoding="utf-8"), races), encoding="utf-8")
    print(f"Wrote {document} and {picture}.")


if __name__ == "__main__":
    main(sys.argv[1:])
