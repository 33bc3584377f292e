// The K loop of the BF16 GEMVs, for up to 8 * OCTETS tokens. Weights are row-major [N, K], and are fetched
// ahead of `pdl_wait`. A warp streams SLICES runs of 16 rows into mma.sync fragments. K is split over the
// K_WARPS warps of a CTA, and over SPLITS neighbouring CTAs.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int SIDES = GATED ? 2 : 1;
constexpr int PARTS = SIDES * SLICES;  // 16-row fragments that a warp holds
constexpr int ROW_WARPS = THREADS / 32 / K_WARPS;
constexpr int BLOCK_N = ROW_WARPS * SLICES * 16;
constexpr int STEPS = K / 64, STRIDE = K_WARPS * SPLITS;

// A lane's share of 16 rows by 64 inputs. The order of K is free, as long as x is read in the same one.
struct Fragment {
  uint4 upper[2], lower[2];
};

// By token and row, padded against bank conflicts.
using Sums = float[SIDES][8 * OCTETS][BLOCK_N + 4];

DEVICE Fragment fetch(const u8* weights, int first_row, int step) {
  const auto chunk = [&](int row, int i) {
    return stream_16(weights + i64(min(row, N - 1)) * (2 * K) + step * 128 + i * 64 + quad_lane() * 16);
  };
  const int row = first_row + quad();
  return {{chunk(row, 0), chunk(row, 1)}, {chunk(row + 8, 0), chunk(row + 8, 1)}};
}

DEVICE void accumulate(float (&sums)[4], const Fragment& w, const uint4 (&x)[2]) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const uint4 &upper = w.upper[i / 4], &lower = w.lower[i / 4];
    const u32 a[4] = {word(upper, i % 4), word(lower, i % 4), word(upper, i % 4 + 1), word(lower, i % 4 + 1)};
    mma_bf16(sums, a, word(x[i / 4], i % 4), word(x[i / 4], i % 4 + 1));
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
      for (int j = 0; j < PARTS * OCTETS; ++j)
        accumulate(sums[j / OCTETS][j % OCTETS], fragments[i][j / OCTETS], inputs[i][j % OCTETS]);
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
