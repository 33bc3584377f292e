"""Launches Hopper's CUDA kernels for sparse MLA: mqa_decode.cu and mqa_wgmma.cu."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.runtime.cuda.launch import Argument, CudaKernel, hopper_refusal

HEADS = 16  # of a block
SPLITS = (8, 4, 2, 1)
# Clusters do not cross GPCs, so they can fill only about this share of the SMs.
CLUSTERED_SHARE = 0.9

# Layers of one shape share their kernels.
_kernel = cache(CudaKernel)


@dataclass(frozen=True)
class Fusions:
    """What V4's attention has around it. RoPE rotates the queries' last channels, and the outputs' back."""

    rope: Rope | None = None
    query_eps: float | None = None  # if given, each query head is first scaled to a mean square of 1
    output_format: Fp8Format | None = None


def probed_tokens(target: Target) -> list[int]:
    """Token counts that reach every size of cluster, whatever the heads."""
    return [1 << power for power in range(target.num_sms.bit_length())]


class MqaDecode:
    """For any `formats` that `gluon_refusal` accepts."""

    source, heads, threads, shared_bytes = "ops/attention/mla/mqa_decode.cu", HEADS, 256, 48 * 1024

    def __init__(
        self, formats: Sequence[CacheFormat], target: Target, fusions: Fusions | None = None
    ) -> None:
        fusions, channels = fusions or Fusions(), formats[0].channels
        self.target, self.rope, output = target, fusions.rope, fusions.output_format
        self.kernels = {
            splits: _kernel(
                self.source, SPLITS=splits, CHANNELS=channels,
                **formats[0].cuda_constants("MAIN"), **formats[-1].cuda_constants("EXTRA"),
                ROTATED=fusions.rope is not None, NORMED=fusions.query_eps is not None,
                EPS=float(fusions.query_eps or 0), FP8_OUTPUT=output is not None,
                POWER_OF_TWO=bool(output and output.power_of_two), THREADS=self.threads,
                SHARED_BYTES=self.shared_bytes,
            )
            for splits in SPLITS
        }  # fmt: skip

    def splits(self, blocks: int) -> int:
        if self.target.deterministic:
            return 1
        room = self.target.num_sms * CLUSTERED_SHARE
        return next((splits for splits in SPLITS if blocks * splits <= room), 1)

    def is_quickest(self, tokens: int, heads: int) -> bool:
        """It is while the largest clusters fit. More tokens than that repay wgmma's longer start."""
        return self.splits(tokens * triton.cdiv(heads, HEADS)) == SPLITS[0]

    def clusters(self, tokens: int, groups: int, splits: int) -> int:
        return tokens

    def __call__(
        self, queries: Tensor, keys: Keys, scale: float, output: Sequence[Tensor], *,
        lses: Tensor | None = None, sinks: Tensor | None = None, rope_positions: Tensor | None = None,
        early: bool = False,
    ) -> None:  # fmt: skip
        """`queries` is [tokens, heads, channels]. `output` is BF16 rows, or FP8 values and their scales.

        With `early`, nothing but the queries was written by the previous kernel.
        """
        tokens, heads, _ = queries.shape
        groups, extra = triton.cdiv(heads, self.heads), keys.extra_index
        splits = self.splits(tokens * groups)
        (scale_bits,) = struct.unpack("I", struct.pack("f", scale))
        self.kernels[splits](
            (self.clusters(tokens, groups, splits) * splits, groups), queries, queries.stride(0), tokens,
            heads, scale_bits, sinks, self.rope.table if self.rope else None, rope_positions, output[0],
            output[-1], lses, *_cache_arguments(keys.cache), keys.index, keys.index.stride(0),
            keys.index.shape[1], keys.counts, keys.slots, keys.width,
            *_cache_arguments(keys.extra_cache or keys.cache), extra, 0 if extra is None else extra.stride(0),
            keys.extra_width, int(early),
        )  # fmt: skip


class MqaWgmma(MqaDecode):
    """For the formats that `wgmma_refusal` accepts. It gives no log-sum-exps."""

    source, heads, threads, shared_bytes = "ops/attention/mla/mqa_wgmma.cu", 64, 384, 208 * 1024

    def clusters(self, tokens: int, groups: int, splits: int) -> int:
        return tokens if splits > 1 else min(tokens, max(self.target.num_sms // groups, 1))


def wgmma_refusal(formats: Sequence[CacheFormat], target: Target) -> str | None:
    def fits(format: CacheFormat) -> bool:
        byte_scales = (
            format.group in (16, 32, 64) and format.scale_type != "float32" and format.scale_lanes == 1
        )
        whole = format.channels == 512 and format.body % 64 == 0 and format.tail_type == "bfloat16"
        return whole and (format.body_type == "bfloat16" or byte_scales)

    if not all(map(fits, formats)):
        return "needs rows of 512 channels, in BF16 or with a byte of scale for every 16 to 64"
    return hopper_refusal(target)


def _cache_arguments(cache: LatentCache) -> tuple[Argument, ...]:
    return cache.pages, cache.pages.stride(0), cache.page_rows, *cache.format.scale_place(cache.page_rows)
