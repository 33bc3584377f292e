// Persistent GEMM with swapped operands, for FP4 weights and for FP8 experts with few tokens each. A tile is
// 8 to 128 tokens by 128 or 256 outputs. Short tiles are bound by the weights' bytes, and leave them nearly
// all of the ring; tall ones are bound by the tensor cores.
#include "ops/gemm/swap_ab_mma.cuh"

static_assert(PERSISTENT && BLOCK_N == 128 && STAGED == FP8_OUTPUT);

// With STAGED, this many neighbouring lanes quantise a token.
constexpr int TOKEN_LANES = BLOCK_M < 32 ? 16 : 8, TOKENS_A_PASS = 32 * MULTIPLYING_WARPS / TOKEN_LANES;

// What storing a tile needs from global memory, spread over a warp's lanes.
struct Lookups {
  // Of the output. With STAGED, a token's lanes each hold that of one pass.
  int rows[STAGED ? 1 : ceil_div(BLOCK_M, 32)];
  float row_scale;

  DEVICE void load(const Shared& shared, const Operands& op, const Tile& tile, int warp) {
    const int staged_token = threadIdx.x / TOKEN_LANES + lane_id() % TOKEN_LANES * TOKENS_A_PASS;
#pragma unroll
    for (int i = 0; i < (STAGED ? 1 : BLOCK_M); i += 32)
      rows[i / 32] = tile.output_row(shared.groups, op, STAGED ? staged_token : i + lane_id());
    const int side = quad_lane() / 2 % SIDES;
    const int output = tile.weight_row(side) + output_of(warp * 16 + quad_lane() % 2 * 8 + quad());
    row_scale = weights_of(op, side).row_scale(tile.expert, output);
  }

  // Of token `first + offset`, where both lie in one run of 32 and `first` is a constant.
  DEVICE int row(int first, int offset) const {
    return __shfl_sync(ALL_LANES, rows[first / 32], first % 32 + offset);
  }

  DEVICE int row_in_pass(int pass) const {
    return __shfl_sync(ALL_LANES, rows[0], lane_id() / TOKEN_LANES * TOKEN_LANES + pass);
  }

  // Of the weights' row `quad`, or of the one that is eight further down.
  DEVICE float scale(int side, int half) const {
    return ROW_SCALED ? __shfl_sync(ALL_LANES, row_scale, quad() * 4 + 2 * side + half) : 1;
  }
};

// A scale spans the outputs of all the warps, so the tile is regrouped in shared memory.
DEVICE void quantize_staged(Shared& shared, const Operands& op, const Tile& tile, const Lookups& lookups) {
  constexpr int PAIRS = 64 / TOKEN_LANES;
  const int column = threadIdx.x % TOKEN_LANES * 2 * PAIRS;
  named_wait(1, 32 * MULTIPLYING_WARPS);
#pragma unroll
  for (int pass = 0; pass < ceil_div(BLOCK_M, TOKENS_A_PASS); ++pass) {
    if (pass * TOKENS_A_PASS + warp_id() * (32 / TOKEN_LANES) >= tile.rows) break;
    const int token = pass * TOKENS_A_PASS + threadIdx.x / TOKEN_LANES, row = lookups.row_in_pass(pass);
    const uint4* staged = reinterpret_cast<const uint4*>(shared.staging.rows[token] + column);
    u32 pairs[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) pairs[i] = word(staged[i / 4], i % 4);
    u16 quantized[PAIRS];
    const float scale = quantize_group<OUTPUT_POWER_OF_TWO>(pairs, quantized);
    if (row < 0) continue;
    const i64 start = i64(row) * N + tile.first_output;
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
                       const float (&totals)[SIDES][SUMS], const Lookups& lookups, int warp) {
  float row_scales[SIDES][2];
#pragma unroll
  for (int i = 0; i < 2 * SIDES; ++i) row_scales[i / 2][i % 2] = lookups.scale(i / 2, i % 2);
  const int column = output_of(warp * 16 + 2 * quad_lane()), rows = tile.rows,
            first_output = tile.first_output;
#pragma unroll
  for (int i = 0; i < BLOCK_M / 8; ++i) {
    if (i % 2 == 0 && 8 * i >= rows) break;  // 16 tokens at a time, so that their latencies overlap
    const int row = STAGED ? 0 : lookups.row(8 * i, quad());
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
      const int output = first_output + side * BLOCK_N + column;
      if constexpr (STAGED) {
        *reinterpret_cast<uint2*>(shared.staging.rows[8 * i + quad()] + column) = four;
      } else if (row >= 0 && output < N) {
        *reinterpret_cast<uint2*>(op.output + 2 * (i64(row) * N + output)) = four;
      }
    }
  }
  if constexpr (STAGED) quantize_staged(shared, op, tile, lookups);
}

// Registers lie in two banks, even and odd, and vector loads fix a value's bank. With MXFP4, sums and scales
// come in the same order. Totals are handed over in the other, or a promotion would read one bank thrice.
DEVICE void swap_neighbours(float (&totals)[SIDES][SUMS]) {
#pragma unroll
  for (int i = 0; i < (W4A8 ? SIDES * SUMS : 0); i += 2) {
    float* pair = totals[i / SUMS] + i % SUMS;
    const float first = pair[0];
    pair[0] = pair[1], pair[1] = first;
  }
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  constexpr bool LOOKS_AHEAD = MXFP4_SIDES_OVERLAP;  // the other loops have no registers to spare
  float totals[SIDES][SUMS] = {};
  const auto live = [&] { return ceil_div(tile.rows, 8) * 4; };
  Lookups lookups;
  if (LOOKS_AHEAD) lookups.load(shared, op, tile, warp);
  if (tile.first_block > 0) HandOver::from(op, blockIdx.x - 1, warp).take(totals, live());
  swap_neighbours(totals);
  multiply_steps(totals, shared, tile, warp, at);
  if (tile.end_block < BLOCKS) {
    swap_neighbours(totals);
    return HandOver::from(op, blockIdx.x, warp).give(totals, live());
  }
  if (!LOOKS_AHEAD) lookups.load(shared, op, tile, warp);
  store_tile(shared, op, tile, totals, lookups, warp);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) swap_ab(PERSISTENT_PARAMETERS) {
  run_gemm(PERSISTENT_OPERANDS);
}
