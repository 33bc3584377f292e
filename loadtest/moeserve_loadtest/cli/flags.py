"""The flags of `moeserve bench`. Where `vllm bench serve` has one for the purpose, it has the same name."""

import argparse
from pathlib import Path
from typing import Any

from moeserve_loadtest.cli import values
from moeserve_loadtest.results.compare import COMPARED, GATED

BACKENDS = ("openai", "openai-chat", "grpc", "grpc-chat", "vllm", "sglang")
DATASETS = ("random", "random-mm", "prefix_repetition", "sharegpt", "custom", "timed_trace")
SAMPLING = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "repetition_penalty": float,
    "logprobs": int,
}
UNNEEDED_SWITCHES = ("--trust-remote-code", "--skip-chat-template", "--no-steady-state")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moeserve bench", description="Measure any OpenAI-compatible server, or moeserve over gRPC."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    _add_run_flags(command("serve", "put one load on a server and print its figures"), sweep=False)
    _add_run_flags(command("sweep", "run a grid of loads, or find the highest rate that holds"), sweep=True)
    _add_report_flags(command("report", "make an HTML page, Markdown or CSV from results"))
    _add_compare_flags(command("compare", "show the ratios between two results"))
    command("kernels", "time the GPU kernels against the hardware's limits")
    return parser


def _add_run_flags(parser: argparse.ArgumentParser, sweep: bool) -> None:
    _add_server_flags(parser.add_argument_group("server"))
    _add_load_flags(parser.add_argument_group("load"), sweep)
    _add_workload_flags(parser.add_argument_group("workload"))
    _add_result_flags(parser.add_argument_group("results"))
    sampling = parser.add_argument_group("sampling (sent only if given)")
    for name, kind in SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="X")
    sampling.add_argument(
        "--extra-body", type=values.json_object, default={}, metavar="JSON", help="more fields"
    )
    for flag in UNNEEDED_SWITCHES:
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--tokenizer-mode", help=argparse.SUPPRESS)


def _add_server_flags(group: Any) -> None:
    add = group.add_argument
    add("--base-url", metavar="URL", help="such as http://localhost:8000 or grpc://localhost:50051")
    add("--host", default="127.0.0.1", help="used without --base-url (default: %(default)s)")
    add("--port", type=values.count, help="default: 8000, or 50051 for gRPC")
    add("--backend", choices=BACKENDS, help="default: openai, the completions route")
    add("--endpoint", metavar="PATH", help="default: /v1/completions or /v1/chat/completions")
    add("--model", help="default: the first that the server lists")
    add("--served-model-name", metavar="NAME", help="the name in requests, if it is not --model")
    add("--tokenizer", help="a folder, tokenizer.json or Hugging Face name (default: the model's)")
    add("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY")
    add("--header", type=values.header, nargs="+", action="extend", default=[], metavar="NAME=VALUE")
    add("--insecure", action="store_true", help="accept any TLS certificate")
    add("--metrics-url", metavar="URL", help="default: /metrics on an HTTP server; 'none' turns it off")
    add(
        "--ready-check-timeout-sec",
        type=values.at_least_zero,
        default=0,
        metavar="S",
        help="wait for start-up",
    )
    add("--request-timeout", type=values.positive, default=6 * 3600, metavar="S", help="default: 6 hours")


def _add_load_flags(group: Any, sweep: bool) -> None:
    def axis(*flags: str, kind: Any, many: Any = values.listed, **options: Any) -> None:
        """In a sweep, these flags take lists."""
        if sweep:
            add(*flags, type=many(kind), nargs="+", **options)
        else:
            add(*flags, type=lambda text: [kind(text)], nargs=1, **options)

    add = group.add_argument
    inputs = ("--input-len", "--random-input-len", "--prefix-repetition-suffix-len")
    named = ("random", "prefix-repetition", "sharegpt", "custom")
    outputs = ("--output-len", *(f"--{dataset}-output-len" for dataset in named))
    axis("--max-concurrency", kind=values.count, metavar="N", help="the most requests open at once")
    axis(
        "--request-rate", kind=values.rate, metavar="R", help="arrivals a second (default: inf, all at once)"
    )
    axis(
        *inputs,
        kind=values.count,
        many=values.lengths,
        metavar="N",
        help="tokens in a random prompt (default: 1024; 256 for prefix_repetition)",
    )
    axis(
        *outputs,
        kind=values.output_length,
        many=values.lengths,
        metavar="N",
        help="tokens asked for (default: 128, or the file's)",
    )
    add("--num-prompts", type=values.count, metavar="N", help="requests or conversations in a run")
    add("--duration", type=values.positive, metavar="S", help="start no request after this many seconds")
    add(
        "--burstiness",
        type=values.rate,
        default=1.0,
        metavar="B",
        help="1 is Poisson, less is burstier, inf even",
    )
    add("--ramp-up-strategy", choices=("linear", "exponential"))
    add("--ramp-up-start-rps", type=values.positive, metavar="R")
    add("--ramp-up-end-rps", type=values.positive, metavar="R")
    add(
        "--num-warmups", type=values.whole, default=0, metavar="N", help="unmeasured requests before each run"
    )
    add("--num-runs", "--repeats", type=values.count, default=1, metavar="N", help="repeats of each load")
    add("--processes", type=values.count, default=1, metavar="N", help="processes that read the streams")
    if sweep:
        add("--find-max-rate", action="store_true", help="search for the highest rate that meets --goodput")
        add(
            "--attainment",
            type=values.percent,
            default=99,
            metavar="PCT",
            help="the share that must (default: 99)",
        )


