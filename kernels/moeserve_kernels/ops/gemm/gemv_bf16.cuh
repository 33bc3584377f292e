// The K loop of the BF16 GEMVs, for up to 8 * OCTETS tokens. Weights are row-major [N, K] or PACKED, and are
// fetched ahead of `pdl_wait`. A warp streams SLICES runs of 16 rows into mma.sync fragments. K is split over
// the K_WARPS warps of a CTA, and over SPLITS neighbouring CTAs.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int SIDES = GATED ? 2 : 1;
constexpr int PARTS = SIDES * SLICES;  // 16-row fragments that a warp holds
constexpr int ROW_WARPS = THREADS / 32 / K_WARPS;
constexpr int BLOCK_N = ROW_WARPS * SLICES * 16;
constexpr int STEPS = K / 64, STRIDE = K_WARPS * SPLITS;

// A lane's share of 16 rows by 64 inputs: two runs of eight from an upper row, and two from a lower one. The
// order of K is free, as long as x is read in the same one.
struct Fragment {
  uint4 chunks[PACKED ? 3 : 4];

  DEVICE u32 pair(int lower, int run, int i) const {
    if constexpr (PACKED) {  // see formats/packed_bf16.py; the exponents come out as -15 to 0
      const u32 nibbles = word(chunks[2], 2 * lower + run);
      const u32 high = mask_or(i < 2 ? nibbles : nibbles >> 4 | nibbles << 28, 0x87878787, 0x38383838);
      return permute_bytes(word(chunks[lower], 2 * run + i / 2), high, i % 2 ? 0x7362 : 0x5140);
    } else {
      return word(chunks[2 * lower + run], i);
    }
  }
};

// By token and row, padded against bank conflicts.
using Sums = float[SIDES][8 * OCTETS][BLOCK_N + 4];

DEVICE Fragment fetch(const u8* weights, int first_row, int step) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < sizeof(Fragment) / 16; ++i) {
    const i64 tile = min(first_row, N - 1) / 16, row = min(first_row + i / 2 * 8 + quad(), N - 1);
    fragment.chunks[i] =
        stream_16(weights + (PACKED ? ((tile * STEPS + step) * 3 + i) * 512 + lane_id() * 16
                                    : row * (2 * K) + step * 128 + i % 2 * 64 + quad_lane() * 16));
  }
  return fragment;
}

DEVICE void accumulate(float (&sums)[OCTETS][4], const Fragment& w, const uint4 (&x)[OCTETS][2]) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int run = step / 2, i = step % 2 * 2;
    const u32 a[4] = {w.pair(0, run, i), w.pair(1, run, i), w.pair(0, run, i + 1), w.pair(1, run, i + 1)};
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      mma_bf16(sums[octet], a, word(x[octet][run], i), word(x[octet][run], i + 1));
  }
}

template <int COUNT>
DEVICE float total_of(const Sums (&parts)[COUNT], int side, int token, int row) {
  float total = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) total += parts[i][side][token][row];
  return total;
}

DEVICE int split() { return blockIdx.x % SPLITS; }

DEVICE int first_output() { return blockIdx.x / SPLITS * BLOCK_N; }

// Leaves each warp's sums in shared memory, visible to the whole CTA.
template <typename Wait>
DEVICE void sum_by_warp(Sums (&of_warps)[K_WARPS], const u8* x, int x_stride, int tokens, const u8* w0,
                        const u8* w1, Wait wait_for_inputs) {
  const int k_warp = warp_id() % K_WARPS, own_rows = warp_id() / K_WARPS * SLICES * 16;
  const int first_step = split() * K_WARPS + k_warp;

  Fragment fragments[IN_FLIGHT][PARTS];
  const auto refill = [&](int i, int step) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const int first_row = first_output() + own_rows + part % SLICES * 16;
      if (step < STEPS) fragments[i][part] = fetch(part < SLICES ? w0 : w1, first_row, step);
    }
  };
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) refill(i, first_step + i * STRIDE);
  wait_for_inputs();

  float sums[PARTS][OCTETS][4] = {};
#pragma unroll 1
  for (int first = first_step; first < STEPS; first += IN_FLIGHT * STRIDE) {
    uint4 inputs[IN_FLIGHT][OCTETS][2];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT * OCTETS * 2; ++i) {
      const int step = first + i / (2 * OCTETS) * STRIDE, token = i / 2 % OCTETS * 8 + quad();
      const u8* source = x + token * x_stride + step * 128 + i % 2 * 64 + quad_lane() * 16;
      inputs[i / (2 * OCTETS)][i / 2 % OCTETS][i % 2] =
          token < tokens && step < STEPS ? *reinterpret_cast<const uint4*>(source) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * STRIDE >= STEPS) break;
#pragma unroll
      for (int part = 0; part < PARTS; ++part) accumulate(sums[part], fragments[i][part], inputs[i]);
      if (STEPS > IN_FLIGHT * STRIDE) refill(i, first + (i + IN_FLIGHT) * STRIDE);
    }
  }

#pragma unroll
  for (int j = 0; j < PARTS * OCTETS * 4; ++j) {
    const int part = j / 4 / OCTETS, octet = j / 4 % OCTETS, i = j % 4;
    const int token = 8 * octet + 2 * quad_lane() + i % 2,
              row = own_rows + part % SLICES * 16 + i / 2 * 8 + quad();
    of_warps[k_warp][part / SLICES][token][row] = sums[part][octet][i];
  }
  __syncthreads();
}
