// The K loop with swapped operands: the weights are wgmma's 64-row operand. Each warp owns 16 outputs of each
// side, and a tile may be as short as 16 tokens.
#pragma once
#include "ops/gemm/fp4_mma.cuh"
#include "ops/gemm/mxfp4_mma.cuh"

DEVICE void multiply_fp8(float (&totals)[SIDES][SUMS], const Stage& stage, const StageScales& scales,
                         int warp) {
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
    const u64 weights = describe(stage.weights[side] + warp / 4 * 64 * 128), x = describe(stage.x[0]);
    float sums[SUMS], scale[BLOCK_M / 8][2];
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma_fp8(sums, weights + 2 * step, x + 2 * step, step > 0);
    wgmma_commit();
#pragma unroll
    for (int i = 0; i < BLOCK_M / 4; ++i)
      scale[i / 2][i % 2] = scales.x[i / 2 * 8 + 2 * quad_lane() + i % 2] * scales.weights[side];
    wgmma_wait<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) totals[side][i] = fmaf(sums[i], scale[i / 4][i % 2], totals[side][i]);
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

DEVICE void multiply_steps(float (&totals)[SIDES][SUMS], Shared& shared, const Tile& tile, int warp,
                           Cursor<STAGES>& at) {
#pragma unroll 1
  for (int block = first_step(); block < end_step(); ++block, at.advance()) {
    shared.ring.await_full(at);
    if constexpr (BF16) {
      multiply_bf16(totals, shared.stages[at.stage], warp);
    } else if constexpr (W4A8) {
      multiply_mxfp4(totals, shared.stages[at.stage], shared.scales[at.stage], warp);
    } else if constexpr (FP4) {
      multiply_fp4(totals, shared.stages[at.stage], warp, tile.rows);
    } else {
      multiply_fp8(totals, shared.stages[at.stage], shared.scales[at.stage], warp);
    }
    shared.ring.release(at);
  }
}
