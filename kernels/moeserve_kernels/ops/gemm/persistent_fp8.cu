// Persistent FP8 by FP8 GEMM for many tokens, dense or by expert, in tiles of 128 tokens by up to 256
// outputs, or of 64 by 128. Bound by the tensor cores. SwiGLU and the next GEMM's quantisation are fused.
#include "ops/gemm/fp8_mma.cuh"

static_assert(PERSISTENT && (TALL || (SIDES == 1 && STAGED)));
// Short tiles need the staging rows to add up their warpgroups' sums.
constexpr bool BULK_STORES = STAGED && TALL;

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
  if (BULK_STORES) await_bulk_stores(), __syncwarp();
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
      if (BULK_STORES) {
        store_bf16(shared.staging.rows[token + 8 * half] + side * BLOCK_N, pairs, BLOCK_N);
      } else {
        store_row(op, pairs, rows[half], tile.output(side));
      }
    }
  }
  if (BULK_STORES) send_staged(shared.staging, op, tile, token, rows);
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

// The second warpgroup gives its K blocks' sums to the first, half of them at a time.
DEVICE void join_warpgroups(Shared& shared, float (&totals)[SUMS], int warp) {
  static_assert(TALL || sizeof(Staging) >= 128 * SUMS / 2 * sizeof(float));
  float4* given = reinterpret_cast<float4*>(&shared.staging) + threadIdx.x % 128;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* part = totals + half * SUMS / 2;
    named_wait(2 + warp % 4, 64);
#pragma unroll
    for (int i = 0; i < SUMS / 2; i += 4) {
      if (warp >= 4) given[i * 32] = {part[i], part[i + 1], part[i + 2], part[i + 3]};
    }
    named_wait(2 + warp % 4, 64);
#pragma unroll
    for (int i = 0; i < SUMS / 2; i += 4) {
      if (warp >= 4) continue;
      const float4 four = given[i * 32];
      part[i] += four.x, part[i + 1] += four.y, part[i + 2] += four.z, part[i + 3] += four.w;
    }
  }
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  if (first_token_of(warp) >= tile.rows) {
    for (int block = tile.first_block; block < tile.end_block; ++block, at.advance())
      shared.ring.await_full(at), shared.ring.release(at);
    return;
  }
  const int token = token_of(warp);
  const int rows[2] = {tile.output_row(shared.groups, op, token),
                       tile.output_row(shared.groups, op, token + 8)};
  float totals[SIDES][SUMS] = {};
  if (tile.first_block > 0) HandOver::from(op, blockIdx.x - 1, warp).take(totals, SUMS);
  multiply_fp8_steps(totals, shared, tile, warp, at);
  if (tile.end_block < BLOCKS) return HandOver::from(op, blockIdx.x, warp).give(totals, SUMS);
  if constexpr (!TALL) {
    join_warpgroups(shared, totals[0], warp);
    if (warp >= 4) return;
  }
  if constexpr (FLOAT_OUTPUT) return store_floats(op, tile, totals, rows);
  store_tile(shared, op, tile, totals, token, rows);
}

template <bool GIVEN>
struct InputMap {
  using Type = TensorMap;
};

template <>
struct InputMap<false> {
  using Type = i64;
};

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    persistent_fp8(PERSISTENT_PARAMETERS, const __grid_constant__ InputMap<X_BY_TMA>::Type x_map) {
  if (X_BY_TMA) x = reinterpret_cast<const u8*>(&x_map);
  run_gemm(PERSISTENT_OPERANDS);
  if (BULK_STORES) await_bulk_stores();
}
