// MXFP4 weights by FP8 inputs, on the FP8 tensor cores. The weights are wgmma's register operand: each warp
// widens its 16 outputs to E5M2, with their scales folded in, so only the inputs' scales are left to apply.
#pragma once
#include "ops/gemm/persistent.cuh"

// Short tiles have registers for the sums of both sides, and so wait once for each K block.
constexpr int SIDES_AT_ONCE = BLOCK_M <= 64 && CTAS_PER_SM == 1 ? SIDES : 1;
// A tall tile widens half of a K block while the tensor cores multiply the other half.
constexpr int STEPS_AT_ONCE = BLOCK_M == 128 ? 2 : 4;
// Runs of 16 tokens whose scales are read before the multiplies end. There are no registers for more.
constexpr int EARLY_RUNS = BLOCK_M == 16 ? 1 : 2;

DEVICE void start_mxfp4(float (&sums)[SUMS], u32 (&fragments)[4][4], const u8* slice, u64 x) {
  const uint2 scales = reinterpret_cast<const uint2*>(slice + 1024)[quad()];
#pragma unroll
  for (int first = 0; first < 4; first += STEPS_AT_ONCE) {
#pragma unroll
    for (int step = first; step < first + STEPS_AT_ONCE; step += 2) {
      // Two K steps of the upper eight rows, then of the lower eight.
      const uint4 codes = load_matrices(slice + lane_id() / 16 * 512 + step * 128 + lane_id() % 16 * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32(&a)[4] = fragments[step + i % 2];
        widen_mxfp4(word(codes, i), mxfp4_table(i < 2 ? scales.x : scales.y, step + i % 2), a[i / 2],
                    a[i / 2 + 2]);
      }
      pin(fragments[step]), pin(fragments[step + 1]);
    }
    wgmma_begin();
#pragma unroll
    for (int step = first; step < first + STEPS_AT_ONCE; ++step)
      wgmma_e5m2(sums, fragments[step], x + 2 * step, step > 0);
  }
}

DEVICE void multiply_mxfp4(float (&totals)[SIDES][SUMS], const Stage& stage, const StageScales& scales,
                           int warp) {
#pragma unroll
  for (int first = 0; first < SIDES; first += SIDES_AT_ONCE) {
    float sums[SIDES_AT_ONCE][SUMS];
    u32 fragments[SIDES_AT_ONCE][4][4];
    pin(sums);
#pragma unroll
    for (int i = 0; i < SIDES_AT_ONCE; ++i)
      start_mxfp4(sums[i], fragments[i], stage.weights[first + i] + warp * 16 * ROW_BYTES,
                  describe(stage.x[0]));
    wgmma_commit();
    const float4* token_scales = reinterpret_cast<const float4*>(scales.x) + quad_lane();
    float4 early[EARLY_RUNS];
#pragma unroll
    for (int run = 0; run < EARLY_RUNS; ++run) early[run] = token_scales[4 * run];
    wgmma_wait<0>();
    pin(sums);
#pragma unroll
    for (int run = 0; run < BLOCK_M / 16; ++run) {
      const float4 four = run < EARLY_RUNS ? early[run % EARLY_RUNS] : token_scales[4 * run];
      const float scale[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
      for (int i = 0; i < 8 * SIDES_AT_ONCE; ++i) {
        float& total = totals[first + i / 8][8 * run + i % 8];
        total = fmaf(sums[i / 8][8 * run + i % 8], scale[i % 8 / 4][i % 2], total);
      }
    }
#pragma unroll
    for (int i = 0; i < SIDES_AT_ONCE; ++i) pin(totals[first + i]);
  }
}
