# mypy: allow-untyped-defs
"""The Markov bias in one launch: the lookup, the GEMM and the sum.

A program keeps a tile of the head, which it fetches before the tokens are known, and walks over the rows.
The bytes of the head and of the logits bound it.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.markov_bias.reference import MarkovBias, MarkovBiasSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

LARGEST_RANK = 256
TOKENS, ROWS = 64, 16  # of a tile


@triton.jit(do_not_specialize=["logits", "previous", "previous_stride", "count"])
def add_markov_bias(
    logits, previous, previous_stride, embed, embed_scales, head, head_scales, biased, count,
    VOCAB: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr, TOKENS: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    tokens, ranks = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, PADDED_RANK)
    known = tokens[:, None] < VOCAB
    weights = tl.load(head + tokens[:, None] * RANK + ranks[None, :], known & (ranks[None, :] < RANK), 0.0)
    if head_scales is not None:
        token_scales = tl.load(head_scales + tokens[:, None], known, 0.0)
    pdl_wait(PDL)
    for first in tl.range(0, count, ROWS, num_stages=1):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        inside = known & (rows[None, :] < count)
        starts = logits + rows * VOCAB
        if VOCAB % 4 == 0:
            starts = tl.multiple_of(starts, 16)
        plain = tl.load(starts[None, :] + tokens[:, None], inside, 0.0)
        before = tl.load(previous + rows * previous_stride, rows < count, 0)[None, :]
        bias = tl.dot(weights, tl.load(embed + before * RANK + ranks[:, None], ranks[:, None] < RANK, 0.0))
        if head_scales is not None:
            bias *= token_scales * tl.load(embed_scales + before)
        tl.store(biased + rows[None, :] * VOCAB + tokens[:, None], plain + bias, inside)


class TritonMarkovBias(TritonKernel[MarkovBiasSpec], MarkovBias):
    def __init__(self, spec: MarkovBiasSpec, target: Target) -> None:
        self.target, (self._vocab_size, self._rank) = target, spec.head.shape
        self._tables = [part for table in spec.tables(target) for part in table]

    @classmethod
    def refusal(cls, spec: MarkovBiasSpec, target: Target) -> str | None:
        if spec.head.shape[1] > LARGEST_RANK:
            return f"needs a rank of at most {LARGEST_RANK}"
        return super().refusal(spec, target)

    def __call__(self, logits: Tensor, previous: Tensor) -> Tensor:
        vocab, biased = self._vocab_size, logits.new_empty(logits.shape)
        launch(
            add_markov_bias, (triton.cdiv(vocab, TOKENS),), self.target,
            logits.contiguous(), previous, previous.stride(0), *self._tables, biased, len(logits),
            VOCAB=vocab, RANK=self._rank, PADDED_RANK=max(triton.next_power_of_2(self._rank), 32),
            TOKENS=TOKENS, ROWS=ROWS,
        )  # fmt: skip
        return biased
