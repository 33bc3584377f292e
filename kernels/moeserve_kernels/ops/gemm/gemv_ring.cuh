// The K loop of the FP8 and FP4 GEMVs whose weights wait in shared memory. A piece is 16 outputs by 128
// inputs. Each warp bulk-copies pieces into a ring of its own, DEPTH deep, and multiplies them on mma.sync.
// So warps never wait for each other, and the bytes in flight depend on neither registers nor L1.
//
// The multiply has eight columns. Usually they are tokens. With BY_GROUP, for FP4 weights and one token, they
// are a block's eight scale groups, so that the scales apply to 8 sums in place of 128 weights.
#pragma once
#include "ops/gemm/gemm.cuh"

static_assert(!BF16 && !W4A8 && (FP4 || !BY_GROUP));
constexpr int WARPS = THREADS / 32;
constexpr int PIECE_BYTES = 16 * ROW_BYTES;
// The 16 rows of an FP8 piece are spread over 28 outputs.
constexpr int PIECE_SCALES = FP4 ? 16 : ROW_SCALED ? 28 : 1;

// A lane's inputs of one block, as pairs: BF16 for FP4 weights, else FP8 values widened to FP16.
struct Inputs {
  u32 pairs[BY_GROUP ? 2 : 16];
};

// With BY_GROUP, the group of 16 inputs in this quad's column.
DEVICE int own_group() { return quad() / 2 + quad() % 2 * 4; }

// One token's block of inputs, ordered so that a lane reads its own in vectors. Odd tokens swap their runs of
// 64 bytes, against bank conflicts.
struct alignas(16) InputBlock {
  u32 pairs[64];

  DEVICE static int place(int pair, int token) {
    const int step = pair / 8, lane = FP4 ? pair % 4 : pair % 8 / 2, half = FP4 ? pair % 8 / 4 : pair % 2;
    return (step / 2 ^ token % 2) * 16 + lane * 4 + step % 2 * 2 + half;
  }

  template <bool POLLED, typename Vector>
  DEVICE static Vector load(const Vector* vector) {
    return POLLED ? load_relaxed(vector) : *vector;
  }

  // A POLLED block is one that other CTAs are writing.
  template <bool POLLED = false>
  DEVICE Inputs read(int token) const {
    Inputs x;
    if constexpr (BY_GROUP) {
      const uint2 two =
          load<POLLED>(reinterpret_cast<const uint2*>(pairs + place(8 * own_group() + quad_lane(), token)));
      x.pairs[0] = two.x, x.pairs[1] = two.y;
    }
#pragma unroll
    for (int i = 0; i < 4 * !BY_GROUP; ++i) {
      const uint4 chunk =
          load<POLLED>(reinterpret_cast<const uint4*>(pairs) + 4 * (i ^ token % 2) + quad_lane());
#pragma unroll
      for (int j = 0; j < 4; ++j) x.pairs[4 * i + j] = word(chunk, j);
    }
    return x;
  }
};

// Makes BF16 pairs of one block ready to multiply, and returns the scale of their products.
template <int PAIRS>
DEVICE float prepare_inputs(u32 (&pairs)[PAIRS]) {
  if constexpr (FP4) {
    // Unscaled codes are near 2^-126, so inputs take 2^96 to keep their products from underflowing.
#pragma unroll
    for (u32& pair : pairs) pair = BY_GROUP ? scale_bf16_pair<false>(pair, 0x6F80) : pair;
    return 1;
  } else {
    u16 quantized[PAIRS];
    const float scale = quantize_group<POWER_OF_TWO>(pairs, quantized);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) pairs[i] = fp8_to_f16_pair(quantized[i]);
    return scale;
  }
}

DEVICE void multiply_fp8(float (&sums)[2][4], const u8* piece, const Inputs& x) {
#pragma unroll
  for (int first = 0; first < 8 * !FP4; first += 2) {
    const uint4 bytes = load_matrices(piece + (swizzled(lane_id() % 16, lane_id() / 16) ^ 16 * first));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 upper = fp8_to_f16_pairs(word(bytes, 2 * i)),
                  lower = fp8_to_f16_pairs(word(bytes, 2 * i + 1));
      const int pair = 2 * (first + i);
      mma_f16(sums[i], {upper.x, lower.x, upper.y, lower.y}, x.pairs[pair], x.pairs[pair + 1]);
    }
  }
}

