"""Launches the sampling kernels."""

import torch
import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.sampling.reference import Sampler, SamplerSpec
from moeserve_kernels.ops.step.sampling.rows import SampledRows, Scores
from moeserve_kernels.ops.step.sampling.triton_adjust import bias_logits, forbid_tokens, penalize_logits
from moeserve_kernels.ops.step.sampling.triton_choice import choose_tokens, survey_logits
from moeserve_kernels.ops.step.sampling.triton_rows import TILE
from moeserve_kernels.ops.step.sampling.triton_scores import score_tokens
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

SURVEYED_TILES = 16  # for each block: small, so that a single row spreads over half the card
PENALTY_BLOCKS = 64  # each needs a tally as wide as the vocabulary
BIAS_BLOCKS = 16
BLOCK = 2048


class TritonSampler(TritonKernel[SamplerSpec], Sampler):
    def __init__(self, spec: SamplerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._tiles = triton.cdiv(spec.vocab_size, TILE.value)
        padded = triton.next_power_of_2(self._tiles)
        self._sizes = {"VOCAB": spec.vocab_size, "TILES": self._tiles}
        self._block_a_row = self._sizes | {"PADDED_TILES": padded, "GROUP": min(padded, 64), "num_warps": 16}
        self._tallies = torch.zeros(PENALTY_BLOCKS, spec.vocab_size, dtype=torch.int32, device=target.device)

    def add_biases(self, logits: Tensor, positions: Tensor, biases: Tensor) -> None:
        launch(
            bias_logits, (BIAS_BLOCKS,), self.target, logits, positions, biases, VOCAB=self.vocab_size,
            BLOCK=BLOCK,
        )  # fmt: skip

    def penalize(self, logits: Tensor, rows: SampledRows, history: Tensor) -> None:
        tallies = self._tallies[: len(logits)]
        launch(
            penalize_logits, (len(tallies),), self.target,
            logits, rows.slots, rows.positions, rows.knobs, history, tallies, len(logits), history.stride(0),
            VOCAB=self.vocab_size, BLOCK=BLOCK, num_warps=16,
        )  # fmt: skip

    def forbid(self, logits: Tensor, masked_rows: Tensor, bits: Tensor) -> None:
        grid = len(masked_rows), triton.cdiv(self.vocab_size, BLOCK)
        launch(
            forbid_tokens, grid, self.target, logits, masked_rows, bits, VOCAB=self.vocab_size, BLOCK=BLOCK
        )

    def choose(self, logits: Tensor, rows: SampledRows) -> Tensor:
        count = len(logits)
        peaks, noisy_peaks = logits.new_empty(count, self._tiles), logits.new_empty(count, self._tiles)
        tile_lists, tokens = rows.slots.new_empty(count, self._tiles), rows.slots.new_empty(count)
        shared = logits, rows.slots, rows.positions, rows.knobs, peaks, noisy_peaks
        grid = count, triton.cdiv(self._tiles, SURVEYED_TILES)
        launch(survey_logits, grid, self.target, *shared, GROUP=SURVEYED_TILES, **self._sizes)
        launch(choose_tokens, (count,), self.target, *shared, tile_lists, tokens, **self._block_a_row)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        count = len(logits)
        scores = Scores(
            logits.new_empty(count),
            tokens.new_empty(count),
            tokens.new_empty(count, top),
            logits.new_empty(count, top),
        )
        peaks = logits.new_empty(count, self._tiles)
        launch(score_tokens, (count,), self.target, logits, tokens, peaks, *scores, top, **self._block_a_row)
        return scores
