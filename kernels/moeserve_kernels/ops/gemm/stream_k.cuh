// Deals tiles to persistent CTAs. A step is one K block of one tile.
//
// Whole tiles are dealt in waves. Where the last wave would leave many CTAs idle, it joins one full wave, and
// their steps are cut into equal shares (stream-K). A share is then at least a tile long, so a tile has at
// most two CTAs. One sums its first blocks before anything else. The next CTA carries on from those sums
// after everything else, so it does not wait, and the result is the same to the bit as that of a single CTA.
#pragma once
#include "ops/gemm/gemm.cuh"

constexpr int MULTIPLYING_WARPS = 8;
constexpr int SUMS = (SWAP_AB ? BLOCK_M : BLOCK_N) / 2;  // that a thread holds for each side
// Handing a tile's sums over takes about as long as this many steps.
constexpr int HAND_OVER_STEPS = 4 + SIDES * SUMS / 40;
// Stream-K leaves the CTAs at different K blocks in every wave, so they share loads only if L2 holds whole
// rows. Longer rows than these stream only in few waves, where the gain outweighs reading them again.
constexpr int BLOCKS_IN_L2 = 64, FEW_WAVES = 4;

// The K blocks of a tile that one CTA sums.
struct Turn {
  int tile, first_block, end_block;
};

struct Schedule {
  int turns, first_step, end_step;  // the steps are this CTA's share of the first `shared_tiles`
  int shared_tiles, waves;

  DEVICE void plan(int tiles) {
    const u32 cta = blockIdx.x, left_over = u32(tiles) % CTAS;
    bool streams = tiles > CTAS && BLOCKS * (CTAS - left_over) > HAND_OVER_STEPS * CTAS;
    if constexpr (BLOCKS > BLOCKS_IN_L2) streams &= tiles <= FEW_WAVES * CTAS;
    const u32 cut = CTAS + (streams ? left_over : 0);
    const u32 first = cta * cut * BLOCKS / CTAS, end = (cta + 1) * cut * BLOCKS / CTAS;
    const int whole = ceil_div(max(tiles - int(cut + cta), 0), CTAS);
    const int count = cta < tiles ? ceil_div(end, BLOCKS) - first / BLOCKS + whole : 0;
    *this = {count, int(first), int(end), int(cut), whole};
  }

  DEVICE Turn turn(int number) const {
    if (number >= 1 && number <= waves)
      return {int(shared_tiles + blockIdx.x + (number - 1) * CTAS), 0, BLOCKS};
    const int tile = (end_step - 1) / BLOCKS - max(number - waves, 0);
    return {tile, max(first_step - tile * BLOCKS, 0), min(end_step - tile * BLOCKS, BLOCKS)};
  }
};

// Each warp hands its sums to the same warp of the next CTA. Of each side, only the first `live` sums move.
struct HandOver {
  float4* sums;
  u32* flag;

  DEVICE static HandOver from(const Operands& op, int cta, int warp) {
    const int slot = cta * MULTIPLYING_WARPS + warp;
    return {op.partial_sums + slot * (SIDES * SUMS / 4 * 32) + lane_id(), op.handed_over + slot};
  }

  DEVICE void give(const float (&totals)[SIDES][SUMS], int live) const {
#pragma unroll
    for (int i = 0; i < SIDES * SUMS; i += 4) {
      const float* four = totals[i / SUMS] + i % SUMS;
      if (i % SUMS < live) sums[i / 4 * 32] = {four[0], four[1], four[2], four[3]};
    }
    __syncwarp();
    if (lane_id() == 0) raise_flag(flag);
  }

  DEVICE void take(float (&totals)[SIDES][SUMS], int live) const {
    while (!flag_is_raised(flag)) {
    }
#pragma unroll
    for (int i = 0; i < SIDES * SUMS; i += 4) {
      if (i % SUMS >= live) continue;
      const float4 given = sums[i / 4 * 32];
      float* four = totals[i / SUMS] + i % SUMS;
      four[0] = given.x, four[1] = given.y, four[2] = given.z, four[3] = given.w;
    }
    __syncwarp();
    if (lane_id() == 0) store_relaxed(flag, 0);  // for the next launch
  }
};
