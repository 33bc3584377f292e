// Split-K over a cluster. Its SPLITS CTAs each sum a part of K for one tile, and then each reduces some of
// the tile's tokens through distributed shared memory.
#pragma once
#include "ops/gemm/fp8_mma.cuh"
#include "ops/gemm/swap_ab_mma.cuh"

static_assert(TILE_OUTPUTS == 128 && !ROUTED);

// Where the warpgroups take alternate K blocks, each has a part of the sums.
constexpr int PARTS = SWAP_AB || GATED ? 1 : 2;

// By token and row of weights, padded against bank conflicts. They take the place of the ring's stages.
using Sums = float[SIDES * PARTS][BLOCK_M][128 + (SWAP_AB ? 4 : 8)];

// A lane finishes four rows of weights, which are two pairs of neighbouring outputs.
DEVICE int lane_output(const Tile& tile, int i) { return tile.first_output + output_of(4 * lane_id() + i); }

DEVICE void store_token(const Operands& op, const Tile& tile, const Sums& sums, int token,
                        const float (&row_scales)[SIDES][4]) {
  float values[SIDES][4] = {};
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
#pragma unroll
    for (int i = 0; i < SPLITS * PARTS; ++i) {
      const float4 part = read_from_block(i / PARTS, sums[side + i % PARTS][token] + 4 * lane_id());
      values[side][0] += part.x, values[side][1] += part.y, values[side][2] += part.z;
      values[side][3] += part.w;
    }
  }
  const auto result = [&](int i) {
    const float first = values[0][i] * row_scales[0][i];
    return GATED ? swiglu(first, values[SIDES - 1][i] * row_scales[SIDES - 1][i]) : first;
  };
  if constexpr (FLOAT_OUTPUT) {
    float* row = reinterpret_cast<float*>(op.output) + i64(tile.first_rank + token) * N;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if (lane_output(tile, i) < N)
        *reinterpret_cast<float2*>(row + lane_output(tile, i)) = {result(i), result(i + 1)};
    }
    return;
  }
  const u32 pairs[2] = {to_bf16_pair(result(0), result(1)), to_bf16_pair(result(2), result(3))};
  const i64 start = i64(tile.first_rank + token) * N;
  u16 quantized[2];
  if (FP8_OUTPUT) {
    const float scale = quantize_group<OUTPUT_POWER_OF_TWO>(pairs, quantized);
    if (lane_id() == 0) op.output_scales[(start + tile.first_output) / 128] = scale;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int output = lane_output(tile, 2 * i);
    if (FP8_OUTPUT) {
      *reinterpret_cast<u16*>(op.output + start + output) = quantized[i];
    } else if (output < N) {
      *reinterpret_cast<u32*>(op.output + 2 * (start + output)) = pairs[i];
    }
  }
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  float totals[SIDES][SUMS] = {}, row_scales[SIDES][4];
#pragma unroll
  for (int i = 0; i < 4 * SIDES; ++i)
    row_scales[i / 4][i % 4] = op.weights[i / 4].row_scale(0, lane_output(tile, i % 4));
  if constexpr (SWAP_AB) {
    multiply_steps(totals, shared, tile, warp, at);
  } else {
    multiply_fp8_steps(totals, shared, tile, warp, at);
  }

  static_assert(sizeof(Sums) <= sizeof(shared.stages));
  Sums& sums = *reinterpret_cast<Sums*>(shared.stages);
  named_wait(1, 32 * MULTIPLYING_WARPS);
#pragma unroll
  for (int i = 0; i < (SWAP_AB ? SIDES : 1) * SUMS; ++i) {
    const int side = i / SUMS, column = i % SUMS / 4 * 8 + 2 * quad_lane() + i % 2, below = i % 4 / 2 * 8;
    float& sum = SWAP_AB ? sums[side][column][warp * 16 + quad() + below]
                         : sums[warp / 4][token_of(warp) + below][column];
    sum = totals[side][i % SUMS];
  }
  cluster_sync();
  for (int token = blockIdx.x % SPLITS + SPLITS * warp; token < tile.rows;
       token += SPLITS * MULTIPLYING_WARPS)
    store_token(op, tile, sums, token, row_scales);
}

// The grid has a cluster for every tile.
DEVICE void run_split_k(const Operands& op) {
  run_gemm(op);
  if (warp_id() >= MULTIPLYING_WARPS) cluster_sync();
  cluster_leave();
}
