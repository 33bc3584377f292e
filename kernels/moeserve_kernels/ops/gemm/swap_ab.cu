// The product for FP4 weights, and for FP8 experts that have few tokens each. Both warpgroups work on every
// tile however short it is, and short tiles leave nearly all of the ring to the weights.
#include "ops/gemm/swap_ab_mma.cuh"

static_assert(SPLITS == 1 && BLOCK_N == 128 && STAGED == FP8_OUTPUT);

// A scale spans the outputs of all the warps, so they hand each token's to one of them.
DEVICE void quantize_staged(Shared& shared, const Operands& op, const Tile& tile, int warp) {
  named_wait(1, 32 * MULTIPLYING_WARPS);
  for (int token = warp; token < tile.rows; token += MULTIPLYING_WARPS) {
    const uint2 four = reinterpret_cast<const uint2*>(shared.staging.rows[token])[lane_id()];
    const i64 start = i64(tile.output_row(shared, op, token)) * N + tile.first_output;
    u16 quantized[2];
    const float scale = quantize_group<OUTPUT_POWER_OF_TWO>({four.x, four.y}, quantized);
    reinterpret_cast<u32*>(op.output + start)[lane_id()] = quantized[0] | u32(quantized[1]) << 16;
    if (lane_id() == 0) op.output_scales[start / 128] = scale;
  }
  named_wait(1, 32 * MULTIPLYING_WARPS);
}

// The weights' rows are shuffled so that, once transposed, a lane holds four neighbouring outputs of a token.
DEVICE void store_tile(Shared& shared, const Operands& op, const Tile& tile,
                       const float (&totals)[SIDES][SUMS], int warp, const int (&rows)[BLOCK_M / 8],
                       const float (&row_scales)[SIDES][2]) {
  const int column = output_of(warp * 16 + 2 * quad_lane());
#pragma unroll
  for (int i = 0; i < BLOCK_M / 8; ++i) {
#pragma unroll
    for (int side = 0; side < (GATED ? 1 : SIDES); ++side) {
      float values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        values[j] = totals[side][4 * i + j] * row_scales[side][j / 2];
        if (GATED) values[j] = swiglu(values[j], totals[SIDES - 1][4 * i + j] * row_scales[SIDES - 1][j / 2]);
      }
      const uint2 four = {transpose_8x8(to_bf16_pair(values[0], values[1])),
                          transpose_8x8(to_bf16_pair(values[2], values[3]))};
      const int output = tile.output(side) + column;
      if constexpr (STAGED) {
        *reinterpret_cast<uint2*>(shared.staging.rows[8 * i + quad()] + column) = four;
      } else if (rows[i] >= 0 && output < N) {
        *reinterpret_cast<uint2*>(op.output + 2 * (i64(rows[i]) * N + output)) = four;
      }
    }
  }
  if constexpr (STAGED) quantize_staged(shared, op, tile, warp);
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  // What the store needs is asked for first, so that it arrives during the multiplies.
  int rows[BLOCK_M / 8];
#pragma unroll
  for (int i = 0; i < BLOCK_M / 8; ++i) rows[i] = tile.output_row(shared, op, 8 * i + quad());
  float totals[SIDES][SUMS] = {}, row_scales[SIDES][2];
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = tile.weight_row(side) + output_of(warp * 16 + 8 * half + quad());
      row_scales[side][half] = op.weights[GATED ? side : 0].row_scale(tile.expert, output);
    }
  }
  multiply_steps(totals, shared, tile, warp, at);
  store_tile(shared, op, tile, totals, warp, rows, row_scales);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) swap_ab(GEMM_PARAMETERS) {
  run_gemm(GEMM_OPERANDS);
}