def _add_workload_flags(group: Any) -> None:
    add, switch = group.add_argument, argparse.BooleanOptionalAction
    add("--dataset-name", choices=DATASETS, help="default: random, or custom with --dataset-path")
    add("--dataset-path", type=Path, metavar="FILE", help="JSON, JSONL or CSV")
    add("--seed", type=values.whole, default=0, help="fixes lengths, order and arrivals, but not the text")
    add(
        "--fresh-prompts", action=switch, help="no: replay the seed's text; yes: also tag a file's first pass"
    )
    add("--ignore-eos", action=switch, help="default: on for random prompts and traces")
    add("--disable-shuffle", action="store_true", help="keep the file's order")
    add(
        "--random-prefix-len",
        "--prefix-repetition-prefix-len",
        type=values.whole,
        metavar="N",
        help="shared tokens before each prompt (default: 0; 256 for prefix_repetition)",
    )
    add("--prefix-repetition-num-prefixes", type=values.count, metavar="N", help="default: 10")
    add(
        "--random-range-ratio",
        type=values.share,
        default=0.0,
        metavar="R",
        help="lengths vary by up to R times",
    )
    add(
        "--random-mm-base-items-per-request",
        type=values.whole,
        metavar="N",
        help="images in a turn (default: 1)",
    )
    add(
        "--random-mm-num-mm-items-range-ratio",
        type=values.fraction,
        metavar="R",
        help="their number varies by up to R times",
    )
    add(
        "--random-mm-limit-mm-per-prompt",
        type=values.json_object,
        metavar="JSON",
        help='{"image": N} caps it',
    )
    add(
        "--random-mm-bucket-config",
        type=values.image_sizes,
        metavar="SIZES",
        help="1920x1080, or {(HEIGHT, WIDTH, 1): WEIGHT, ...} (default: 256x256 and 1280x720)",
    )
    add("--multi-turn", action="store_true", help="send conversations, each turn with the replies so far")
    add("--multi-turn-num-turns", type=values.count, metavar="N", help="default: 3, or all that the file has")
    add(
        "--multi-turn-delay-ms",
        type=values.at_least_zero,
        default=0,
        metavar="MS",
        help="the pause between turns",
    )
    add("--per-turn-input-len", type=values.whole, metavar="N", help="random tokens in each later turn")
    add("--self-timed", action=switch, help="follow a trace's timestamps (default: yes)")
    add("--timed-trace-sec-multiplier", type=values.positive, default=1.0, metavar="X", help="0.001 for ms")
    add(
        "--timed-trace-chunk-hash-size",
        type=values.count,
        metavar="N",
        help="tokens a hash id (default: inferred)",
    )


def _add_result_flags(group: Any) -> None:
    add = group.add_argument
    add(
        "--goodput",
        type=values.objective,
        nargs="+",
        default=[],
        metavar="NAME:MS",
        help="ttft, tpot or e2el",
    )
    add("--percentile-metrics", type=values.listed(values.latency_name), metavar="LIST", help="default: all")
    add(
        "--metric-percentiles",
        type=values.listed(values.percent),
        default=[99],
        metavar="LIST",
        help="default: 99",
    )
    add("--label", help="names the run in reports")
    add("--metadata", type=values.pair, nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    add("--save-result", action="store_true", help="write a result file (a sweep always does)")
    add("--save-detailed", action="store_true", help="also keep every gap and reply, and each prompt's start")
    add("--append-result", action="store_true", help="add to the file, rather than set it aside")
    add("--result-dir", type=Path, default=Path(), metavar="FOLDER")
    add("--result-filename", type=Path, metavar="FILE")
    add("--disable-tqdm", "--no-progress", action="store_true", help="show no progress")


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULT", help="files or folders of results, ours or vLLM's")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: report.html, or the terminal for other formats",
    )
    add("--format", choices=("html", "markdown", "csv"), help="default: by the output's suffix")
    add("--title", help="default: the model's name")


def _add_compare_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", type=Path, metavar="A", help="the baseline: a result file or a folder of them")
    add("after", type=Path, metavar="B", help="the candidate")
    add("--max-regression", type=values.percent, metavar="PCT", help="exit 1 if B is worse by more than this")
    gated = f"the figures that it checks (default: {' '.join(GATED)})"
    add("--figures", choices=COMPARED, nargs="+", default=GATED, metavar="KEY", help=gated)
    add("--format", choices=("text", "markdown"), default="text")
