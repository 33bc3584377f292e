// What the Hopper GEMMs share: their operands, the weights' layout and FP4 widening.
//
// output[rows, N] = x[inputs, K] @ weights[N, K].T, where output row r reads input row r / ROWS_PER_INPUT.
// With ROUTED, row token * TOP_K + i uses the weights of that token's i-th expert.
//
// Weights are FP8, FP4 for BF16 inputs, or MXFP4 for FP8 inputs (W4A8). They lie in blocks of 128 outputs by
// 128 inputs: [expert][panel of outputs][K block][bytes]. hopper_layout.py arranges the bytes within a block.
// BF16 weights stay row-major, and `Weights::blocks` points at their tensor map.
#pragma once
#include "ops/gemm/swiglu.cuh"

constexpr int BLOCKS = K / 128;
constexpr int PANELS = (N + 127) / 128;
constexpr int ROW_BYTES = BF16 ? 256 : W4A8 ? 68 : FP4 ? 72 : 128;  // of one output in one block
constexpr bool BF16_MMA = BF16 || (FP4 && !W4A8);  // else inputs are FP8, with a scale for each K block
constexpr int INPUT_BYTES = FP8_INPUT ? 1 : 2;
constexpr int ROWS_PER_INPUT = GATED ? TOP_K : 1;
// Whether weights can be fetched ahead of `pdl_wait`. Gate and up follow the router directly, so they must
// wait for it; for `down`, the routing is two kernels old.
constexpr bool EARLY = !(ROUTED && GATED);

struct Weights {
  const u8* blocks;
  const float* block_scales;  // FP8 only: one for each block
  const float* row_scales;    // [expert][output], if ROW_SCALED

  DEVICE static int first_block(int expert, int output) { return (expert * PANELS + output / 128) * BLOCKS; }

  DEVICE const u8* rows(int expert, int output) const {
    return blocks + (i64(first_block(expert, output)) * 128 + output % 128) * ROW_BYTES;
  }

  DEVICE float row_scale(int expert, int output) const {
    return ROW_SCALED ? __uint_as_float(stream_4(row_scales + expert * (PANELS * 128) + output)) : 1.0f;
  }
};

struct Operands {
  const u8* x;
  const float* x_scales;
  int x_stride;  // in bytes
  int tokens;
  const int *topk_ids, *counts, *members;  // see `ExpertGroups`; the last two may be absent
  Weights weights[2];                      // the second is `up`, if GATED
  u8* output;
  float* output_scales;
  float4* partial_sums;  // this and the next are for stream_k.cuh
  u32* handed_over;
  const u8* down_weights;  // that follow, if these are gate and up
};

#define GEMM_PARAMETERS                                                                                  \
  const u8 *x, const float *x_scales, int x_stride, int tokens, const int *topk_ids, const int *counts,  \
      const int *members, const u8 *w0, const float *s0, const float *r0, const u8 *w1, const float *s1, \
      const float *r1, u8 *output, float *output_scales
#define GEMM_OPERANDS                                                                               \
  Operands {                                                                                        \
    x, x_scales, x_stride, tokens, topk_ids, counts, members, {{w0, s0, r0}, {w1, s1, r1}}, output, \
        output_scales                                                                               \
  }

// Undoes the shuffle of rows that lets the persistent kernels store whole vectors.
DEVICE int output_of(int row) {
  constexpr int RUN = FP4 ? 16 : 32;
  if (BF16) return row;
  return row / RUN * RUN + row % 8 / 2 * (RUN / 4) + row % RUN / 8 * 2 + row % 2;
}

// Two steps' scales share a word. Gives one step's, for rows `quad` and `quad + 8`, as a BF16 pair.
DEVICE u32 fp4_scales(u32 word, bool later) {
  return mask_or(later ? word >> 4 : word << 4, 0x0FF00FF0, 0x70007000);
}

// Where the codes of one step of 16 inputs, for rows `quad` and `quad + 8`, lie among a slice's bytes. They
// are swizzled so that a warp can read one step or four without bank conflicts.
DEVICE int fp4_chunk(int step, int quad) { return step * 128 + (quad ^ step % 4 * 2) * 16; }

// A word of eight codes becomes one 16x16 fragment. Each code's bits drop into a BF16 as its value times
// 2^-126. No four rotations of a word bring all its bits to those places, but five do, and the logic units
// XOR two words for free as they mask. hopper_layout.py solves for the word that gives the codes.
DEVICE void unpack_fp4(u32 codes, u32 (&fragment)[4]) {
  constexpr u32 CODES = 0x81C081C0;
  const auto rotated = [=](int bits) { return codes << bits | codes >> (32 - bits); };
  fragment[0] = codes & CODES;
  fragment[1] = rotated(12) & CODES;
  fragment[2] = (codes << 2 ^ codes << 6) & CODES;
  fragment[3] = (codes << 2 ^ rotated(8)) & CODES;
}

DEVICE void widen_fp4(u32 codes, u32 scales, u32 (&fragment)[4]) {
  unpack_fp4(codes, fragment);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    fragment[i] = scale_bf16_pair<false>(fragment[i], scales);
    fragment[i + 1] = scale_bf16_pair<true>(fragment[i + 1], scales);
  }
}

// The eight E2M1 magnitudes of one MXFP4 group, times its scale, as E5M2 bytes. `scales` has a byte for each
// of four groups, which is the E5M2 form of the code 0.5.
DEVICE uint2 mxfp4_table(u32 scales, int group) {
  const u32 half = permute_bytes(scales, 0, 0x4440 + group);
  return {half * 0x01010100 + 0x06040000, half * 0x01010101 + 0x0E0C0A08};
}

// A word of eight codes becomes eight E5M2 bytes, exactly, in seven instructions. A nibble's low three bits
// index the table. The signs are stored where one mask or one shift finds them.
DEVICE void widen_mxfp4(u32 codes, uint2 table, u32& first, u32& second) {
  const u32 indices = codes & 0x77777777;
  // Multiplying by one moves a half word without the logic units, which bound this loop.
  const u32 high_half = scale_bf16_pair<true>(0x3F803F80, indices);
  first = mask_or(codes, 0x80808080, permute_bytes(table.x, table.y, indices));
  second = mask_or(codes << 4, 0x80808080, permute_bytes(table.x, table.y, high_half));
}
