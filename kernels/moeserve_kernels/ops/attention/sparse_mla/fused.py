"""Attention over listed rows on a GPU, by the kernels that dense latent attention uses."""

from dataclasses import replace

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.triton_latent_cache import format_refusal, powers_of_two
from moeserve_kernels.ops.attention.mla.gluon_attend import gluon_refusal
from moeserve_kernels.ops.attention.mla.hopper_attend import HopperAttender
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.triton_attend import Attender, triton_attender
from moeserve_kernels.ops.attention.mla.triton_widen import MOST_ROWS, widen_cache
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseAttention, SparseSpec
from moeserve_kernels.runtime.triton_launch import TritonKernel

LEAST_USES = 32  # of a row, on average


class TritonSparseAttention(TritonKernel[SparseSpec], SparseAttention):
    def __init__(self, spec: SparseSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender: Attender | HopperAttender = triton_attender(spec.heads, target)

    @classmethod
    def refusal(cls, spec: SparseSpec, target: Target) -> str | None:
        if any(spec.value_dim not in (format.body, format.channels) for format in spec.formats):
            return "needs values that are a row's body, or all of it"
        reasons = (
            super().refusal(spec, target),
            powers_of_two(spec.value_dim),
            *map(format_refusal, spec.formats),
        )
        return next(filter(None, reasons), None)

    def __call__(self, queries: Tensor, keys: Keys, output: Tensor) -> Tensor:
        totals = torch.empty(output.shape[:2], device=output.device)
        if self._widens(len(queries), keys):
            keys = replace(keys, cache=widen_cache(keys.cache, None, self.target))
        self.attender(queries, keys, self.spec.scale, output, totals, self.target, self.spec.sinks)
        return totals

    def _widens(self, tokens: int, keys: Keys) -> bool:
        """Whether a prompt lists each row of a quantised cache so often that it is best widened once."""
        cache, target = keys.cache, self.target
        rows, lone_list = len(cache.pages) * cache.page_rows, keys.slots is None and keys.extra_cache is None
        often = tokens >= 4 * target.num_sms and tokens * keys.index.shape[1] >= LEAST_USES * rows
        quantized = cache.format.body_type != "bfloat16"
        return quantized and lone_list and often and rows <= MOST_ROWS and not target.deterministic


class GluonSparseAttention(TritonSparseAttention):
    name = "gluon"

    def __init__(self, spec: SparseSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.attender = HopperAttender(spec.formats, spec.heads, target)

    @classmethod
    def refusal(cls, spec: SparseSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or gluon_refusal(spec.formats, spec.value_dim, target)
