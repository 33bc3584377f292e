// Persistent FP8 by FP8 GEMM for many tokens, dense or by expert, in tiles of 128 tokens by up to 256
// outputs. Bound by the tensor cores. Each warpgroup owns 64 tokens: while one promotes a K block's sums into
// float32 with their scales, the other multiplies. SwiGLU and the next GEMM's quantisation are fused.
#include "ops/gemm/persistent.cuh"

static_assert(PERSISTENT);

template <int PAIRS>
DEVICE void store_row(const Operands& op, const u32 (&pairs)[PAIRS], int row, int first_output) {
  const i64 start = i64(row) * N + first_output;
  if constexpr (FP8_OUTPUT) {
    store_fp8_group<OUTPUT_POWER_OF_TWO>(op.output, op.output_scales, start, pairs, row >= 0);
  } else if (row >= 0) {
    store_bf16(reinterpret_cast<u16*>(op.output) + start, pairs, N - first_output);
  }
}

// Two lanes of a quad send one of its rows each.
DEVICE void send_staged(const Staging& staging, const Operands& op, const Tile& tile, int token,
                        const int (&rows)[2]) {
  publish_shared(), __syncwarp();
  const int row = quad_lane() == 0 ? rows[0] : quad_lane() == 1 ? rows[1] : -1;
  if (row < 0) return;
  store_bulk(op.output + 2 * (i64(row) * N + tile.first_output), staging.rows[token + 8 * quad_lane()],
             2 * min(TILE_OUTPUTS, N - tile.first_output));
}

// The weights' rows are shuffled so that a lane's sums are the channels that `pair_channel` gives it.
DEVICE void store_tile(Shared& shared, const Operands& op, const Tile& tile,
                       const float (&totals)[SIDES][SUMS], int token, const int (&rows)[2]) {
  if (STAGED) await_bulk_stores(), __syncwarp();
#pragma unroll
  for (int side = 0; side < (GATED ? 1 : SIDES); ++side) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[BLOCK_N / 8];
#pragma unroll
      for (int pair = 0; pair < BLOCK_N / 8; ++pair) {
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int sum = 4 * pair + 2 * half + i, output = tile.weight_row(side) + pair_channel(pair) + i;
          values[i] = totals[side][sum] * op.weights[0].row_scale(tile.expert, output);
          if (GATED)
            values[i] =
                swiglu(values[i], totals[SIDES - 1][sum] * op.weights[1].row_scale(tile.expert, output));
        }
        pairs[pair] = to_bf16_pair(values[0], values[1]);
      }
      if (STAGED) {
        store_bf16(shared.staging.rows[token + 8 * half] + side * BLOCK_N, pairs, BLOCK_N);
      } else {
        store_row(op, pairs, rows[half], tile.output(side));
      }
    }
  }
  if (STAGED) send_staged(shared.staging, op, tile, token, rows);
}

DEVICE void store_floats(const Operands& op, const Tile& tile, const float (&totals)[SIDES][SUMS],
                         const int (&rows)[2]) {
#pragma unroll
  for (int i = 0; i < SIDES * SUMS / 8; ++i) {
    const int side = i / (SUMS / 8), pair = i % (SUMS / 8) * 2,
              output = tile.output(side) + pair_channel(pair);
    if (output >= N) continue;
    float scales[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) scales[j] = op.weights[0].row_scale(0, output + j);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* sums = totals[side] + 4 * pair + 2 * half;
      if (rows[half] >= 0)
        *reinterpret_cast<float4*>(op.output + 4 * (i64(rows[half]) * N + output)) = {
            sums[0] * scales[0], sums[1] * scales[1], sums[4] * scales[2], sums[5] * scales[3]};
    }
  }
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  const int first_token = warp / 4 * 64, token = warp * 16 + quad();
  if (first_token >= tile.rows) {
    for (int block = tile.first_block; block < tile.end_block; ++block, at.advance())
      shared.ring.await_full(at), shared.ring.release(at);
    return;
  }
  const int rows[2] = {tile.output_row(shared.groups, op, token),
                       tile.output_row(shared.groups, op, token + 8)};
  float totals[SIDES][SUMS] = {}, sums[SUMS];
  if (tile.first_block > 0) HandOver::from(op, blockIdx.x - 1, warp).take(totals, SUMS);
#pragma unroll 1
  for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
    shared.ring.await_full(at);
    const Stage& stage = shared.stages[at.stage];
    const StageScales& scales = shared.scales[at.stage];
    const u64 x = describe(stage.x[0] + first_token * 128);
    // Read first: between the multiplies, waiting for shared memory would hold up the later ones.
    float x_scales[2] = {scales.x[token], scales.x[token + 8]};
    float weight_scales[2] = {scales.weights[0], scales.weights[SIDES - 1]};
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      const u64 weights = x + (BLOCK_M - first_token + side * BLOCK_N) * 8;  // they follow x in the stage
      pin(sums);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma_fp8(sums, x + 2 * step, weights + 2 * step, step > 0);
      wgmma_commit();
      // This passes at once. Its branch keeps the assembler from putting the scales' products between
      // multiplies.
      if (side == 0) shared.ring.await_full(at);
      wgmma_wait<0>();
      pin(sums), pin(x_scales), pin(weight_scales);
      if (side == SIDES - 1) shared.ring.release(at);
#pragma unroll
      for (int i = 0; i < SUMS; ++i)
        totals[side][i] = fmaf(sums[i], x_scales[i % 4 / 2] * weight_scales[side], totals[side][i]);
      pin(totals[side]);
    }
  }
  if (tile.end_block < BLOCKS) return HandOver::from(op, blockIdx.x, warp).give(totals, SUMS);
  if constexpr (FLOAT_OUTPUT) return store_floats(op, tile, totals, rows);
  store_tile(shared, op, tile, totals, token, rows);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) persistent_fp8(PERSISTENT_PARAMETERS) {
  run_gemm(PERSISTENT_OPERANDS);
  if (STAGED) await_bulk_stores();
}