DEVICE uint4 fp4_codes(const u8* piece, int half) {
  return load_matrices(piece + half * 512 + fp4_chunk(lane_id() / 8, lane_id() % 8));
}

DEVICE void multiply_fp4(float (&sums)[2][4], const u8* piece, const Inputs& x) {
  const uint4 scales = reinterpret_cast<const uint4*>(piece + 1024)[quad()];
#pragma unroll
  for (int half = 0; half < 2 * !BY_GROUP; ++half) {
    const uint4 codes = fp4_codes(piece, half);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 a[4];
      widen_fp4(word(codes, i), fp4_scales(word(scales, i), half), a);
      mma_bf16(sums[i % 2], a, x.pairs[8 * half + 2 * i], x.pairs[8 * half + 2 * i + 1]);
    }
  }
}

// Each group's multiply counts only in its own column. A lane is left with two groups of each of its rows.
DEVICE void multiply_fp4_by_group(float (&sums)[2][4], const u8* piece, const Inputs& x) {
  const u32 scales = reinterpret_cast<const u32*>(piece + 1024)[lane_id()];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 codes = fp4_codes(piece, half);
    const u32 factors = fp4_scales(scales, half) & ~0x30003000;  // 2^96 less, which the inputs took
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 a[4];
      float products[4] = {};
      unpack_fp4(word(codes, i), a);
      mma_bf16(products, a, x.pairs[0], x.pairs[1]);
      if (quad_lane() == i)
        sums[half][0] = products[half] * first_of(factors),
        sums[half][2] = products[2 + half] * second_of(factors);
    }
  }
}

// Completes a sum of products.
DEVICE float over_groups(float sum) { return BY_GROUP ? quad_sum(sum) : sum; }

// Where a piece lies in global memory. Finding that costs as much as multiplying it, so each lane of a warp
// finds another of the warp's pieces, and later starts its copy.
struct Source {
  const u8* bytes;
  const float* scales;

  // In a matrix whose rows have `blocks` blocks. `row` counts over all experts.
  DEVICE static Source of(const Weights& weights, u32 blocks, u32 row, u32 block) {
    const u32 index = row / 128 * blocks + block;
    return {weights.blocks + (u64(index) * 128 + row % 128) * ROW_BYTES,
            ROW_SCALED ? weights.row_scales + output_of(row) : weights.block_scales + index};
  }
};

struct WarpRing {
  alignas(128) u8 pieces[DEPTH][PIECE_BYTES];
  alignas(16) float scales[DEPTH][PIECE_SCALES];
  u64 filled[DEPTH];

  DEVICE void init() {
    if (lane_id() < DEPTH) barrier_init(filled + lane_id(), ROW_SCALED ? 1 : 2);
    __syncwarp();
  }

  // For one lane.
  DEVICE void fetch(int slot, const Source& source) {
    barrier_arrive_expecting(filled + slot, PIECE_BYTES + ROW_SCALED * sizeof(scales[0]));
    copy_bulk(pieces[slot], source.bytes, PIECE_BYTES, filled + slot, true);
    if constexpr (ROW_SCALED) {
      copy_bulk(scales[slot], source.scales, sizeof(scales[0]), filled + slot, false);
    } else {
      copy_4(scales[slot], source.scales);
      barrier_arrive_after_copies(filled + slot);
    }
  }

  // The products of a piece that has arrived, as a fragment of 16 outputs by 8 columns.
  DEVICE void multiply(float (&products)[4], int slot, const Inputs& x) const {
    float sums[2][4] = {};
    (BY_GROUP ? multiply_fp4_by_group : FP4 ? multiply_fp4 : multiply_fp8)(sums, pieces[slot], x);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      products[i] = (sums[0][i] + sums[1][i]) * scales[slot][ROW_SCALED ? output_of(quad() + i / 2 * 8) : 0];
  }
};
