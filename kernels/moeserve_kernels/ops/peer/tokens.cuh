// The window of dispatch and combine. Token t of sender s has slot t * RANKS + s on every rank, so senders
// ask for nothing and nothing is counted. A rank that has none of the token's experts gets only a flag. The
// experts read their rows where they arrive.
//
// Payloads need one buffer, since the reply shows that one was read. A bare flag gets no reply, so the
// dispatch's flags alternate between two.
//
// Constants: RANKS, ROWS, TOP_K, VALUES (16-byte chunks in a token's row), SCALES, CHANNELS, REPLY_CHUNKS
// (for each lane, in one packet of a reply), THREADS and WINDOW_BYTES.
#pragma once
#include "ops/peer/link.cuh"

constexpr int SLOTS = ROWS * RANKS;
constexpr int VALUE_CHUNKS = (VALUES + 31) / 32, SCALE_WORDS = (SCALES + 31) / 32;  // for each lane
constexpr int REPLY = CHANNELS / 8, SEGMENTS = (REPLY + 32 * REPLY_CHUNKS - 1) / (32 * REPLY_CHUNKS);
constexpr int AT_ONCE = 4;  // terms of a sum that are loaded together

// As `TokenLayout.arrays` lists it.
struct TokenWindow {
  u64 fault;
  alignas(256) u32 sent_epochs[ROWS];
  alignas(256) u32 received_epochs[SLOTS];
  alignas(256) u64 flags[2][SLOTS];
  alignas(256) u64 reply_flags[ROWS][SEGMENTS][RANKS];
  alignas(256) u32 routes[SLOTS][2][TOP_K];  // places, then weights
  alignas(256) u32 scales[SLOTS][SCALES ? SCALES : 1];
  alignas(256) uint4 values[SLOTS][VALUES];
  alignas(256) uint4 replies[SLOTS][REPLY];
};
static_assert(sizeof(TokenWindow) == WINDOW_BYTES);

DEVICE int warp_in_grid() { return (blockIdx.x * THREADS + threadIdx.x) / 32; }

// A warp's share of a packet, in registers. Lane k holds the token's k-th place and its weight.
struct Token {
  uint4 values[VALUE_CHUNKS] = {};
  u32 scales[SCALE_WORDS + 1] = {}, place = ~0u, weight = 0;

  // Calls `visit(part, its index in the token's row)` for the parts that this lane holds.
  template <typename Visit>
  DEVICE void each_value(Visit visit) {
#pragma unroll
    for (int i = 0; i < VALUE_CHUNKS; ++i)
      if (32 * i + lane_id() < VALUES) visit(values[i], 32 * i + lane_id());
  }

  template <typename Visit>
  DEVICE void each_scale(Visit visit) {
#pragma unroll
    for (int i = 0; i < SCALE_WORDS; ++i)
      if (32 * i + lane_id() < SCALES) visit(scales[i], 32 * i + lane_id());
  }

  DEVICE void store(TokenWindow* window, int slot) {
    each_value([&](uint4& v, int i) { store_system(window->values[slot] + i, v); });
    each_scale([&](u32& v, int i) { store_system(window->scales[slot] + i, v); });
    if (lane_id() >= TOP_K) return;
    store_system(window->routes[slot][0] + lane_id(), place);
    store_system(window->routes[slot][1] + lane_id(), weight);
  }

  DEVICE void load(const TokenWindow* window, int slot) {
    each_value([&](uint4& v, int i) { v = load_system(window->values[slot] + i); });
    each_scale([&](u32& v, int i) { v = load_system(window->scales[slot] + i); });
    if (lane_id() >= TOP_K) return;
    place = load_system(window->routes[slot][0] + lane_id());
    weight = load_system(window->routes[slot][1] + lane_id());
  }

  DEVICE u32 digests() {
    u32 sum = mix(digest(place, VALUES + SCALES + lane_id()), weight);
    each_value([&](uint4& v, int i) { sum += digest(v, i); });
    each_scale([&](u32& v, int i) { sum += digest(v, VALUES + i); });
    return sum;
  }
};

// Calls `visit(i, where the chunk lies in the reply)` for this lane's chunks of a segment.
template <typename Visit>
DEVICE void each_reply_chunk(int segment, Visit visit) {
#pragma unroll
  for (int i = 0; i < REPLY_CHUNKS; ++i) {
    const int at = (segment * REPLY_CHUNKS + i) * 32 + lane_id();
    if (REPLY % (32 * REPLY_CHUNKS) == 0 || at < REPLY) visit(i, at);
  }
}

// Removes the lowest bit of a set and gives its index, or -1 if there is none.
DEVICE int take_lowest(u32& set) {
  const int lowest = __ffs(set) - 1;
  set &= set - 1;
  return lowest;
}
