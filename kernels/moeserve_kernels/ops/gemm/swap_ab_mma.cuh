// The K loop with swapped operands: the weights are wgmma's 64-row operand. Each warp owns 16 outputs of each
// side, and a tile may be as short as 8 tokens.
#pragma once
#include "ops/gemm/fp4_mma.cuh"
#include "ops/gemm/mxfp4_mma.cuh"
#include "ops/gemm/promotion.cuh"

template <int HEIGHT>
DEVICE void multiply_fp8(float (&totals)[SIDES][SUMS], const Stage& stage, const StageScales& scales,
                         int warp) {
#pragma unroll
  for (int first = 0; first < SIDES; first += SIDES_AT_ONCE<HEIGHT>) {
    float sums[SIDES_AT_ONCE<HEIGHT>][HEIGHT / 2];
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4 * SIDES_AT_ONCE<HEIGHT>; ++i) {
      const int side = i / 4, step = i % 4;
      const u64 weights = describe(stage.weights[first + side] + warp / 4 * 64 * 128);
      wgmma_fp8(sums[side], weights + 2 * step, describe(stage.x[0]) + 2 * step, step > 0);
    }
    promote<HEIGHT>(totals, sums, scales, first);
  }
}

DEVICE void multiply_bf16(float (&totals)[SIDES][SUMS], const Stage& stage, int warp) {
  pin(totals);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 8 * SIDES; ++i) {
    const int side = i % SIDES, half = i / SIDES / 4, step = i / SIDES % 4;
    const u64 weights = describe(stage.weights[side] + (half * 128 + warp / 4 * 64) * 128);
    wgmma_bf16(totals[side], weights + 2 * step, describe(stage.x[half]) + 2 * step, true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(totals);
}

// wgmma's width is part of the instruction, so each height has a loop of its own.
template <int HEIGHT = BLOCK_M>
DEVICE void multiply_steps(float (&totals)[SIDES][SUMS], Shared& shared, const Tile& tile, int warp,
                           Cursor<STAGES>& at) {
  if constexpr (HEIGHT > HEIGHT_STEP) {
    if (tile.rows <= HEIGHT - HEIGHT_STEP)
      return multiply_steps<HEIGHT - HEIGHT_STEP>(totals, shared, tile, warp, at);
  }
  const Mxfp4Places places = W4A8 ? Mxfp4Places::of(warp) : Mxfp4Places{};
#pragma unroll 1
  for (int left = tile.end_block - tile.first_block; left > 0; --left, at.advance()) {
    shared.ring.await_full(at);
    const Stage& stage = shared.stages[at.stage];
    if constexpr (BF16) {
      multiply_bf16(totals, stage, warp);
    } else if constexpr (W4A8) {
      multiply_mxfp4<HEIGHT>(totals, stage, shared.scales[at.stage], places);
    } else if constexpr (FP4 && BY_WARP) {
      multiply_fp4_by_warp<HEIGHT>(totals, stage, warp);
    } else if constexpr (FP4) {
      multiply_fp4<HEIGHT>(totals, stage, warp);
    } else {
      multiply_fp8<HEIGHT>(totals, stage, shared.scales[at.stage], warp);
    }
    shared.ring.release(at);
  }
  // These were zeros already. Writing them here frees their registers during the loop.
#pragma unroll
  for (int i = 0; i < SIDES * SUMS; ++i) {
    if (i % SUMS >= HEIGHT / 2) totals[i / SUMS][i % SUMS] = 0;
  }
}
