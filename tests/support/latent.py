"""Specs for the small kernels around sparse attention, tiny or at DeepSeek's own widths."""

import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import FORMATS, plain_format
from moeserve_kernels.ops.attention.compressor import COMPRESS, COMPRESSION_PLANNER, CompressSpec
from moeserve_kernels.ops.attention.mla.synthetic import random_rope
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, CACHE_WRITER, ApplyRopeSpec, CacheWriterSpec
from moeserve_kernels.ops.attention.window import WINDOW_PLANNER, WINDOW_PROLOGUE, PrologueSpec, WindowSpec
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_GATE, NgramGateSpec
from moeserve_kernels.ops.residual.norm import NormSpec


def sparse_parts(target, real):
    """Operations with specs, as V3.2, V4 and V4.1 use them."""

    def random(*shape):
        return probe_rows(target, *shape, seed=len(shape)).float()

    heads, dim, key, turned, channels, ratio = (
        (64, 512, 128, 64, 5120, 128) if real else (6, 64, 32, 16, 256, 6)
    )
    adjacent, halves = (random_rope(target.device, turned, 300, kind) for kind in (True, False))
    last = dim - turned
    format = FORMATS["v4" if real else "v4.1-footer"].resized(dim, turned)
    writer = CacheWriterSpec(format, 5, adjacent, last, random(dim))
    return [
        (APPLY_ROPE, ApplyRopeSpec(heads, dim, adjacent, last, eps=1e-6)),
        (
            APPLY_ROPE,
            ApplyRopeSpec(heads, dim, adjacent, last, backwards=True, output_format=Fp8Format(32, True)),
        ),
        (APPLY_ROPE, ApplyRopeSpec(heads, key, halves, 0)),
        (CACHE_WRITER, writer),
        (
            CACHE_WRITER,
            CacheWriterSpec(plain_format(torch.bfloat16, key), 4, halves, 0, random(key), random(key)),
        ),
        (COMPRESS, CompressSpec(4, dim, True, 2, random(4, 2 * dim), writer)),
        (COMPRESS, CompressSpec(ratio, dim, False)),
        (COMPRESSION_PLANNER, ratio),
        (WINDOW_PLANNER, WindowSpec(ratio, ratio + 1)),
        (WINDOW_PROLOGUE, PrologueSpec(NormSpec(random(channels // 4), 1e-20, Fp8Format(32, True)), writer)),
        (NGRAM_GATE, NgramGateSpec(random(4, channels), 1e-20)),
    ]
