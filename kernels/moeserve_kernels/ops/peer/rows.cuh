// The window of all-reduce and all-gather: rows of 16 kB, in which each warp's 512 bytes are a packet.
//
// Epochs alternate between two buffers. A rank cannot finish epoch e + 1 of a slot until every peer has begun
// it, and so has read epoch e, which e + 2 overwrites.
//
// Constants: RANKS, ROWS, THREADS (one for each 16 bytes of a row) and WINDOW_BYTES.
#pragma once
#include "ops/peer/link.cuh"

constexpr int WARPS = THREADS / 32;
constexpr u32 EVERYONE = (1u << RANKS) - 1;

struct RowWindow {
  u64 fault;
  alignas(256) u32 epochs[ROWS][WARPS];
  alignas(256) u64 flags[2][ROWS][WARPS][RANKS];
  alignas(256) uint4 rows[2][ROWS][RANKS][THREADS];
};
static_assert(sizeof(RowWindow) <= WINDOW_BYTES);

// A warp's packet in one row, in the exchange that is under way. Sets of ranks are bit masks.
struct Slot {
  const Link<RowWindow>& link;
  int row, warp;
  u32 epoch;

  DEVICE Slot(const Link<RowWindow>& link, int row)
      : link(link), row(row), warp(threadIdx.x / 32), epoch(link.own->epochs[row][warp] + 1) {}

  DEVICE void send(uint4 chunk, u32 to) const {
#pragma unroll
    for (int turn = 1; turn <= RANKS; ++turn) {
      const int peer = (link.rank + turn) % RANKS;  // so that the ranks do not all start on one link
      if (to >> peer & 1) store_system(&link.of(peer)->rows[epoch % 2][row][link.rank][threadIdx.x], chunk);
    }
    const u64 flag = link.flag(epoch, link.rank, row, digest(chunk, threadIdx.x));
    __syncwarp();
    if (to >> lane_id() & 1) store_release(&link.of(lane_id())->flags[epoch % 2][row][warp][link.rank], flag);
  }

  // The packets of COUNT consecutive ranks.
  template <int COUNT>
  DEVICE void receive(uint4 (&chunks)[COUNT], int first = 0) const {
    const int sender = first + lane_id();
    u64 seen = 0, expected = 0;
    if (lane_id() < COUNT) seen = link.await(&link.own->flags[epoch % 2][row][warp][sender], epoch, sender);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) chunks[i] = load_system(&link.own->rows[epoch % 2][row][first + i][threadIdx.x]);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u64 flag = link.flag(epoch, first + i, row, digest(chunks[i], threadIdx.x));
      if (lane_id() == i) expected = flag;
    }
    if (seen != expected) link.fail(CORRUPT, sender);
  }

  DEVICE void finish() const {
    __syncwarp();
    if (lane_id() == 0) link.own->epochs[row][warp] = epoch;
  }
};
