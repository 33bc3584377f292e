// Dense FP8 or FP4 GEMV for up to eight tokens: output[tokens, N] = x[tokens, K] @ weights[N, K].T, where x
// may be the result of an add-and-norm (NORMED). Bound by latency: all the weights reach shared memory while
// the previous kernel still runs, and no CTA needs another's sums.
//
// A CTA makes SLICES runs of 16 outputs, and its warps split K. Tokens are the columns of the multiply.
#include "ops/gemm/gemv_norm.cuh"

constexpr int CHUNKS = 2 * INPUT_BYTES;  // of 16 bytes, in a lane's share of a block of x

// A warp's sums take the place of its ring. With NORMED, `StagedRows` follow the rings.
using Sums = float[TOKENS][SLICES * 16];
static_assert(DEPTH == WARP_BLOCKS * SLICES && DEPTH <= 32 && sizeof(Sums) <= DEPTH * PIECE_BYTES);
static_assert(WARPS * sizeof(WarpRing) + NORMED * sizeof(StagedRows) <= SHARED_BYTES);
static_assert(NORMED || FP8_INPUT == !FP4);

// A quad's block of a row that is already in the weights' input format.
struct GivenBlock {
  uint4 chunks[CHUNKS];
  float scales[2];  // of the two columns whose sums this lane holds

  DEVICE void load(const u8* x, int stride, const float* x_scales, int tokens, int block) {
    x += block * 128 * INPUT_BYTES;
    if constexpr (BY_GROUP) {
      const u32* group = reinterpret_cast<const u32*>(x) + 8 * own_group();
      chunks[0] = {group[quad_lane()], group[4 + quad_lane()]};
    }
    const u8* source = x + quad() * stride + quad_lane() * 16;
#pragma unroll
    for (int i = 0; i < CHUNKS * !BY_GROUP; ++i)
      chunks[i] = quad() < tokens ? *reinterpret_cast<const uint4*>(source + 64 * i) : uint4{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * quad_lane() + i;
      scales[i] = FP8_INPUT && token < tokens ? x_scales[token * BLOCKS + block] : 1;
    }
  }

  DEVICE Inputs inputs() const {
    Inputs x = {chunks[0].x, chunks[0].y};
    if constexpr (BY_GROUP) prepare_inputs(x.pairs);
#pragma unroll
    for (int i = 0; i < CHUNKS * !BY_GROUP; ++i) {
      u32 words[4] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
      transpose_in_quad(words);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (FP8_INPUT) {
          const uint2 wide = fp8_to_f16_pairs(words[j]);
          x.pairs[8 * i + 2 * j] = wide.x, x.pairs[8 * i + 2 * j + 1] = wide.y;
        } else {
          x.pairs[4 * i + j] = words[j];
        }
      }
    }
    return x;
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    gemv_dense(NORM_PARAMETERS, const float* x_scales, int tokens, const u8* blocks,
               const float* block_scales, const float* row_scales, u16* output) {
  WarpRing* rings = reinterpret_cast<WarpRing*>(shared_memory());
  StagedRows& staged = *reinterpret_cast<StagedRows*>(rings + WARPS);
  const Weights weights = {blocks, block_scales, row_scales};
  const NormOperands norm = NORM_OPERANDS;
  const int warp = warp_id(), first_row = blockIdx.x * SLICES * 16;
  WarpRing& ring = rings[warp];
  const int row = min(first_row + lane_id() % SLICES * 16, PANELS * 128 - 16);  // past the end, rows repeat
  const Source source = Source::of(weights, BLOCKS, row, lane_id() / SLICES * WARPS + warp);

  RowShare rows;
  GivenBlock given[WARP_BLOCKS];
  if constexpr (NORMED) rows.fetch_gains(norm);
  ring.init();
  if (lane_id() < DEPTH) ring.fetch(lane_id(), source);
  pdl_wait();
  if constexpr (NORMED) {
    rows.load(norm);
    rows.normalize(norm, staged, blockIdx.x == 0);
    rows.stage(staged);
  } else {
#pragma unroll
    for (int i = 0; i < WARP_BLOCKS; ++i)
      given[i].load(reinterpret_cast<const u8*>(x), x_stride * INPUT_BYTES, x_scales, tokens,
                    i * WARPS + warp);
  }

#pragma unroll
  for (u64& filled : ring.filled) barrier_wait(&filled, 0);
  float sums[SLICES][4] = {};
#pragma unroll
  for (int i = 0; i < WARP_BLOCKS; ++i) {
    const int block = i * WARPS + warp;
    const Inputs inputs = NORMED ? staged.inputs(block, min(quad(), TOKENS - 1)) : given[i].inputs();
    const auto scale_of = [&](int j) {
      return NORMED ? staged.scales[block][min(2 * quad_lane() + j, TOKENS - 1)] : given[i].scales[j];
    };
    const float scales[2] = {scale_of(0), scale_of(1)};
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      float products[4];
      ring.multiply(products, i * SLICES + slice, inputs);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[slice][j] += FP4 ? products[j] : products[j] * scales[j % 2];
    }
  }

  __syncwarp();
  Sums& own = *reinterpret_cast<Sums*>(&ring);
#pragma unroll
  for (int n = 0; n < 4 * SLICES; n += TOKENS > 1 ? 1 : 2) {
    const int token = 2 * quad_lane() + n % 2;
    const float sum = over_groups(sums[n / 4][n % 4]);
    if (token < tokens) own[token][n / 2 * 8 + quad()] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * SLICES * 16; i += THREADS) {
    const float total = tree_sum<WARPS, sizeof(WarpRing) / 4>(reinterpret_cast<float*>(rings) + i);
    const int channel = output_of(first_row + i % (SLICES * 16));
    if (channel < N) output[i / (SLICES * 16) * N + channel] = to_bf16_pair(total, 0);
  }
}
