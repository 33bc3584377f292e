// Persistent FP8 by FP8 GEMM for many tokens, dense or by expert, in tiles of 128 tokens by up to 256
// outputs. Bound by the tensor cores. Each warpgroup owns 64 tokens: while one promotes a K block's sums into
// float32 with their scales, the other multiplies. SwiGLU and the next GEMM's quantisation are fused.
#include "ops/gemm/persistent.cuh"

static_assert(SPLITS == 1);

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

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  const int first_token = warp / 4 * 64, token = warp * 16 + quad();
  if (first_token >= tile.rows) {
    for (int block = 0; block < BLOCKS; ++block, at.advance())
      shared.ring.await_full(at), shared.ring.release(at);
    return;
  }
  const int rows[2] = {tile.output_row(shared, op, token), tile.output_row(shared, op, token + 8)};
  float totals[SIDES][SUMS] = {}, sums[SUMS];
#pragma unroll 1
  for (int block = 0; block < BLOCKS; ++block, at.advance()) {
    shared.ring.await_full(at);
    const Stage& stage = shared.stages[at.stage];
    const StageScales& scales = shared.scales[at.stage];
    const u64 x = describe(stage.x[0] + first_token * 128);
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      const u64 weights = describe(stage.weights[side]);
      pin(sums);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma_fp8(sums, x + 2 * step, weights + 2 * step, step > 0);
      wgmma_commit();
      const float scale[2] = {scales.x[token] * scales.weights[side],
                              scales.x[token + 8] * scales.weights[side]};
      wgmma_wait<0>();
      pin(sums);
      if (side == SIDES - 1) shared.ring.release(at);
#pragma unroll
      for (int i = 0; i < SUMS; ++i) totals[side][i] = fmaf(sums[i], scale[i % 4 / 2], totals[side][i]);
      pin(totals[side]);
    }
  }
  store_tile(shared, op, tile, totals, token, rows);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) persistent_fp8(GEMM_PARAMETERS) {
  run_gemm(GEMM_OPERANDS);
  if (STAGED) await_bulk_stores();
}
