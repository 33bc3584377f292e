"""What a vision tower costs: its blocks in the step's token budget, and its cache and work in memory."""

from functools import partial
from math import isqrt

import torch
from torch import Tensor

from moeserve.engine.runner.roofline import WeighingSelector
from moeserve.engine.startup.memory import Memory
from moeserve.models.vision.tower import Tower
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.plan import Capacity, EncoderCapacity

CACHED_TOKENS = 32_768


def capacity(tower: Tower, weights: WeighingSelector, meshes: Meshes) -> EncoderCapacity:
    """Weight bytes are a proxy for compute time, since tensor cores are twice as fast on half the bits."""
    shape, itemsize = tower.shape, weights.target.dtype.itemsize
    sharing_groups = max(meshes.expert.size // meshes.tensor.size, 1)
    decoder_token = weights.dense_bytes + weights.routed_share * weights.expert_bytes * sharing_groups
    patches = shape.merge**2
    return EncoderCapacity(
        tower.format,
        len(tower.blocks),
        max(CACHED_TOKENS, tower.format.max_tokens),
        linear_cost=patches * shape.block_parameters * itemsize / decoder_token,
        quadratic_cost=patches**2 * 2 * shape.width * itemsize / decoder_token,
    )


def memory(tower: Tower, limits: Capacity, meter: Memory, embeddings: Tensor) -> int:
    """The largest image's work, and a cache full of images that may each be partway through the tower."""
    assert limits.encoder is not None
    largest = min(tower.format.max_tokens, limits.max_model_len)
    channels = max(embeddings.shape[1], tower.shape.merge**2 * tower.shape.width)
    cache = limits.encoder.cache_tokens * channels * embeddings.element_size()
    return cache + meter.peak(partial(_rehearse, tower, largest, embeddings.device))


def warm_up(tower: Tower, device: torch.device) -> None:
    """cuBLAS loads each kernel when it is first used."""
    for tokens in 64, 256, 1024, 2048:
        _rehearse(tower, tokens, device)


@torch.inference_mode()
def _rehearse(tower: Tower, tokens: int, device: torch.device) -> None:
    """One block needs as much memory as all of them."""
    side = (isqrt(tokens - 1) + 1) * tower.shape.merge * tower.shape.patch
    pixels = torch.zeros(side, side, 3, dtype=torch.uint8, device=device)
    tower.project(tower.run(tower.embed(pixels), range(1)))
