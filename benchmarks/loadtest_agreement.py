"""Puts the same load on a running server with `vllm-rs bench serve` and with ours, and compares the figures.

    python benchmarks/loadtest_agreement.py --base-url URL --random-input-len 256 --num-prompts 32

`vllm-rs` is in vLLM's wheel, and must be on the PATH. Flags other than `--runs` go to both tools.
"""

import argparse
import random
import subprocess
import tempfile
from pathlib import Path

from moeserve_loadtest.cli.main import main as bench

COMMON = ["--dataset-name", "random", "--percentile-metrics", "ttft,tpot,itl,e2el", "--disable-tqdm"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = Path(folder, "vllm"), Path(folder, "moeserve")
        theirs.mkdir()
        for run in range(args.runs):
            # A new seed each time keeps vLLM's prompts out of the prefix cache.
            seed = str(random.randrange(1 << 30))
            words = ["serve", *COMMON, *flags, "--seed", seed, "--save-result", "--result-filename"]
            command = ["vllm-rs", "bench", *words, str(theirs / f"{run}.json")]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            if status := bench([*words, str(ours / f"{run}.json")]):
                return status
        return bench(["compare", str(theirs), str(ours)])


if __name__ == "__main__":
    raise SystemExit(main())
