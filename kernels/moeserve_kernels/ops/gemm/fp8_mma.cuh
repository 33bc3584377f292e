// The K loop for FP8 weights, with the tokens as wgmma's 64-row operand. While one warpgroup promotes a K
// block's sums into float32 with their scales, the other multiplies.
//
// Of 128 tokens, each warpgroup takes 64. A wgmma of 64 outputs takes nearly as long as one of 128, so with
// 64 tokens they do not halve the outputs: each takes one side, or else every other K block.
#pragma once
#include "ops/gemm/persistent.cuh"

constexpr bool TALL = BLOCK_M == 128;
constexpr int OWN_SIDES = TALL ? SIDES : 1;

DEVICE int first_token_of(int warp) { return TALL ? warp / 4 * 64 : 0; }

// A lane's sums are of this token and the eighth after it.
DEVICE int token_of(int warp) { return first_token_of(warp) + warp % 4 * 16 + quad(); }

// Adds to the first OWN_SIDES totals. It is a template so that kernels which do not call it skip it.
template <int COUNT>
DEVICE void multiply_fp8_steps(float (&totals)[SIDES][COUNT], Shared& shared, const Tile& tile, int warp,
                               Cursor<STAGES>& at) {
  const int first_token = first_token_of(warp), token = token_of(warp);
  const int first_side = OWN_SIDES < SIDES ? warp / 4 : 0;
  float sums[COUNT];
#pragma unroll 1
  for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
    shared.ring.await_full(at);
    if (!TALL && SIDES == 1 && block % 2 != warp / 4) {
      shared.ring.release(at);
      continue;
    }
    const Stage& stage = shared.stages[at.stage];
    const StageScales& scales = shared.scales[at.stage];
    const u64 x = describe(stage.x[0] + first_token * 128);
    // Read first: between the multiplies, waiting for shared memory would hold up the later ones.
    float x_scales[2] = {scales.x[token], scales.x[token + 8]};
    float weight_scales[2] = {scales.weights[first_side], scales.weights[first_side + OWN_SIDES - 1]};
#pragma unroll
    for (int side = 0; side < OWN_SIDES; ++side) {
      // They follow x in the stage.
      const u64 weights = x + (BLOCK_M - first_token + (first_side + side) * BLOCK_N) * 8;
      pin(sums);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma_fp8(sums, x + 2 * step, weights + 2 * step, step > 0);
      wgmma_commit();
      // This passes at once. Its branch keeps the assembler from putting the scales' products between
      // multiplies.
      if (side == 0) shared.ring.await_full(at);
      wgmma_wait<0>();
      pin(sums), pin(x_scales), pin(weight_scales);
      if (side == OWN_SIDES - 1) shared.ring.release(at);
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        totals[side][i] = fmaf(sums[i], x_scales[i % 4 / 2] * weight_scales[side], totals[side][i]);
      pin(totals[side]);
    }
  }
}
