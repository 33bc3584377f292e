"""Times the loading of a checkpoint, and compares its memory with `moeserve inspect` and the disk."""

import argparse
import time
from dataclasses import replace

import torch

from moeserve.checkpoint.shards import shard_paths
from moeserve.config.model import ModelSettings
from moeserve.loader.model_loader import ModelLoader
from moeserve.loader.preview import held_bytes, preview
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    settings = ModelSettings(parser.parse_args().folder)
    on_gpu = torch.cuda.is_available()
    target = Target.detect("cuda" if on_gpu else "cpu")
    foreseen = preview(
        ModelLoader(settings), Selector(replace(target, device=torch.device("meta"))), Meshes()
    )
    torch.ones(1, device=target.device)  # starts CUDA

    began = time.perf_counter()
    blueprint = ModelLoader(settings)
    with blueprint.weights(target) as source:
        # Given the preview's choices, the selector neither compiles nor checks any kernel.
        loaded = blueprint.build(source, Selector(target, choices=foreseen.selector.choices), Meshes())
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began

    disk = sum(path.stat().st_size for path in shard_paths(blueprint.folder))
    held = torch.cuda.memory_allocated() if on_gpu else held_bytes(loaded, "cpu")
    print(f"{disk / 1e9:.2f} GB in {seconds:.2f} s: {disk / 1e9 / seconds:.1f} GB/s")
    print(f"held: {held / disk:.3f} of the disk, {held / foreseen.weight_bytes:.3f} of inspect's figure")
    if on_gpu:
        print(f"peak: {torch.cuda.max_memory_allocated() / disk:.3f} of the disk")
        torch.cuda.empty_cache()
        print(f"reserved: {torch.cuda.memory_reserved() / disk:.3f} of the disk")


if __name__ == "__main__":
    main()
