// Persistent GEMM with swapped operands, for FP4 weights and for FP8 experts with few tokens each. A tile is
// 8 to 128 tokens by 128 or 256 outputs. Short tiles are bound by the weights' bytes, and leave them nearly
// all of the ring; tall ones are bound by the tensor cores.
#include "ops/gemm/swap_ab_mma.cuh"

static_assert(PERSISTENT && BLOCK_N == 128 && STAGED == FP8_OUTPUT);

// The output rows of a tile's tokens, spread over a warp's lanes.
struct OutputRows {
  int held[ceil_div(BLOCK_M, 32)];

  // Of token `first + offset`, where both lie in one run of 32 and `first` is a constant.
  DEVICE int of(int first, int offset) const {
    return __shfl_sync(ALL_LANES, held[first / 32], first % 32 + offset);
  }
};

// A scale spans the outputs of all the warps, so the tile is regrouped in shared memory, half of it at a
// time.
DEVICE void quantize_staged(Shared& shared, const Operands& op, const Tile& tile) {
  constexpr int PAIRS = BLOCK_M / 8, LANES = 64 / PAIRS;
  const int first_token = threadIdx.x / LANES, column = threadIdx.x % LANES * 2 * PAIRS;
  const int rows[2] = {tile.output_row(shared.groups, op, first_token),
                       tile.output_row(shared.groups, op, first_token + BLOCK_M / 2)};
  named_wait(1, 32 * MULTIPLYING_WARPS);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint2* staged =
        reinterpret_cast<const uint2*>(shared.staging.rows[first_token + half * BLOCK_M / 2] + column);
    u32 pairs[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; i += 2) pairs[i] = staged[i / 2].x, pairs[i + 1] = staged[i / 2].y;
    u16 quantized[PAIRS];
    const float scale = quantize_group<OUTPUT_POWER_OF_TWO>(pairs, quantized);
    if (rows[half] < 0) continue;
    const i64 start = i64(rows[half]) * N + tile.first_output;
    struct alignas(PAIRS < 8 ? 2 * PAIRS : 16) {
      u32 words[PAIRS / 2];
    } bytes;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 2) bytes.words[i / 2] = quantized[i] | u32(quantized[i + 1]) << 16;
    *reinterpret_cast<decltype(bytes)*>(op.output + start + column) = bytes;
    if (column == 0) op.output_scales[start / 128] = scale;
  }
  named_wait(1, 32 * MULTIPLYING_WARPS);
}

// A warp's sums of eight tokens. Only dense layers write floats.
DEVICE void store_floats(const Operands& op, const Tile& tile, const float (&values)[4], int first_token,
                         int first_output, int warp) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = first_token + 2 * quad_lane() + i % 2;
    const int output = first_output + output_of(warp * 16 + i / 2 * 8 + quad());
    if (token < tile.rows && output < N)
      reinterpret_cast<float*>(op.output)[i64(tile.first_rank + token) * N + output] = values[i];
  }
}

// The weights' rows are shuffled so that, once transposed, a lane holds four neighbouring outputs of a token.
DEVICE void store_tile(Shared& shared, const Operands& op, const Tile& tile,
                       const float (&totals)[SIDES][SUMS], int warp) {
  OutputRows rows;
#pragma unroll
  for (int i = 0; i < (STAGED ? 0 : BLOCK_M); i += 32)
    rows.held[i / 32] = tile.output_row(shared.groups, op, i + lane_id());
  float row_scales[SIDES][2];
#pragma unroll
  for (int i = 0; i < 2 * SIDES; ++i) {
    const int output = tile.weight_row(i / 2) + output_of(warp * 16 + i % 2 * 8 + quad());
    row_scales[i / 2][i % 2] = op.weights[GATED ? i / 2 : 0].row_scale(tile.expert, output);
  }
  const int column = output_of(warp * 16 + 2 * quad_lane());
#pragma unroll
  for (int i = 0; i < BLOCK_M / 8; ++i) {
    if (8 * i >= tile.rows) break;
    const int row = STAGED ? 0 : rows.of(8 * i, quad());
#pragma unroll
    for (int side = 0; side < (GATED ? 1 : SIDES); ++side) {
      float values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        values[j] = totals[side][4 * i + j] * row_scales[side][j / 2];
        if (GATED) values[j] = swiglu(values[j], totals[SIDES - 1][4 * i + j] * row_scales[SIDES - 1][j / 2]);
      }
      if constexpr (FLOAT_OUTPUT) {
        store_floats(op, tile, values, 8 * i, tile.output(side), warp);
        continue;
      }
      const uint2 four = {transpose_8x8(to_bf16_pair(values[0], values[1])),
                          transpose_8x8(to_bf16_pair(values[2], values[3]))};
      const int output = tile.output(side) + column;
      if constexpr (STAGED) {
        *reinterpret_cast<uint2*>(shared.staging.rows[8 * i + quad()] + column) = four;
      } else if (row >= 0 && output < N) {
        *reinterpret_cast<uint2*>(op.output + 2 * (i64(row) * N + output)) = four;
      }
    }
  }
  if constexpr (STAGED) quantize_staged(shared, op, tile);
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  float totals[SIDES][SUMS] = {};
  const auto live = [&] { return ceil_div(tile.rows, 8) * 4; };
  if (tile.first_block > 0) HandOver::from(op, blockIdx.x - 1, warp).take(totals, live());
  multiply_steps(totals, shared, tile, warp, at);
  if (tile.end_block < BLOCKS) return HandOver::from(op, blockIdx.x, warp).give(totals, live());
  store_tile(shared, op, tile, totals, warp);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) swap_ab(PERSISTENT_PARAMETERS) {
  run_gemm(PERSISTENT_OPERANDS);
}
