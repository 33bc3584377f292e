// Multiplies a stage of FP4 weights by BF16 inputs. Each warp widens its 16 outputs of each side in
// registers.
#pragma once
#include "ops/gemm/persistent.cuh"

// Half a K block of one side is widened while the tensor cores work on the half before it.
template <int HEIGHT>
DEVICE void multiply_fp4(float (&totals)[SIDES][SUMS], const Stage& stage, int warp) {
  const auto sums = [&](int side) -> auto& { return *reinterpret_cast<float (*)[HEIGHT / 2]>(totals[side]); };
  pin(sums(0)), pin(sums(SIDES - 1));
#pragma unroll
  for (int i = 0; i < 2 * SIDES; ++i) {
    const int side = i / 2, half = i % 2;
    const u8* slice = stage.slice(side, warp);
    const uint4 scales = reinterpret_cast<const uint4*>(slice + 1024)[quad()];
    const uint4 codes = load_matrices(slice + fp4_chunk(lane_id() / 8, lane_id() % 8) + half * 512);
    u32 fragments[4][4];
#pragma unroll
    for (int step = 0; step < 4; ++step)
      widen_fp4(word(codes, step), fp4_scales(word(scales, step), half), fragments[step]);
    pin(fragments);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma_bf16(sums(side), fragments[step], describe(stage.x[half]) + 2 * step, true);
    wgmma_commit();
    // The other warpgroup keeps the tensor cores busy on a tall tile, which is faster with fewer waits.
    if (BLOCK_M < 128) wgmma_wait<1>();
    if (half && (BLOCK_M == 128 || side == SIDES - 1)) wgmma_wait<0>();
  }
  pin(sums(0)), pin(sums(SIDES - 1));
}

// For few tokens a BF16 wgmma is too slow to keep up with memory, but mma.sync is not. It also leaves the
// order of K free, so a lane takes a whole group of 16 inputs, and unpacks its scales once.
template <int HEIGHT>
DEVICE void multiply_fp4_by_warp(float (&totals)[SIDES][SUMS], const Stage& stage, int warp) {
  u32 scales[SIDES];
#pragma unroll
  for (int side = 0; side < SIDES; ++side)
    scales[side] = reinterpret_cast<const u32*>(stage.slice(side, warp) + 1024)[lane_id()];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 x[HEIGHT / 8][2], codes[SIDES];
#pragma unroll
    for (int side = 0; side < SIDES; ++side)
      codes[side] = *reinterpret_cast<const uint4*>(stage.slice(side, warp) + fp4_chunk(quad_lane(), quad()) +
                                                    half * 512);
#pragma unroll
    for (int i = 0; i < HEIGHT / 4; ++i)
      x[i / 2][i % 2] = *reinterpret_cast<const uint4*>(stage.x[half] + i / 2 * 1024 +
                                                        swizzled(quad(), 2 * quad_lane() + i % 2));
#pragma unroll
    for (int j = 0; j < 2 * SIDES; ++j) {
      // Two words trade half their fragments, so that each multiply's inputs lie in neighbouring registers.
      const int side = j % SIDES, step = j / SIDES * 2;
      u32 first[4], second[4];
      widen_fp4(word(codes[side], step), fp4_scales(scales[side], half), first);
      widen_fp4(word(codes[side], step + 1), fp4_scales(scales[side], half), second);
#pragma unroll
      for (int i = 0; i < HEIGHT / 4; ++i) {
        auto& sums = *reinterpret_cast<float (*)[4]>(totals[side] + i / 2 * 4);
        const int k = i % 2 * 2;
        mma_bf16(sums, {first[k], first[k + 1], second[k], second[k + 1]}, word(x[i / 2][i % 2], step),
                 word(x[i / 2][i % 2], step + 1));
      }
    }
  }
}
