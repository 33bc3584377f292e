// A sequence's state, as the CUDA delta-net kernels lay it out, and the gates that they share.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int DIM = 128, SHARING = HEADS / KEY_HEADS, CHANNELS = (2 * KEY_HEADS + HEADS) * DIM;
constexpr int BEFORE = TAPS - 1;
// With this many rows, a decode overwrites none that it reads, or that a rejected draft leaves needed.
constexpr int RING = TAPS + DRAFTS;
constexpr float LOG2_E = 1.44269504f, LENGTH_EPS = 1e-6f;

// Warp w of 8 holds 16 value rows of a head's matrix, as the accumulators of mma.sync or wgmma. This is the
// value channel of a lane's upper (0) or lower (1) row. In that order the scan gets four neighbours to store.
DEVICE int value_of(int warp, int row) { return 16 * warp + quad() / 2 * 4 + 2 * row + quad() % 2; }

// What one token does: matrix = decay * matrix + correction * key^T. The vectors are FP16, as in prefill.
struct alignas(16) Update {
  u16 key[DIM], correction[DIM];  // the correction by row of the accumulators
  float decay;
};

// `matrix` has seen the sequence's first `applied` tokens, and `log` holds the updates of those after them.
// Entries at or past the next token's position are rejected drafts.
struct alignas(128) HeadState {
  float4 matrix[DIM / 16][DIM / 8][32];  // by warp, by eight keys, and by lane
  int applied[2];                        // for each half of the rows, since two CTAs may scan a head
  Update log[MOST_UPDATES];

  DEVICE int pending(int position, int half = 0) const {
    return min(max(position - applied[half], 0), MOST_UPDATES);
  }
};

// All zeros is a sequence that has not begun.
struct Slot {
  HeadState heads[HEADS];
  u16 ring[RING][CHANNELS];  // the convolution's latest inputs, by position

  DEVICE u16* input(int position) { return ring[(position + RING) % RING]; }
};

static_assert(sizeof(Slot) == SLOT_BYTES);

// Of a head's query (part 0), key (1) or value (2), among the convolution's channels.
DEVICE int first_channel(int head, int part) {
  return (part * KEY_HEADS + (part < 2 ? head / SHARING : head)) * DIM;
}

DEVICE float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-LOG2_E * x)); }

template <bool SILU>
DEVICE float output_gate(float z) {
  return SILU ? z * sigmoid(z) : sigmoid(z);
}

// The RMSNorm's factor for what a unit query read, with the query's scale of DIM^-0.5 folded in.
DEVICE float inverse_rms(float squares, float eps) { return rsqrtf(squares / DIM + eps * DIM); }

struct Gates {
  float log2_decay, strength;
};

// `a` and `b` are a token's projections for this head.
DEVICE Gates gates_of(float a, float b, float rate, float bias) {
  const float softplus = fmaxf(a + bias, 0) + log1pf(fast_exp2(-LOG2_E * fabsf(a + bias)));
  return {-LOG2_E * rate * softplus, sigmoid(b)};
}
