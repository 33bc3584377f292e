"""Times launch to first reply, with empty kernel caches and then with what that start compiled.

python -m benchmarks.startup FOLDER [serve's flags] > result.json
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import httpx
import torch
import triton

from moeserve.checkpoint.shards import shard_paths
from tests.support.server import has_ended, running_server, wait_until


def read_into_page_cache(folder: Path) -> None:
    """Else the cold start would time the disk too, and the warm ones would not."""
    for path in shard_paths(folder):
        with path.open("rb") as shard:
            while shard.read(2**26):
                pass


def seconds_to_first_reply(flags: list[str], caches: str) -> float:
    env = {"TRITON_CACHE_DIR": f"{caches}/triton", "CUDA_CACHE_PATH": f"{caches}/cuda"}
    body = {"prompt": [1, 2, 3], "max_tokens": 2, "temperature": 0, "ignore_eos": True}
    began = time.perf_counter()
    with redirect_stdout(sys.stderr), running_server(*flags, env=env) as server:
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=None).raise_for_status()
        seconds = time.perf_counter() - began
        children = server.children().values()
    # A rank that lingers would hold the GPU's memory against the next start.
    wait_until(lambda: all(map(has_ended, children)))
    return round(seconds, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--warm-starts", type=int, default=3)
    args, flags = parser.parse_known_args()
    read_into_page_cache(args.folder)
    with tempfile.TemporaryDirectory() as caches:
        cold, *warm = (
            seconds_to_first_reply([args.folder, *flags], caches) for _ in range(1 + args.warm_starts)
        )
    result = {
        "checkpoint": args.folder.resolve().name,
        "flags": flags,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cold_s": cold,
        "warm_s": warm,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
