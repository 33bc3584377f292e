// Multiplies a stage of FP4 weights by BF16 inputs. Each warp widens its 16 outputs of each side in
// registers.
#pragma once
#include "ops/gemm/persistent.cuh"

// A warp's 16 outputs of one block, in shared memory.
struct Slice {
  const u32* codes;
  uint4 scales;

  DEVICE static Slice of(const Stage& stage, int side, int warp) {
    const u8* rows = stage.weights[side] + warp * 16 * ROW_BYTES;
    return {reinterpret_cast<const u32*>(rows) + lane_id(),
            reinterpret_cast<const uint4*>(rows + 1024)[quad()]};
  }

  DEVICE void widen(int step, u32 (&fragment)[4]) const {
    widen_fp4(codes[step * 32], fp4_scales(word(scales, step % 4), step / 4), fragment);
  }
};

DEVICE void multiply_by_warpgroup(float (&totals)[SIDES][SUMS], const Stage& stage, int warp) {
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
    const Slice slice = Slice::of(stage, side, warp);
    u32 fragments[8][4];
#pragma unroll
    for (int step = 0; step < 8; ++step) slice.widen(step, fragments[step]);
    pin(fragments);
    pin(totals[side]);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      wgmma_bf16(totals[side], fragments[step], describe(stage.x[step / 4]) + step % 4 * 2, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(totals[side]);
  }
}

// For few tokens a BF16 wgmma is too slow to keep up with memory, but mma.sync is not.
template <int OCTETS = BLOCK_M / 8>
DEVICE void multiply_by_warp(float (&totals)[SIDES][SUMS], const Stage& stage, int warp, int tokens) {
  if constexpr (OCTETS > 1) {
    if (tokens <= 8 * (OCTETS - 1)) return multiply_by_warp<OCTETS - 1>(totals, stage, warp, tokens);
  }
  const Slice slices[2] = {Slice::of(stage, 0, warp), Slice::of(stage, SIDES - 1, warp)};
#pragma unroll
  for (int step = 0; step < 8; step += 2) {
    uint4 x[OCTETS];
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      x[i] =
          load_matrices(stage.x[step / 4] + 1024 * i + swizzled(lane_id() % 8, step % 4 * 2 + lane_id() / 8));
    }
#pragma unroll
    for (int j = 0; j < 2 * SIDES; ++j) {
      const int side = j % SIDES, later = j / SIDES;
      u32 fragment[4];
      slices[side].widen(step + later, fragment);
#pragma unroll
      for (int i = 0; i < OCTETS; ++i) {
        auto& sums = *reinterpret_cast<float (*)[4]>(totals[side] + 4 * i);
        mma_bf16(sums, fragment, word(x[i], 2 * later), word(x[i], 2 * later + 1));
      }
    }
  }
}

DEVICE void multiply_fp4(float (&totals)[SIDES][SUMS], const Stage& stage, int warp, int tokens) {
  if constexpr (BY_WARP) {
    multiply_by_warp(totals, stage, warp, tokens);
  } else {
    multiply_by_warpgroup(totals, stage, warp);
  }
}
