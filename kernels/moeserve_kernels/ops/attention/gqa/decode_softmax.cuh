// A warp's attention for eight rows, over 16 keys at a time. Those are the first operand of both products.
#pragma once
#include "ops/attention/gqa/segments.cuh"

// Eight pieces of RUN keys, or values. They are staggered over the banks, and a tile of 16 takes two keys
// from each.
template <int RUN>
struct alignas(16) Pieces {
  u16 pieces[8][RUN * DIM + 8];

  // This lane's key of a warp's tile. `half` picks the first or the second eight rows.
  DEVICE static int key(int piece, int half, int warp) {
    return RUN > 1 ? RUN * piece + 2 * warp + half : piece + 8 * half;
  }

  // Where `load_matrices` starts. Absent keys may hold NaN, which no weight removes, so the first stands in.
  DEVICE const u16* row(int warp, int present) const {
    const int own = key(lane_id() % 8, lane_id() / 8 % 2, warp), index = own < present ? own : 0;
    return pieces[index / RUN] + index % RUN * DIM + lane_id() / 16 * 8;
  }
};

// A lane follows rows 2 * quad_lane and the next.
struct Softmax {
  uint4 queries[4];
  float mixed[8][4] = {}, peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, fade[2];
  u32 weights[2];

  // Each row sees the first `visible` of the `present` keys.
  template <typename Keys>
  DEVICE void weigh(const Keys& keys, int warp, int present, const int (&visible)[2]) {
    const u16* source = keys.row(warp, present);
    float halves[2][4] = {}, exact[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 tile = load_matrices(source + 16 * i);
      mma_bf16(halves[i % 2], {tile.x, tile.y, tile.z, tile.w}, word(queries[i / 2], i % 2 * 2),
               word(queries[i / 2], i % 2 * 2 + 1));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float scores[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float score = (halves[0][2 * half + row] + halves[1][2 * half + row]) * SCALE;
        scores[half] = Keys::key(quad(), half, warp) < visible[row] ? score : __uint_as_float(0xFF800000);
      }
      const float highest = fmaxf(peak[row], max_over<32, 4>(fmaxf(scores[0], scores[1])));
      fade[row] = fast_exp2(peak[row] - highest), peak[row] = highest;
      exact[row] = fast_exp2(scores[0] - highest), exact[2 + row] = fast_exp2(scores[1] - highest);
      total[row] = total[row] * fade[row] + exact[row] + exact[2 + row];
    }
    weights[0] = transpose_8x8(to_bf16_pair(exact[0], exact[1]));
    weights[1] = transpose_8x8(to_bf16_pair(exact[2], exact[3]));
  }

  template <typename Values>
  DEVICE void mix(const Values& values, int warp, int present) {
    const u16* source = values.row(warp, present);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 tile = load_matrices_transposed(source + 16 * i);
#pragma unroll
      for (int j = 0; j < 4; ++j) mixed[i][j] *= fade[j % 2];
      mma_bf16(mixed[i], {tile.x, tile.z, tile.y, tile.w}, weights[0], weights[1]);
    }
  }

  DEVICE void save(Part& part) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = 2 * quad_lane() + j;
      const float sum = sum_over<32, 4>(total[j]);
      if (quad() == 0) part.peak_and_total[row] = {peak[j], sum};
#pragma unroll
      for (int i = 0; i < 16; ++i) part.mixed[row][8 * i + quad()] = mixed[i / 2][i % 2 * 2 + j];
    }
  }
};
