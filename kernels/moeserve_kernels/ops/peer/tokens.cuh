// The window of dispatch and combine. Token t of each sender has a slot of its own on every rank, so senders
// ask for nothing and nothing is counted. A rank that has none of the token's experts gets only a flag.
//
// Payloads need one buffer, since the reply shows that one was read. A bare flag gets no reply, so the
// dispatch's flags alternate between two.
//
// Constants: RANKS, ROWS, TOP_K, VALUES (16-byte chunks in a token's row), SCALES, CHANNELS, REPLY_CHUNKS (for
// each lane, in one packet of a reply), THREADS and WINDOW_BYTES.
#pragma once
#include "ops/peer/link.cuh"

constexpr int VALUE_CHUNKS = (VALUES + 31) / 32, SCALE_WORDS = (SCALES + 31) / 32;  // for each lane
constexpr int REPLY = CHANNELS / 8, SEGMENTS = (REPLY + 32 * REPLY_CHUNKS - 1) / (32 * REPLY_CHUNKS);

struct alignas(128) Packet {
  uint4 values[VALUES];
  u32 tail[SCALES + 2 * TOP_K];  // the scales, the receiver's experts, and their weights
};

struct TokenWindow {
  u64 fault;
  alignas(256) u32 epochs[RANKS][ROWS];
  alignas(256) u64 flags[2][RANKS][ROWS];
  alignas(256) u64 reply_flags[ROWS][SEGMENTS][RANKS];
  alignas(256) Packet packets[RANKS][ROWS];
  alignas(256) uint4 replies[RANKS][ROWS][REPLY];
};
static_assert(sizeof(TokenWindow) <= WINDOW_BYTES);

DEVICE int warp_in_grid() { return (blockIdx.x * THREADS + threadIdx.x) / 32; }

// A warp's share of a packet, in registers.
struct Token {
  uint4 values[VALUE_CHUNKS] = {};
  u32 scales[SCALE_WORDS + 1] = {}, expert = -1, weight = 0;

  // Calls `visit(part, its index in the packet's array)` for the parts that this lane holds.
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

  template <typename Visit>
  DEVICE void each_of_tail(Visit visit) {
    each_scale(visit);
    if (lane_id() < TOP_K) visit(expert, SCALES + lane_id()), visit(weight, SCALES + TOP_K + lane_id());
  }

  DEVICE u32 digests() {
    u32 sum = 0;
    each_value([&](uint4& v, int i) { sum += digest(v, i); });
    each_of_tail([&](u32& v, int i) { sum += digest(v, VALUES + i); });
    return sum;
  }
};

// Where this lane's i-th chunk of a segment lies in the reply.
DEVICE int reply_chunk(int segment, int i) { return (segment * REPLY_CHUNKS + i) * 32 + lane_id(); }
