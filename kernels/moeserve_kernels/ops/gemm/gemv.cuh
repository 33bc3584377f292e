// The K loop of the quantised GEMVs: a warp streams a slice of 16 outputs straight into mma.sync fragments.
#pragma once
#include "ops/gemm/gemm.cuh"

constexpr int SIDES = GATED ? 2 : 1;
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
    fragment.chunks[i] = stream_16(rows + (W4A8  ? chunk * 128 + quad() * 16
                                           : FP4 ? fp4_chunk(chunk, quad())
                                                 : swizzled(quad() + i / 2 * 8, chunk)));
  }
  fragment.scales = W4A8  ? stream_4(rows + 1024 + quad() * 8 + quad_lane() % 2 * 4)
                    : FP4 ? stream_4(rows + 1024 + lane_id() * 4)
                          : stream_4(weights.block_scales + Weights::first_block(expert, first_row) + block);
  return fragment;
}

// A lane's 32 inputs of one K block: two runs of 16, in pairs. A quad holds one column of the multiply.
struct Inputs {
  u32 pairs[16];    // BF16 with BF16_MMA, else quantised and widened to FP16
  float scales[2];  // of the two columns whose sums this lane holds
};

DEVICE Inputs read_inputs(const Operands& op, int token, bool live, int block) {
  // W4A8 gives a lane one whole scale group.
  constexpr int LANES_APART = W4A8 ? 32 : 16, RUNS_APART = W4A8 ? 16 : 64;
  const u8* x = op.x + i64(token) * op.x_stride + (block * 128 + quad_lane() * LANES_APART) * INPUT_BYTES;
  Inputs inputs;
  u32 words[8 * INPUT_BYTES];
#pragma unroll
  for (int i = 0; i < 2 * INPUT_BYTES; ++i) {
    const u8* source = x + i / INPUT_BYTES * RUNS_APART * INPUT_BYTES + i % INPUT_BYTES * 16;
    const uint4 chunk = live ? *reinterpret_cast<const uint4*>(source) : uint4{};
#pragma unroll
    for (int j = 0; j < 4; ++j) words[4 * i + j] = word(chunk, j);
  }
  if (!FP8_INPUT) {
#pragma unroll
    for (int i = 0; i < 8 * INPUT_BYTES; ++i) inputs.pairs[i] = words[i];
  }
  if (BF16_MMA) return inputs;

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

// The order of K is free, as long as a lane's weights and inputs agree. Scales of FP8 operands are left out.
DEVICE void multiply(float (&first)[4], float (&second)[4], const Fragment& w, const Inputs& x) {
  u32 e5m2[2][4][2];  // row half, word, run
  if constexpr (W4A8) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 table = mxfp4_table(__shfl_sync(ALL_LANES, w.scales, quad() * 4 + half), quad_lane());
#pragma unroll
      for (int i = 0; i < 4; ++i)
        widen_mxfp4(word(w.chunks[half], i), table, e5m2[half][i][0], e5m2[half][i][1]);
    }
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int i = j / 2, run = j % 2;
    float (&sums)[4] = run ? second : first;
    u32 a[4];
    if constexpr (BF16_MMA) {
      widen_fp4(word(w.chunks[run], i), fp4_scales(w.scales, run), a);
      mma_bf16(sums, a, x.pairs[8 * run + i], x.pairs[8 * run + i + 4]);
      continue;
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      // An E5M2 byte is the high byte of an FP16.
      a[r] = W4A8 ? permute_bytes(e5m2[r % 2][i][run], 0, r < 2 ? 0x1404 : 0x3424)
                  : fp8_to_f16_pair(word(w.chunks[run + r % 2 * (CHUNKS / 2)], i) >> r / 2 * 16);
    }
    mma_f16(sums, a, x.pairs[8 * run + 2 * i], x.pairs[8 * run + 2 * i + 1]);
  }
}

DEVICE float scale_of(const Fragment& w, const Inputs& x, int column) {
  return BF16_MMA ? 1 : FP4 ? x.scales[column] : __uint_as_float(w.scales) * x.scales[column];
}

// One warp's pass over every WARPS-th K block of a slice. A fragment's registers are refilled as soon as it
// is used, so IN_FLIGHT blocks are always on their way.
template <int WARPS>
struct SliceStream {
  static_assert(BLOCKS % WARPS == 0);
  static constexpr int STEPS = BLOCKS / WARPS;

  const Operands& op;
  int expert, first_row, first_block;
  Fragment fragments[IN_FLIGHT][SIDES];

  DEVICE void refill(int slot, int step) {
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      if (step < STEPS)
        fragments[slot][side] = fetch(op.weights[side], expert, first_row, first_block + step * WARPS);
    }
  }

  DEVICE void start() {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) refill(i, i);
  }

  // Each quad's column of the multiply is a token.
  DEVICE void sum_tokens(float (&sums)[SIDES][4], int token, bool live) {
    for (int first = 0; first < STEPS; first += IN_FLIGHT) {
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (STEPS % IN_FLIGHT != 0 && first + i >= STEPS) break;
        const Inputs x = read_inputs(op, token, live, first_block + (first + i) * WARPS);
#pragma unroll
        for (int side = 0; side < SIDES; ++side) {
          if constexpr (BF16_MMA) {
            // Nothing is left to scale, and widening leaves no issue slots for separate adds.
            multiply(sums[side], sums[side], fragments[i][side], x);
            continue;
          }
          float parts[2][4] = {};
          multiply(parts[0], parts[1], fragments[i][side], x);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            sums[side][j] += (parts[0][j] + parts[1][j]) * scale_of(fragments[i][side], x, j % 2);
        }
        if (STEPS > IN_FLIGHT) refill(i, first + i + IN_FLIGHT);
      }
    }
  }

  // With one token, the columns hold eight K blocks of it instead, so that one load and one conversion serve
  // eight steps. Each step keeps only its own column. Every lane gets the sums of rows `quad` and `quad + 8`
  // in 0 and 2.
  DEVICE void sum_one_token(float (&sums)[SIDES][4], int token) {
    Inputs x;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step % 8 == 0)
        x = read_inputs(op, token, step + quad() < STEPS, first_block + (step + quad()) * WARPS);
#pragma unroll
      for (int side = 0; side < SIDES; ++side) {
        const Fragment& w = fragments[step % IN_FLIGHT][side];
        float parts[2][4] = {};
        multiply(parts[0], parts[1], w, x);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const float sum = parts[0][i + step % 2] + parts[1][i + step % 2];
          if (quad_lane() == step % 8 / 2) sums[side][i] += sum * scale_of(w, x, step % 2);
        }
      }
      refill(step % IN_FLIGHT, step + IN_FLIGHT);
    }
#pragma unroll
    for (int i = 0; i < 2 * SIDES; ++i) sums[i / 2][i % 2 * 2] = quad_sum(sums[i / 2][i % 2 * 2]);
  }
};
