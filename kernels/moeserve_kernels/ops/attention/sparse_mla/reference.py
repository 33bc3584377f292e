"""Attention over listed rows of one or two latent caches, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import CacheFormat
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.reference import attend_listed


@dataclass(frozen=True)
class SparseSpec:
    heads: int
    value_dim: int  # a row's first channels are its value
    scale: float
    caches: tuple[tuple[CacheFormat, int], ...]  # the format and the rows to a page: the main one, any extra
    paged: bool = False  # the main cache is read through a page table, and not through lists
    sinks: Tensor | None = None  # [heads] float32: a score that adds to the softmax's sum and has no value

    @property
    def formats(self) -> list[CacheFormat]:
        return [format for format, _ in self.caches]


class SparseAttention(Kernel[SparseSpec]):
    def __init__(self, spec: SparseSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, queries: Tensor, keys: Keys, output: Tensor) -> Tensor:
        """Fill `output` [tokens, heads, value_dim], and return the log-sum-exps [tokens, heads]."""
        sources = [(keys.cache, keys.listed())]
        if keys.extra_cache and keys.extra_index is not None:
            sources.append((keys.extra_cache, keys.extra_index))
        totals = torch.empty(output.shape[:2], device=output.device)
        attend_listed(queries, sources, self.spec.scale, output, totals, self.spec.sinks)
        return totals
