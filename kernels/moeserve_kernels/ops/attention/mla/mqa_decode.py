"""Launches Hopper's CUDA kernels for sparse MLA: mqa_decode.cu and mqa_wgmma.cu."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.runtime.cuda.launch import (
    Argument,
    CudaKernel,
    float_bits,
    hopper_refusal,
    shared_kernel,
)

MOST_SPLITS = 8
# Clusters do not cross GPCs, so they can fill only about this share of the SMs.
CLUSTERED_SHARE = 0.9


@dataclass(frozen=True)
class Fusions:
    """What V4's attention has around it. RoPE rotates the queries' last channels, and the outputs' back."""

    rope: Rope | None = None
    query_eps: float | None = None  # if given, each query head is first scaled to a mean square of 1
    output_format: Fp8Format | None = None


def probed_tokens(heads: int, target: Target) -> list[int]:
    """Token counts that reach every size of cluster, and a second wave."""
    sms, groups = target.num_sms, triton.cdiv(heads, MqaWgmma.job_heads)
    powers = (1 << power for power in range(sms.bit_length() - 1))
    # Clusters of three and of two serve ranges so narrow that they may hold no power of two.
    fullest = int(sms * CLUSTERED_SHARE) // (3 * groups), sms // (2 * groups)
    return sorted({*powers, *filter(None, fullest), sms * 3 // 2 + 1})


class MqaDecode:
    """For any `formats` that `gluon_refusal` accepts."""

    source, job_heads = "ops/attention/mla/mqa_decode.cu", 16
    cluster_sizes: tuple[int, ...] = MOST_SPLITS, 4, 2

    def __init__(
        self, formats: Sequence[CacheFormat], heads: int, target: Target, fusions: Fusions | None = None
    ) -> None:
        fusions = fusions or Fusions()
        self.target, self.rope, output = target, fusions.rope, fusions.output_format
        self.groups, self.quantized = triton.cdiv(heads, self.job_heads), formats[0].body_type != "bfloat16"
        self.constants: dict[str, float] = {
            "CHANNELS": formats[0].channels, **formats[0].cuda_constants("MAIN"),
            **formats[-1].cuda_constants("EXTRA"), "ROTATED": fusions.rope is not None,
            "NORMED": fusions.query_eps is not None, "EPS": float(fusions.query_eps or 0),
            "FP8_OUTPUT": output is not None, "POWER_OF_TWO": bool(output and output.power_of_two),
        }  # fmt: skip

    def splits(self, tokens: int) -> int:
        def fit(splits: int) -> bool:
            room = self.resident() * self.target.num_sms * (CLUSTERED_SHARE if splits > 2 else 1)
            return tokens * self.groups * splits <= room

        return 1 if self.target.deterministic else next(filter(fit, self.cluster_sizes), 1)

    def resident(self) -> int:
        """Blocks on an SM. Two with half the tile hide each other's latency, where their registers fit."""
        return 2 if self.groups == 1 and self.quantized and self.constants["CHANNELS"] == 512 else 1

    def kernel(self, tokens: int) -> tuple[CudaKernel, tuple[int, int]]:
        """With its grid."""
        splits = self.splits(tokens)
        kernel = shared_kernel(
            self.source, **self.constants, KEYS=64 // self.resident(), SPLITS=splits, THREADS=256,
            SHARED_BYTES=48 * 1024,
        )  # fmt: skip
        return kernel, (tokens * splits, self.groups)

    def __call__(
        self, queries: Tensor, keys: Keys, scale: float, output: Sequence[Tensor], *,
        lses: Tensor | None = None, sinks: Tensor | None = None, rope_positions: Tensor | None = None,
        early: bool = False,
    ) -> None:  # fmt: skip
        """`queries` is [tokens, heads, channels]. `output` is BF16 rows, or FP8 values and their scales.

        With `early`, nothing but the queries was written by the previous kernel.
        """
        assert keys.width == 1
        (tokens, heads, _), extra = queries.shape, keys.extra_index
        kernel, grid = self.kernel(tokens)
        kernel(
            grid, queries, queries.stride(0), tokens, heads, float_bits(scale), sinks,
            self.rope.table if self.rope else None, rope_positions, output[0], output[-1], lses,
            *_cache_arguments(keys.cache), keys.index, keys.index.stride(0), keys.index.shape[1], keys.counts,
            keys.slots, *_cache_arguments(keys.extra_cache or keys.cache), extra,
            0 if extra is None else extra.stride(0), keys.extra_width, int(early),
        )  # fmt: skip


class MqaWgmma(MqaDecode):
    """For the formats that `wgmma_refusal` accepts."""

    source, job_heads = "ops/attention/mla/mqa_wgmma.cu", 64
    cluster_sizes = MOST_SPLITS, 4, 3, 2

    def resident(self) -> int:
        return 1

    def kernel(self, tokens: int) -> tuple[CudaKernel, tuple[int, int]]:
        jobs, splits, sms = tokens * self.groups, self.splits(tokens), self.target.num_sms
        blocks = jobs * splits if splits > 1 else min(jobs, sms)
        # A last wave that would leave half of the SMs idle is split in two. Long prompts would gain little.
        if jobs > sms and 0 < 2 * (jobs % sms) <= sms and self.quantized and not self.target.deterministic:
            splits = 1 if sms % 2 else 2
        kernel = shared_kernel(
            self.source, **self.constants, KEYS=64, HEAD_GROUPS=self.groups, SPLITS=splits, THREADS=512,
            SHARED_BYTES=(208 if self.constants["CHANNELS"] == 512 else 227) * 1024,
        )  # fmt: skip
        return kernel, (blocks, 1)


def wgmma_refusal(formats: Sequence[CacheFormat], target: Target) -> str | None:
    def fits(format: CacheFormat) -> bool:
        groups = (128,) if format.scale_type == "float32" else (16, 32, 64)
        whole = format.channels in (512, 576) and format.body % 64 == 0 and format.tail_type == "bfloat16"
        return whole and (
            format.body_type == "bfloat16" or (format.group in groups and format.scale_lanes == 1)
        )

    if not all(map(fits, formats)):
        return "needs rows of 512 or 576 channels, in BF16 or in the quantised formats of V3.2, V4 and V4.1"
    return hopper_refusal(target)


def _cache_arguments(cache: LatentCache) -> tuple[Argument, ...]:
    """The multiplier and the shift divide any row below 2^31 exactly by the rows of a page."""
    rows = cache.page_rows
    shift = 31 + (rows - 1).bit_length()
    return (
        cache.pages,
        cache.pages.stride(0),
        rows,
        -(-(1 << shift) // rows),
        shift,
        *cache.format.scale_place(rows),
    )
