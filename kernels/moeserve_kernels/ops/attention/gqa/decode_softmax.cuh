// A warp's online softmax for eight query rows, on mma.sync. Keys and values are the 16-row operand.
#pragma once
#include "ops/attention/gqa/segments.cuh"

// Eight rows, staggered over the banks.
template <int BYTES>
struct alignas(16) Padded {
  u8 rows[8][BYTES + 16];

  // A row's 16 bytes in its run of 32 with this `index`.
  DEVICE const u8* at(int row, int chunk, int index) const { return rows[row] + 16 * chunk + 32 * index; }
};

// COUNT rows as TMA leaves them and wgmma reads them: a swizzled tile for each 128 bytes.
template <int COUNT>
struct alignas(1024) Swizzled {
  u8 tiles[ROW_BYTES / 128][COUNT * 128];

  DEVICE const u8* at(int row, int chunk, u32 index) const {
    return tiles[index / 4] + (swizzled(row, chunk) ^ index % 4 * 32);
  }
};

using Queries = Padded<2 * DIM>;

// Where a lane points for `load_matrices`, in a tile of 16 keys. The four matrices go down the keys first, or
// `across` the channels. Absent keys may hold NaN, which no weight removes, so the first stands in.
struct Place {
  int key, chunk;

  DEVICE Place(int tile, int present, bool across = false) {
    const int inner = lane_id() / 8 % 2, outer = lane_id() / 16;
    const int own = 16 * tile + 8 * (across ? outer : inner) + lane_id() % 8;
    key = own < present ? own : 0, chunk = across ? inner : outer;
  }
};

// Over TILES tiles of keys at a time, for WIDTH of the output's HALVES. A lane follows rows 2 * quad_lane and
// the next.
template <int TILES, int WIDTH>
struct Softmax {
  uint4 queries[DIM / 32];
  float mixed[8 * WIDTH][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {}, fade[2];
  u32 weights[TILES][2];

  // From an FP8 cache a lane gets four neighbouring channels of a key, so it takes the same of its query.
  DEVICE void load_queries(const Queries& source) {
#pragma unroll
    for (int i = 0; i < DIM / 32; ++i) {
      if constexpr (FP8_CACHE) {
        const uint2* own = reinterpret_cast<const uint2*>(source.rows[quad()] + 64 * i) + quad_lane();
        queries[i] = {own[0].x, own[0].y, own[4].x, own[4].y};
      } else {
        queries[i] = load_matrices(source.rows[lane_id() % 8] + 64 * i + lane_id() / 8 * 16);
      }
    }
  }

  // Two sums, so that the MMAs do not all wait for one another.
  template <typename Rows>
  DEVICE void score(float (&sums)[2][4], const Rows& keys, Place place) const {
#pragma unroll
    for (int i = 0; i < ROW_BYTES / 32; ++i) {
      const uint4 tile = load_matrices(keys.at(place.key, place.chunk, i));
      if constexpr (FP8_CACHE) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint2 upper = fp8_to_f16_pairs(word(tile, 2 * j)),
                      lower = fp8_to_f16_pairs(word(tile, 2 * j + 1));
          mma_f16(sums[j], {upper.x, lower.x, upper.y, lower.y}, word(queries[i], 2 * j),
                  word(queries[i], 2 * j + 1));
        }
      } else {
        mma_bf16(sums[i % 2], {tile.x, tile.y, tile.z, tile.w}, word(queries[i / 2], i % 2 * 2),
                 word(queries[i / 2], i % 2 * 2 + 1));
      }
    }
  }

  // Each row sees the first `visible` of the `present` keys.
  template <typename Rows>
  DEVICE void weigh(const Rows& keys, int first_tile, float scale, int present, const int (&visible)[2]) {
    float scores[TILES][4];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      float sums[2][4] = {};
      score(sums, keys, Place(first_tile + tile, present));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool seen = 16 * (first_tile + tile) + i / 2 * 8 + quad() < visible[i % 2];
        scores[tile][i] = seen ? (sums[0][i] + sums[1][i]) * scale : masked_score();
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float highest = scores[0][row];
#pragma unroll
      for (int i = 1; i < 2 * TILES; ++i) highest = fmaxf(highest, scores[i / 2][i % 2 * 2 + row]);
      highest = fmaxf(peak[row], max_over<32, 4>(highest) - HEADROOM);
      fade[row] = fast_exp2(peak[row] - highest), peak[row] = highest;
      total[row] *= fade[row];
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        float& own = scores[i / 2][i % 2 * 2 + row];
        total[row] += own = fast_exp2(own - highest);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const float* pair = scores[i / 2] + i % 2 * 2;
      weights[i / 2][i % 2] = transpose_8x8(to_operand_pair(pair[0], pair[1]));
    }
  }

  template <typename Rows>
  DEVICE void mix(const Rows& values, int first_tile, u32 first_half, int present) {
    constexpr int RUNS = ROW_BYTES / HALVES / 32;  // of 32 bytes, in a half
#pragma unroll
    for (int i = 0; i < 32 * WIDTH; ++i) mixed[i / 4][i % 4] *= fade[i % 2];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Place place(first_tile + tile, present, !FP8_CACHE);
#pragma unroll
      for (int i = 0; i < WIDTH * RUNS; ++i) {
        const uint4 loaded =
            load_matrices_transposed(values.at(place.key, place.chunk, first_half * RUNS + i));
        if constexpr (FP8_CACHE) {  // a register came as two channels of one key, then of the next
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            const uint2 early = fp8_to_f16_pairs(permute_bytes(word(loaded, 2 * j), 0, 0x3120));
            const uint2 late = fp8_to_f16_pairs(permute_bytes(word(loaded, 2 * j + 1), 0, 0x3120));
            mma_f16(mixed[2 * i + j], {early.x, early.y, late.x, late.y}, weights[tile][0], weights[tile][1]);
          }
        } else {
          mma_bf16(mixed[i], {loaded.x, loaded.y, loaded.z, loaded.w}, weights[tile][0], weights[tile][1]);
        }
      }
    }
  }

  DEVICE void save(Part* parts) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = 2 * quad_lane() + j;
      const float sum = sum_over<32, 4>(total[j]);
      if (quad() < WIDTH) parts[quad()].peak_and_total[row] = {peak[j], sum};
#pragma unroll
      for (int i = 0; i < 16 * WIDTH; ++i) {
        const int channel = i % 16 / 2 * 16 + (FP8_CACHE ? 2 * quad() + i % 2 : quad() + i % 2 * 8);
        parts[i / 16].mixed[row][channel] = mixed[i / 2][i % 2 * 2 + j];
      }
    }
  }
};
