// MXFP4 weights by FP8 inputs, on the FP8 tensor cores. The weights are wgmma's register operand: each warp
// widens its 16 outputs to E5M2, with their scales folded in, so only the inputs' scales are left to apply.
#pragma once
#include "ops/gemm/promotion.cuh"

template <int HEIGHT>
DEVICE void start_mxfp4(float (&sums)[HEIGHT / 2], u32 (&fragments)[4][4], const u8* slice, u64 x) {
  // A tall tile widens half of a K block while the tensor cores multiply the other half.
  constexpr int STEPS_AT_ONCE = HEIGHT > 64 ? 2 : 4;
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

template <int HEIGHT>
DEVICE void multiply_mxfp4(float (&totals)[SIDES][SUMS], const Stage& stage, const StageScales& scales,
                           int warp) {
#pragma unroll
  for (int first = 0; first < SIDES; first += SIDES_AT_ONCE<HEIGHT>) {
    float sums[SIDES_AT_ONCE<HEIGHT>][HEIGHT / 2];
    u32 fragments[SIDES_AT_ONCE<HEIGHT>][4][4];
    pin(sums);
#pragma unroll
    for (int i = 0; i < SIDES_AT_ONCE<HEIGHT>; ++i)
      start_mxfp4<HEIGHT>(sums[i], fragments[i], stage.slice(first + i, warp), describe(stage.x[0]));
    promote<HEIGHT>(totals, sums, scales, first);
  }
}
