"""The command line of the kernel benchmark."""

import argparse
import sys
from collections.abc import Sequence

import torch

from moeserve_kernels.bench.attention import attention_cases
from moeserve_kernels.bench.case import Case
from moeserve_kernels.bench.compressed import compressor_cases, mhc_cases, prologue_cases, window_cases
from moeserve_kernels.bench.gated_streams import gated_hc_cases, ngram_cases
from moeserve_kernels.bench.gemm import experts_cases, linear_cases, persistent_moe_cases, router_cases
from moeserve_kernels.bench.hybrid import block_attention_cases, block_index_cases, delta_cases
from moeserve_kernels.bench.latent import index_input_cases, indexer_cases, mla_cases, sparse_mla_cases
from moeserve_kernels.bench.timing import CardLimits, median_seconds
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target

OPERATIONS = {
    "linear": linear_cases,
    "router": router_cases,
    "experts": experts_cases,
    "persistent-moe": persistent_moe_cases,
    "attention": attention_cases,
    "mla": mla_cases,
    "sparse-mla": sparse_mla_cases,
    "window-attention": window_cases,
    "window-prologue": prologue_cases,
    "compressor": compressor_cases,
    "index-inputs": index_input_cases,
    "indexer": indexer_cases,
    "mhc": mhc_cases,
    "delta-net": delta_cases,
    "block-attention": block_attention_cases,
    "block-index": block_index_cases,
    "gated-hc": gated_hc_cases,
    "n-gram": ngram_cases,
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moeserve bench kernels",
        description="Time each operation at real shapes, and print a Markdown table. Weights rotate past L2.",
    )
    parser.add_argument(
        "--only", nargs="+", choices=OPERATIONS, default=OPERATIONS, help="operations to time"
    )
    operations = parser.parse_args(argv).only
    if not torch.cuda.is_available():
        print("moeserve: `bench kernels` needs a GPU.", file=sys.stderr)
        return 1
    limits = CardLimits.measure()
    print(
        f"{torch.cuda.get_device_name()}: copies at {limits.bytes_a_second / 1e12:.2f} TB/s; cuBLAS reaches "
        f"{limits.bf16_flops / 1e12:,.0f} TFLOP/s in BF16 and {limits.fp8_flops / 1e12:,.0f} in FP8.\n\n"
        "| Operation | Case | Kernel | µs | TB/s | TFLOP/s | Share of the limit |\n"
        "|---|---|---|--:|--:|--:|--:|"
    )
    selector = Selector(Target.detect("cuda"))
    for operation in operations:
        for case in OPERATIONS[operation](selector):
            print(f"| {operation} | {table_row(case, _time(case), limits)} |", flush=True)
    return 0


def _time(case: Case) -> float:
    return median_seconds(lambda: [call() for call in case.calls]) / len(case.calls)


def table_row(case: Case, seconds: float, limits: CardLimits) -> str:
    """The share is of whichever limit binds: bandwidth or arithmetic."""
    floor = max(
        case.bytes / limits.bytes_a_second, case.flops / (limits.fp8_flops if case.fp8 else limits.bf16_flops)
    )
    rates = f"{case.bytes / seconds / 1e12:.2f} | {case.flops / seconds / 1e12:,.0f}"
    return f"{case.name} | {case.kernel} | {seconds * 1e6:,.1f} | {rates} | {floor / seconds:.0%}"
