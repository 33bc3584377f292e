// What delta_prepare.cu leaves for delta_scan.cu: FP16 operands for each tile of 64 tokens, already swizzled.
//
// With S the matrix before a tile, and g the logarithm of the decay from there up to each token:
//   C = T (V - exp(g) K S)      O = exp(g) Q S + P C      S' = exp(g_last) S + K^T (exp(g_last - g) C)
// T inverts the tile's own triangular system (the UT transform), and P holds its decayed query-key products.
// Operands are FP16, since keys have unit length and BF16's rounding would build up in S.
#pragma once
#include "ops/gated_delta_net/delta_state.cuh"

constexpr int TILE = 64;

using Square = u8[TILE * 128];

struct KeyTile {
  Square queries[2], keys[2];
};

// In each run of 16 value channels, pairs are ordered 0 2 4 6 1 3 5 7. The scan's lanes then get four
// neighbouring channels of the output.
struct HeadTile {
  Square solver, matches, values[2];
  float from_start[TILE], to_end[TILE];  // exp(g) and exp(g_last - g)
};

struct Chunks {
  const int *slots, *lengths, *starts;
  int count;

  // Leaves room for each chunk's partial tile, so some numbers are unused.
  DEVICE int first_tile(int chunk) const { return (starts[chunk] - starts[0]) / TILE + chunk; }
};
