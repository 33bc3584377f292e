"""`moeserve place-experts`: turns a recorded load into a placement."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from moeserve.errors import StartupError
from moeserve.parallel.placement import Placement, imbalance
from moeserve.parallel.records import load_files, read_loads, write_placements


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moeserve place-experts",
        description="Spread experts evenly by load, with copies of the hottest.",
    )
    parser.add_argument("recordings", nargs="+", type=Path, help="folders or files from --record-expert-load")
    parser.add_argument("--ranks", type=int, required=True, help="the ranks that will share the experts")
    parser.add_argument("--redundant", type=int, default=0, help="extra copies in each layer (default: 0)")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the file for --expert-placement")
    args = parser.parse_args(argv)
    if args.ranks < 1 or args.redundant < 0:
        parser.error("--ranks must be at least 1, and --redundant at least 0")
    print(_place(args.recordings, args.ranks, args.redundant, args.output))
    return 0


def _place(recordings: Sequence[Path], ranks: int, redundant: int, output: Path) -> str:
    loads = read_loads(recordings)
    before = imbalance([Placement.even(len(load), ranks).rank_loads(load) for load in loads.values()])
    if before is None:
        raise StartupError("The recording holds no tokens: send the server some requests first.")
    if output.resolve() in {path.resolve() for path in load_files(recordings)}:
        raise StartupError(f"The placement would replace the recording {output}: choose another --output.")
    placements = {name: Placement.balanced(load, ranks, redundant) for name, load in loads.items()}
    after = imbalance([placements[name].rank_loads(load) for name, load in loads.items()])
    try:
        kept = write_placements(output, placements)
    except OSError as error:
        raise StartupError(f"Cannot write {output}: {error.strerror}.") from error
    earlier = f", and kept the earlier one as {kept.name}" if kept else ""
    gain = f"the busiest rank goes from {before:.2f}× to {after:.2f}× the mean"
    return f"Wrote {output}{earlier}. On this load, {gain}."
