"""The command line of `moeserve inspect`, and its report as text."""

import argparse
import math
from collections.abc import Sequence

import msgspec

from moeserve.cli.flags import parse_command_line
from moeserve.cli.inspection.cards import CARDS, find_card
from moeserve.cli.inspection.report import InspectReport, inspect
from moeserve.engine.startup.footprint import WORKING_BYTES, ParallelLayout, RankMemory
from moeserve.errors import StartupError

GIB = 2**30


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moeserve inspect",
        usage="%(prog)s [MODEL] [--gpu NAME] [--gpu-memory GIB] [--json] [flags of `moeserve serve`]",
        description="Describe a checkpoint and what serving it takes. It downloads no weights.",
        allow_abbrev=False,
    )
    names = ", ".join(card.name for card in CARDS)
    parser.add_argument("--gpu", metavar="NAME", help=f"{names} (default: this machine's, or else H100)")
    parser.add_argument("--gpu-memory", metavar="GIB", type=float, help="in place of that GPU's own memory")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    options, serve_flags = parser.parse_known_args(argv)
    card = find_card(options.gpu)
    if options.gpu_memory is not None:
        if not 0 < options.gpu_memory < math.inf:
            raise StartupError("--gpu-memory must be a positive number of GiB.")
        card = card._replace(memory_bytes=int(options.gpu_memory * GIB))
    settings, remarks = parse_command_line(serve_flags, {}, vars(options))
    report = inspect(settings, card, remarks)
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if options.json else _text(report))
    return 0


def _text(report: InspectReport) -> str:
    architecture = [
        (
            "parameters",
            f"{_count(report.parameters)}, of which a token uses {_count(report.active_parameters)}",
        ),
        *([("vision tower", _count(report.tower_parameters))] if report.tower_parameters else []),
        *((key, f"{value:,}") for key, value in report.sizes.items()),
        ("longest context", f"{report.max_length:,}"),
    ]
    if report.host_table_bytes:
        architecture.append(("tables in host memory", f"{_size(report.host_table_bytes)} for each node"))
    if drafts := report.drafts:
        architecture.append(("drafts", f"{drafts.num_speculative_tokens} a step, by {drafts.method}"))
    formats = [(each.modules, f"× {each.count}", each.format) for each in report.formats]
    kernels = [
        (each.operation, each.shape, f"× {each.layers}", each.kernel, _reasons(each.declined))
        for each in report.kernels
    ]
    gpu = f"{report.gpu} ({_size(report.gpu_bytes)})"
    smallest = _memory(report.smallest) if report.smallest else [("none",)]
    if report.smallest == report.memory:
        smallest = smallest[:1]
    sections: dict[str, Sequence[tuple[str, ...]]] = {
        f"{report.model}: {report.model_type}": architecture,
        f"Formats, going by the {report.formats_from} (quantisation: {report.quantization})": formats,
        f"Kernels on {report.gpu}": kernels,
        f"Memory of each {gpu}": _memory(report.memory),
        f"Smallest layout with room for {report.context:,} tokens": smallest,
        "Flags": [(remark,) for remark in report.remarks],
    }
    return "\n\n".join(f"{title}\n{_table(rows)}" for title, rows in sections.items() if rows)


def _memory(memory: RankMemory) -> list[tuple[str, ...]]:
    cache = f"{_size(memory.cache_bytes_per_token)} a token"
    if memory.state_bytes_per_sequence:
        cache += f", and {_size(memory.state_bytes_per_sequence)} a sequence"
    room = f"{_size(memory.cache_bytes)} or {memory.cache_tokens:,} tokens"
    return [
        ("layout", _flags(memory.layout) + " (does not fit)" * (not memory.fits)),
        ("weights", _size(memory.weight_bytes)),
        ("working memory", f"{_size(WORKING_BYTES)}, as an allowance"),
        *([("exchanges between ranks", _size(memory.exchange_bytes))] if memory.exchange_bytes else []),
        ("cache", cache),
        ("room for it", room if memory.cache_bytes else "none"),
    ]


def _flags(layout: ParallelLayout) -> str:
    if layout.gpus == 1:
        return "1 GPU"
    flags = f" --data-parallel-size {layout.data_parallel_size}" * (layout.data_parallel_size > 1)
    flags += f" --tensor-parallel-size {layout.tensor_parallel_size}" * (layout.tensor_parallel_size > 1)
    return f"{layout.gpus} GPUs:{flags}" + " --enable-expert-parallel" * layout.enable_expert_parallel


def _reasons(declined: dict[str, str]) -> str:
    return "; ".join(f"not {name}: {reason}" for name, reason in declined.items())


def _count(number: int) -> str:
    return f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.1f}M"


def _size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
