// FP4 weights by BF16 inputs. Each warp owns 16 outputs of each side, which it widens in registers; the
// tokens are the multiply's second operand, so a tile may be as short as 16. While one warpgroup widens, the
// other multiplies.
#include "gemm/wide_product.cuh"

constexpr int SUMS = HEIGHT / 2;

DEVICE void multiply_block(float (&totals)[SUMS], const u8* rows, const Stage& stage) {
  const uint4 scales = reinterpret_cast<const uint4*>(rows + 1024)[quad()];
  const u32 scale_words[4] = {scales.x, scales.y, scales.z, scales.w};
  u32 fragments[8][4];
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    const u32 codes = reinterpret_cast<const u32*>(rows)[step * 32 + lane_id()];
    widen_fp4(codes, fp4_scales(scale_words[step % 4], step / 4), fragments[step]);
  }
  pin(fragments);
  pin(totals);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 8; ++step)
    wgmma_bf16(totals, fragments[step], describe(stage.x[step / 4]) + step % 4 * 2, true);
  wgmma_commit();
  wgmma_wait<0>();
  pin(totals);
}

// The weights' rows are shuffled so that, once transposed, a lane holds four neighbouring outputs of a token.
DEVICE void store_tile(const Operands& op, const Tile& tile, const float (&totals)[SIDES][SUMS], int warp) {
  int rows[HEIGHT / 8];
#pragma unroll
  for (int i = 0; i < HEIGHT / 8; ++i)
    rows[i] = 8 * i + quad() < tile.rows ? tile.output_row(op, 8 * i + quad()) : -1;
  float row_scales[SIDES][2];
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = tile.weight_row(side) + warp * 16 + quad() / 2 * 4 + half * 2 + quad() % 2;
      row_scales[side][half] = op.weights[GATED ? side : 0].row_scale(tile.expert, output);
    }
  }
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
  float totals[SIDES][SUMS] = {};
#pragma unroll 1
  for (int block = 0; block < BLOCKS; ++block, at.advance()) {
    shared.ring.await_full(at);
    const Stage& stage = shared.stages[at.stage];
#pragma unroll
    for (int side = 0; side < SIDES; ++side)
      multiply_block(totals[side], stage.weights[side] + warp * 16 * ROW_BYTES, stage);
    shared.ring.release(at);
  }
  store_tile(op, tile, totals, warp);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) wide_fp4_product(PRODUCT_PARAMETERS) {
  run_product(PRODUCT_OPERANDS);
}
