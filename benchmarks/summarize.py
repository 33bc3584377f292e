"""Prints the serving tables of docs/performance.md from benchmarks/results/."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
BYTES_A_SECOND = 4.3e12
LOADS = {
    "1x1024x256x4": "1 request",
    "8x1024x256x16": "8 requests",
    "32x1024x256x64": "32 requests",
    "256x1024x256x512": "256 requests",
    "1000x1024x128x1000": "1,000 at once",
    "1x8192x2x4": "8k prompt",
    "16x10000x256x16": "16 × 10k prompts",
    "1x32000x64x2": "32k prompt",
}

Race = dict[str, tuple[dict, dict]]  # our figures and vLLM's for each load that both ran on one machine


class Model(NamedTuple):
    """The bytes that a decode step reads."""

    title: str
    dense: float
    experts: float  # all of them
    routed_share: float  # of the experts, for one token
    cached_token: int

    def floor_ms(self, requests: int, context: float) -> float:
        touched = 1 - (1 - self.routed_share) ** requests
        return (
            1e3
            * (self.dense + touched * self.experts + requests * context * self.cached_token)
            / BYTES_A_SECOND
        )


MODELS = {
    "qwen3-30b-fp8": Model("Qwen3-30B-A3B, FP8", 1.553e9, 28.99e9, 8 / 128, 98304),
    "qwen3-30b-nvfp4": Model("Qwen3-30B-A3B, NVFP4", 1.157e9, 16.31e9, 8 / 128, 98304),
    "dsv3-slice-fp8": Model("DeepSeek-V3 slice, FP8", 5.91e9, 21.14e9, 8 / 32, 18432),
}


def read_loads(path: Path) -> dict[str, dict]:
    return {load["load"]: load for load in json.loads(path.read_text())["loads"]}


def races(model: str) -> Iterator[Race]:
    for suffix in ("", "-long-prompts"):
        paths = [RESULTS / f"{model}.{server}{suffix}.h200.json" for server in ("moeserve", "vllm")]
        if paths[0].exists():
            ours, theirs = map(read_loads, paths)
            yield {load: (ours[load], theirs[load]) for load in theirs}


def best_of_vllm(model: str, load: str) -> int:
    """Of every recorded pass and machine, so that a slow host does not flatter us."""
    runs = [run for path in RESULTS.glob(f"{model}.vllm*.json") for run in read_loads(path).values()]
    for path in RESULTS.glob(f"passes/{model}.vllm*.jsonl"):
        runs += map(json.loads, path.read_text().splitlines())
    return max(run["total_tok_s"] for run in runs if run["load"] == load)


def has_itl(load: str) -> bool:
    _, _, reply, _ = map(int, load.split("x"))
    return reply >= 64


def share_of_floor(model: Model, figures: dict) -> str:
    requests, prompt, reply, _ = map(int, figures["load"].split("x"))
    # With 1,000 at once, the median step also carries prompts.
    if requests >= 1000 or not has_itl(figures["load"]):
        return ""
    return f"{model.floor_ms(requests, prompt + reply / 2) / figures['itl_p50_ms']:.0%}"


def print_table(name: str, race: Race) -> None:
    print()
    print(
        "| Load | Total tok/s | Ratio | ÷ vLLM's best | Median TTFT | Median ITL | P99 ITL | Share of floor |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for load, both in race.items():
        ours, theirs = both

        def cell(key: str, style: str, both: tuple[dict, dict] = both) -> str:
            return " / ".join(format(figures[key], style) for figures in both)

        cells = [LOADS[load], cell("total_tok_s", ",")]
        cells.append(f"{ours['total_tok_s'] / theirs['total_tok_s']:.2f}×")
        cells.append(f"**{ours['total_tok_s'] / best_of_vllm(name, load):.2f}×**")
        cells.append(cell("ttft_p50_ms", ",.0f"))
        cells += [cell("itl_p50_ms", ".2f"), cell("itl_p99_ms", ".1f")] if has_itl(load) else ["", ""]
        cells.append(share_of_floor(MODELS[name], ours))
        print("|", " | ".join(cells), "|")


def draw_chart() -> None:
    figure = Figure(figsize=(10, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(MODELS)
    for index, (name, colour) in enumerate(zip(MODELS, ("#2563eb", "#f59e0b", "#10b981"), strict=True)):
        ours = {load: figures for race in races(name) for load, (figures, _) in race.items()}
        ratios = [ours[load]["total_tok_s"] / best_of_vllm(name, load) for load in LOADS]
        places = [i - 0.4 + width * (index + 0.5) for i in range(len(LOADS))]
        axes.bar_label(
            axes.bar(places, ratios, width, label=MODELS[name].title, color=colour), fmt="%.2f", size=8
        )
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="vLLM 0.26.0")
    axes.set_xticks(range(len(LOADS)), LOADS.values(), size=9)
    axes.set_title("Total tokens a second, relative to vLLM, on an H200", loc="left")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=4, loc="upper right")
    figure.savefig(ROOT / "docs" / "images" / "speed.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", action="store_true", help="also redraw the README's chart")
    args = parser.parse_args()
    for name, model in MODELS.items():
        print(f"\n### {model.title}")
        for race in races(name):
            print_table(name, race)
    if args.chart:
        draw_chart()
