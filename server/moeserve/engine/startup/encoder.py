"""What a vision tower costs: its blocks in the step's token budget, and its cache and work in memory."""

import math
from functools import partial

import torch
from torch import Tensor

from moeserve.engine.runner.encoder import ImageEncoder
from moeserve.engine.runner.roofline import WeighingSelector
from moeserve.engine.startup.memory import Memory
from moeserve.ipc.images import SLICE_TOKENS, Image
from moeserve.models.vision.tower import Tower
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.plan import Capacity, Encode, EncoderCapacity

CACHED_TOKENS = 32_768
# Within a block, a patch has its activations and its padded query, key and value.
PARTWAY_WIDTHS = 4.5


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


def memory(encoder: ImageEncoder, limits: Capacity, meter: Memory, embeddings: Tensor) -> int:
    """The largest image's work, and a cache full of images that may each be partway through a block."""
    assert limits.encoder is not None
    shape = encoder.tower.shape
    channels = max(embeddings.shape[1], math.ceil(PARTWAY_WIDTHS * shape.merge**2 * shape.width))
    cache = limits.encoder.cache_tokens * channels * embeddings.element_size()
    return cache + meter.peak(partial(_rehearse, encoder, _largest(encoder, limits)))


def warm_up(encoder: ImageEncoder, limits: Capacity) -> None:
    """cuBLAS loads each kernel when it is first used, and the allocators grow as they are."""
    for tokens in _largest(encoder, limits), SLICE_TOKENS, 1024, 512, 256, 64:
        _rehearse(encoder, tokens)


def _largest(encoder: ImageEncoder, limits: Capacity) -> int:
    return min(encoder.tower.format.max_tokens, limits.max_model_len)


@torch.inference_mode()
def _rehearse(encoder: ImageEncoder, tokens: int) -> None:
    """The first block and the last need as much memory as all of them."""
    shape, blocks = encoder.tower.shape, len(encoder.tower.blocks)
    cells = math.isqrt(tokens - 1) + 1
    side = cells * shape.merge * shape.patch
    image = Image(b"", side, side, 0, tokens, memoryview(bytes(3 * side**2)))
    encoder.advance(Encode(image, 0, min(2, blocks) * image.slices, []))
    encoder.advance(Encode(image, blocks * image.slices, (1 + blocks) * image.slices, []))
    encoder.forget(image.key)
