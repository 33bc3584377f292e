"""Specs for the small kernels around sparse attention, tiny or at DeepSeek's own widths."""

import torch

from moeserve_kernels.compressor import POOL, PoolSpec
from moeserve_kernels.mla.formats import FORMATS, plain_format
from moeserve_kernels.mla.synthetic import random_rope
from moeserve_kernels.ngrams import GATE, GateSpec
from moeserve_kernels.operation import probe_rows
from moeserve_kernels.rotary import TURN, WRITER, TurnSpec, WriterSpec
from moeserve_kernels.rows import Fp8Format
from moeserve_kernels.streams import MIXER, MixerSpec


def sparse_parts(target, real):
    """Operations with specs, as V3.2, V4 and V4.1 use them."""

    def random(*shape):
        return probe_rows(target, *shape, seed=len(shape)).float()

    heads, dim, key, turned, channels, ratio = (
        (64, 512, 128, 64, 5120, 128) if real else (6, 64, 32, 16, 256, 6)
    )
    adjacent, halves = (random_rope(target.device, turned, 300, kind) for kind in (True, False))
    last = dim - turned
    mixing = random(24, 4 * channels) / (4 * channels) ** 0.5
    return [
        (TURN, TurnSpec(heads, dim, adjacent, last, eps=1e-6)),
        (
            TURN,
            TurnSpec(heads, dim, adjacent, last, backwards=True, groups=2, output_format=Fp8Format(32, True)),
        ),
        (TURN, TurnSpec(heads, key, halves, 0)),
        (
            WRITER,
            WriterSpec(
                FORMATS["v4" if real else "v4.1-footer"].resized(dim, turned), 5, adjacent, last, random(dim)
            ),
        ),
        (WRITER, WriterSpec(plain_format(torch.bfloat16, key), 4, halves, 0, random(key), random(key))),
        (POOL, PoolSpec(4, dim, True, 2, random(4, 2 * dim))),
        (POOL, PoolSpec(ratio, dim, False)),
        (MIXER, MixerSpec(4, mixing, 1 + 0.3 * random(24), random(24), 1e-20, 1e-6, 20 if real else 3)),
        (GATE, GateSpec(random(4, channels), 1e-20)),
    ]
