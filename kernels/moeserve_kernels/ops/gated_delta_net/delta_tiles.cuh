// What delta_prepare.cu leaves for the scan: FP16 operands for each tile of 64 tokens, already swizzled.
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

// Where this lane points `load_matrices` for a square's block at these multiples of 16.
DEVICE const u8* block_at(const u8* square, int rows, int columns) {
  return square + swizzled(16 * rows + lane_id() % 16, 2 * columns + lane_id() / 16);
}

// Tiles begin anew after the `cut` tokens that a snapshot covers, as they will for a prompt that restores it.
struct Chunk {
  int slot, past, start, count, snapshot, cut, first_tile;

  DEVICE int tiles_before_cut() const { return ceil_div(cut, TILE); }

  DEVICE int tiles() const { return tiles_before_cut() + ceil_div(count - cut, TILE); }

  DEVICE int begin(int tile) const {
    return tile < tiles_before_cut() ? tile * TILE : cut + (tile - tiles_before_cut()) * TILE;
  }

  // The tile holds no token from this one on.
  DEVICE int end(int tile) const { return tile < tiles_before_cut() ? cut : count; }
};

struct Chunks {
  const int *slots, *lengths, *starts, *cuts;

  // Leaves room for each chunk's partial tiles, so some numbers are unused.
  DEVICE int first_tile(int i) const { return (starts[i] - starts[0]) / TILE + (cuts ? 2 : 1) * i; }

  DEVICE Chunk operator[](int i) const {
    const int count = starts[i + 1] - starts[i];
    const int snapshot = cuts ? cuts[2 * i] : 0, cut = cuts ? cuts[2 * i + 1] : 0;
    return {slots[i], lengths[i] - count, starts[i], count, snapshot, cut, first_tile(i)};
  }
};
