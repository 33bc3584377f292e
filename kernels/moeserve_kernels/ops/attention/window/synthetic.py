"""Sliding-window attention at V4's widths by default, for tests and benchmarks."""

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import FORMATS, CacheFormat
from moeserve_kernels.ops.attention.mla.synthetic import random_rope
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec
from moeserve_kernels.ops.attention.window.reference import WindowAttentionSpec

UE8M0 = Fp8Format(power_of_two=True)


def window_spec(
    target: Target, entries: CacheFormat | str | None, window: CacheFormat | str, ratio: int = 1,
    paged: bool = False, heads: int = 64, ring: int = 131, rope: int = 64, positions: int = 512,
    page_size: int = 128, query_eps: float | None = None, output_format: Fp8Format | None = UE8M0,
) -> WindowAttentionSpec:  # fmt: skip
    kinds = (entries, page_size // ratio), (window, ring)
    caches = tuple((FORMATS[kind] if isinstance(kind, str) else kind, rows) for kind, rows in kinds if kind)
    dim = caches[0][0].channels
    core = SparseSpec(heads, dim, dim**-0.5, caches, paged, 2 * probe_rows(target, heads, seed=5).float())
    angles = random_rope(target.device, rope, positions)
    return WindowAttentionSpec(core, angles, page_size, query_eps, output_format)
