// MXFP4 weights by FP8 inputs, on the FP8 tensor cores. The weights are wgmma's register operand: each warp
// widens its 16 outputs to E5M2, with their scales folded in, so only the inputs' scales are left to apply.
#pragma once
#include "ops/gemm/promotion.cuh"

// Whether there are registers for the sums and the widened weights of both sides.
constexpr bool MXFP4_SIDES_OVERLAP = W4A8 && SIDES == 2 && CTAS_PER_SM == 1 && BLOCK_M <= 80;

// Where a lane reads in one side's weights and in the inputs' scales, in bytes.
struct Mxfp4Places {
  int codes, scales, token_scales;

  // By way of shuffles, since the assembler would else work them out again in every step.
  DEVICE static Mxfp4Places of(int warp) {
    const auto kept = [](int x) { return CTAS_PER_SM == 1 ? __shfl_sync(ALL_LANES, x, lane_id()) : x; };
    const int slice = warp * 16 * ROW_BYTES;
    return {kept(slice + lane_id() / 16 * 512 + lane_id() % 16 * 16), kept(slice + 1024 + quad() * 8),
            kept(quad_lane() * 16)};
  }
};

// A lane's share of 16 outputs by 128 inputs.
struct Mxfp4Codes {
  uint4 words[2];  // each has two K steps of the upper eight rows, then of the lower eight
  uint2 scales;

  DEVICE static Mxfp4Codes of(const u8* weights, Mxfp4Places places) {
    return {{load_matrices(weights + places.codes), load_matrices(weights + places.codes + 256)},
            *reinterpret_cast<const uint2*>(weights + places.scales)};
  }

  // Widens STEPS of the four K steps at a time, and starts their multiplies.
  template <int STEPS, int COUNT>
  DEVICE void start(float (&sums)[COUNT], u32 (&fragments)[4][4], u64 x) const {
#pragma unroll
    for (int first = 0; first < 4; first += STEPS) {
#pragma unroll
      for (int step = first; step < first + STEPS; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint2 table = mxfp4_table(half ? scales.y : scales.x, step);
          widen_mxfp4(word(words[step / 2], 2 * half + step % 2), table, fragments[step][half],
                      fragments[step][half + 2]);
        }
        pin(fragments[step]);
      }
      wgmma_begin();
#pragma unroll
      for (int step = first; step < first + STEPS; ++step)
        wgmma_e5m2(sums, fragments[step], x + 2 * step, step > 0);
    }
  }
};

// The second side widens while the first multiplies, and the first is promoted while the second multiplies.
template <int HEIGHT>
DEVICE void overlap_sides(float (&totals)[SIDES][SUMS], const Stage& stage, const StageScales& scales,
                          Mxfp4Places places) {
  constexpr int RUNS = ceil_div(HEIGHT, 16);
  const Mxfp4Codes codes[2] = {Mxfp4Codes::of(stage.weights[0], places),
                               Mxfp4Codes::of(stage.weights[1], places)};
  const u8* token_scales = reinterpret_cast<const u8*>(scales.x) + places.token_scales;
  float sums[2][HEIGHT / 2];
  u32 fragments[2][4][4];
  float4 runs[RUNS];
  pin(sums);
  codes[0].start<4>(sums[0], fragments[0], describe(stage.x[0]));
  wgmma_commit();
#pragma unroll
  for (int run = 0; run < RUNS; ++run) runs[run] = reinterpret_cast<const float4*>(token_scales)[4 * run];
  codes[1].start<4>(sums[1], fragments[1], describe(stage.x[0]));
  wgmma_commit();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    side == 0 ? wgmma_wait<1>() : wgmma_wait<0>();
    pin(sums[side]);
#pragma unroll
    for (int nth = 0; nth < HEIGHT / 2; ++nth) {
      const int i = in_token_order(nth);
      const float4 four = runs[i / 8];
      const float scale[2][2] = {{four.x, four.y}, {four.z, four.w}};
      totals[side][i] = fmaf(sums[side][i], scale[i % 8 / 4][i % 2], totals[side][i]);
      pin(totals[side][i]);
    }
  }
}

template <int HEIGHT>
DEVICE void multiply_mxfp4(float (&totals)[SIDES][SUMS], const Stage& stage, const StageScales& scales,
                           Mxfp4Places places) {
  if constexpr (MXFP4_SIDES_OVERLAP) {
    overlap_sides<HEIGHT>(totals, stage, scales, places);
  } else {
    // A tall tile widens half of a K block while the tensor cores multiply the other half.
    constexpr int STEPS = HEIGHT > 64 ? 2 : 4;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      float sums[1][HEIGHT / 2];
      u32 fragments[4][4];
      pin(sums);
      Mxfp4Codes::of(stage.weights[side], places).start<STEPS>(sums[0], fragments, describe(stage.x[0]));
      promote<HEIGHT>(totals, sums, scales, side);
    }
  }
}
