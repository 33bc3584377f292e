// The experts' GEMV, for steps in which an expert gets about one token. Bound by the weights' bytes, or by
// latency. Each warp streams a slice of 16 outputs straight into mma.sync fragments.
//
// A CTA covers SLICES slices, and a slice's warps split K. Each output row has CTAs of its own. With SORTED,
// those of every eighth row of one expert also make the next seven.
#include "ops/gemm/gemv.cuh"

constexpr int WARPS_A_SLICE = THREADS / 32 / SLICES;

// The output rows that a CTA makes, and their expert: -1 if there are none.
struct Columns {
  int expert, count;
  int row;  // of this lane's quad
};

DEVICE Columns find_columns(const Operands& op, int index) {
  Columns columns = {op.topk_ids[index], !SORTED, index};
  if (!SORTED) return columns;
  constexpr int AT_ONCE = 8;
  int earlier = 0;
  for (int start = 0; start < op.tokens * TOP_K; start += 32 * AT_ONCE) {
    int ids[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int row = start + 32 * i + lane_id();
      ids[i] = row < op.tokens * TOP_K ? op.topk_ids[row] : -1;
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int first = start + 32 * i;
      const u32 same = __ballot_sync(ALL_LANES, ids[i] == columns.expert && ids[i] >= 0);
      if (!same) continue;
      earlier += __popc(same & lanes_below(index - first));
      for (u32 rest = same & ~lanes_below(index - first); rest && columns.count < 8; rest &= rest - 1) {
        if (columns.count++ == quad()) columns.row = first + __ffs(rest) - 1;
      }
    }
  }
  return earlier % 8 ? Columns{-1} : columns;
}

struct Shared {
  float sums[SLICES][WARPS_A_SLICE][SIDES][8][16];
  int output_rows[8];
};

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) gemv(GEMM_PARAMETERS) {
  const Operands op = GEMM_OPERANDS;
  const int slice = warp_id() / WARPS_A_SLICE, split = warp_id() % WARPS_A_SLICE;
  const int first_row = (blockIdx.x * SLICES + slice) * 16;

  if (!EARLY) pdl_wait();
  const Columns columns = find_columns(op, blockIdx.y);
  const int expert = columns.expert;
  if (expert < 0) {
    if (EARLY) pdl_wait();
    return;
  }
  const bool live = quad() < columns.count;
  const int token = u32(columns.row) / ROWS_PER_INPUT;

  SliceStream<WARPS_A_SLICE> stream = {op, expert, first_row, split};
  stream.start();
  const int row = threadIdx.x % (SLICES * 16), channel = output_of(blockIdx.x * SLICES * 16 + row);
  const float row_scales[2] = {op.weights[0].row_scale(expert, channel),
                               GATED ? op.weights[1].row_scale(expert, channel) : 0};
  if (EARLY) pdl_wait();

  float sums[SIDES][4] = {};
  if constexpr (SORTED) {
    stream.sum_tokens(sums, token, live);
  } else {
    stream.sum_one_token(sums, token);
  }

  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      shared.sums[slice][split][side][2 * quad_lane() + i % 2][quad() + i / 2 * 8] = sums[side][i];
  }
  if (threadIdx.x < 32 && quad_lane() == 0) shared.output_rows[quad()] = columns.row;
  __syncthreads();

  for (int column = threadIdx.x / (SLICES * 16); column < columns.count; column += 2 * WARPS_A_SLICE) {
    float totals[SIDES] = {};
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
#pragma unroll
      for (int s = 0; s < WARPS_A_SLICE; ++s)
        totals[side] += shared.sums[row / 16][s][side][column][row % 16];
      totals[side] *= row_scales[side];
    }
    const float result = GATED ? swiglu(totals[0], totals[SIDES - 1]) : totals[0];
    const i64 output_row = shared.output_rows[column];
    if (channel < N) reinterpret_cast<u16*>(output)[output_row * N + channel] = to_bf16_pair(result, 0);
  }
}
