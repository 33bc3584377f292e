// With swapped FP8 operands, the tensor cores sum one K block at a time. Its scales then promote those sums
// into float32 totals. Each column of the sums is a token, with a scale of its own.
#pragma once
#include "ops/gemm/persistent.cuh"

// Short FP8 tiles have registers for the sums of both sides, and so wait once for each K block.
template <int HEIGHT>
constexpr int SIDES_AT_ONCE = !FP4 && (CTAS_PER_SM == 2 || BLOCK_M + 2 * HEIGHT <= 192) ? SIDES : 1;

// Which sum is the `nth` to be promoted. The two of a token follow one another, so its scale is read once.
DEVICE constexpr int in_token_order(int nth) { return nth / 4 * 4 + nth % 2 * 2 + nth % 4 / 2; }

// Ends the multiplies that make `sums`, which belong to the sides from `first` on.
template <int HEIGHT>
DEVICE void promote(float (&totals)[SIDES][SUMS], float (&sums)[SIDES_AT_ONCE<HEIGHT>][HEIGHT / 2],
                    const StageScales& scales, int first) {
  // Scales come in runs of 16 tokens. Some are read before the multiplies end, as far as registers last.
  constexpr int RUNS = ceil_div(HEIGHT, 16), EARLY_RUNS = RUNS > 4 ? 2 : RUNS;
  wgmma_commit();
  const float4* token_scales = reinterpret_cast<const float4*>(scales.x) + quad_lane();
  float4 early[EARLY_RUNS];
#pragma unroll
  for (int run = 0; run < EARLY_RUNS; ++run) early[run] = token_scales[4 * run];
  float weight_scales[SIDES_AT_ONCE<HEIGHT>];
#pragma unroll
  for (int i = 0; i < SIDES_AT_ONCE<HEIGHT>; ++i) weight_scales[i] = FP4 ? 1 : scales.weights[first + i];
  wgmma_wait<0>();
  pin(sums);
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const float4 four = run < EARLY_RUNS ? early[run % EARLY_RUNS] : token_scales[4 * run];
    const float scale[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
    for (int nth = 0; nth < 8 * SIDES_AT_ONCE<HEIGHT>; ++nth) {
      const int i = W4A8 ? in_token_order(nth) : nth, side = i / 8, sum = 8 * run + i % 8;
      if (sum >= HEIGHT / 2) continue;
      float& total = totals[first + side][sum];
      total = fmaf(sums[side][sum], scale[i % 8 / 4][i % 2] * weight_scales[side], total);
    }
  }
#pragma unroll
  for (int i = 0; i < SIDES_AT_ONCE<HEIGHT>; ++i) pin(totals[first + i]);
}
