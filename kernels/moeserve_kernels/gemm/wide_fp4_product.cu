// FP4 weights by BF16 inputs. While one warpgroup widens its weights, the other multiplies.
#include "gemm/fp4_multiply.cuh"

static_assert(SPLITS == 1);

// The weights' rows are shuffled so that, once transposed, a lane holds four neighbouring outputs of a token.
DEVICE void store_tile(const Operands& op, const Tile& tile, const float (&totals)[SIDES][SUMS], int warp,
                       const int (&rows)[HEIGHT / 8], const float (&row_scales)[SIDES][2]) {
#pragma unroll
  for (int i = 0; i < HEIGHT / 8; ++i) {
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
      const int output = tile.output(side) + warp * 16 + quad_lane() * 4;
      if (rows[i] >= 0 && output < N)
        *reinterpret_cast<uint2*>(op.output + 2 * (i64(rows[i]) * N + output)) = four;
    }
  }
}

DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp,
                          Cursor<STAGES>& at) {
  // What the store needs is asked for first, so that it arrives during the multiplies.
  int rows[HEIGHT / 8];
#pragma unroll
  for (int i = 0; i < HEIGHT / 8; ++i) rows[i] = tile.output_row(shared, op, 8 * i + quad());
  float totals[SIDES][SUMS] = {}, row_scales[SIDES][2];
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = tile.weight_row(side) + warp * 16 + output_of(8 * half + quad());
      row_scales[side][half] = op.weights[GATED ? side : 0].row_scale(tile.expert, output);
    }
  }
#pragma unroll 1
  for (int block = 0; block < BLOCKS; ++block, at.advance()) {
    shared.ring.await_full(at);
    multiply_fp4(totals, shared.stages[at.stage], warp, tile.rows);
    shared.ring.release(at);
  }
  store_tile(op, tile, totals, warp, rows, row_scales);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) wide_fp4_product(PRODUCT_PARAMETERS) {
  run_product(PRODUCT_OPERANDS);
}
