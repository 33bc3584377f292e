// The experts' product for a few tokens, where only the weights' bytes count. Each warp streams 16 rows of
// them straight into registers.
//
// A block covers SLICES such slices of rows, and a slice's warps divide its inputs. Each row of an expert
// has blocks of its own. With SORTED, those of every eighth row of one expert also make the next seven.
#include "ops/gemm/gemm.cuh"

constexpr int SIDES = GATED ? 2 : 1;
constexpr int WARPS_A_SLICE = THREADS / 32 / SLICES;
constexpr int CHUNKS = FP4 ? 2 : 4;

// A lane's share of 16 outputs by 128 inputs.
struct Fragment {
  uint4 chunks[CHUNKS];
  u32 scales;
};

DEVICE Fragment fetch(const Weights& weights, int expert, int first_row, int block) {
  const u8* rows = weights.rows(expert, first_row) + block * (128 * ROW_BYTES);
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    const int chunk = quad_lane() + i % 2 * 4;
    fragment.chunks[i] =
        stream_16(rows + (FP4 ? chunk * 128 + quad() * 16 : swizzled(quad() + i / 2 * 8, chunk)));
  }
  fragment.scales = FP4 ? stream_4(rows + 1024 + lane_id() * 4)
                        : stream_4(weights.block_scales + Weights::first_block(expert, first_row) + block);
  return fragment;
}

// A lane's 32 inputs of one block: two runs of 16, in pairs. A quad holds one token.
struct Inputs {
  u32 pairs[16];    // BF16 for FP4 weights, else quantised and widened to FP16
  float scales[2];  // of the two tokens whose sums this lane holds
};

DEVICE Inputs read_inputs(const Operands& op, int token, bool live, int block) {
  const u8* x = op.x + i64(token) * op.x_stride + (block * 128 + quad_lane() * 16) * INPUT_BYTES;
  Inputs inputs;
  u32 words[8 * INPUT_BYTES];
#pragma unroll
  for (int i = 0; i < 2 * INPUT_BYTES; ++i) {
    const u8* source = x + i / INPUT_BYTES * 64 * INPUT_BYTES + i % INPUT_BYTES * 16;
    const uint4 chunk = live ? *reinterpret_cast<const uint4*>(source) : uint4{};
#pragma unroll
    for (int j = 0; j < 4; ++j) words[4 * i + j] = word(chunk, j);
  }
  if (!FP8_INPUT) {
#pragma unroll
    for (int i = 0; i < 8 * INPUT_BYTES; ++i) inputs.pairs[i] = words[i];
  }
  if (FP4) return inputs;

  u16 quantized[16];
  float scale;
  if (FP8_INPUT) {
    scale = live ? op.x_scales[token * BLOCKS + block] : 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) quantized[i] = words[i / 2] >> i % 2 * 16;
  } else {
    scale = quantize_group<POWER_OF_TWO>(inputs.pairs, quantized);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) inputs.pairs[i] = fp8_to_f16_pair(quantized[i]);
  for (int i = 0; i < 2; ++i) inputs.scales[i] = __shfl_sync(ALL_LANES, scale, (2 * quad_lane() + i) * 4);
  return inputs;
}

// A sum does not care which inputs a lane holds, as long as its weights and its inputs agree.
DEVICE void accumulate(float (&sums)[4], const Fragment& w, const Inputs& x) {
  float partial[2][4] = {};
#pragma unroll
  for (int run = 0; run < 2; ++run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (FP4) {
        u32 a[4];
        widen_fp4(word(w.chunks[run], i), fp4_scales(w.scales, run), a);
        mma_bf16(sums, a, x.pairs[8 * run + i], x.pairs[8 * run + i + 4]);
      } else {
        const u32 upper = word(w.chunks[run], i), lower = word(w.chunks[run + CHUNKS / 2], i);
        const u32 a[4] = {fp8_to_f16_pair(upper), fp8_to_f16_pair(lower), fp8_to_f16_pair(upper >> 16),
                          fp8_to_f16_pair(lower >> 16)};
        mma_f16(partial[run], a, x.pairs[8 * run + 2 * i], x.pairs[8 * run + 2 * i + 1]);
      }
    }
  }
  if constexpr (!FP4) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] += (partial[0][i] + partial[1][i]) * (__uint_as_float(w.scales) * x.scales[i % 2]);
  }
}

// The output rows that a block makes, and their expert: -1 if there are none.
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
  const int token = live ? u32(columns.row) / ROWS_PER_INPUT : 0;

  // Each fragment's registers are refilled as soon as it is used, so IN_FLIGHT blocks are always on their
  // way.
  Fragment fragments[IN_FLIGHT][SIDES];
  const auto refill = [&](int i, int block) {
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      if (block < BLOCKS) fragments[i][side] = fetch(op.weights[side], expert, first_row, block);
    }
  };
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) refill(i, split + i * WARPS_A_SLICE);
  const int row = threadIdx.x % (SLICES * 16), channel = output_of(blockIdx.x * SLICES * 16 + row);
  const float row_scales[2] = {op.weights[0].row_scale(expert, channel),
                               GATED ? op.weights[1].row_scale(expert, channel) : 0};
  if (EARLY) pdl_wait();

  float sums[SIDES][4] = {};
  for (int first = 0; first < BLOCKS; first += IN_FLIGHT * WARPS_A_SLICE) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int block = first + split + i * WARPS_A_SLICE;
      if (BLOCKS % (IN_FLIGHT * WARPS_A_SLICE) != 0 && block >= BLOCKS) break;
      const Inputs inputs = read_inputs(op, token, live, block);
#pragma unroll
      for (int side = 0; side < SIDES; ++side) accumulate(sums[side], fragments[i][side], inputs);
      if (BLOCKS > IN_FLIGHT * WARPS_A_SLICE) refill(i, block + IN_FLIGHT * WARPS_A_SLICE);
    }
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
