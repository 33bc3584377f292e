// The window of all-reduce and all-gather: rows of 16 kB, in which each warp's 512 bytes are a packet.
//
// Epochs alternate between two buffers. A rank cannot finish epoch e + 1 of a slot until every peer has begun
// it, and so has read epoch e, which e + 2 overwrites.
//
// SPLITS neighbouring CTAs share a row, since one SM would take microseconds to move it to every rank.
//
// Constants: RANKS, ROWS, SPLITS, THREADS and WINDOW_BYTES.
#pragma once
#include "ops/peer/link.cuh"

constexpr int COLUMNS = SPLITS * THREADS, WARPS = COLUMNS / 32;  // of a row
constexpr u32 EVERYONE = (1u << RANKS) - 1;

struct RowWindow {
  u64 fault;
  alignas(256) u32 epochs[ROWS][WARPS];
  alignas(256) u64 flags[2][ROWS][WARPS][RANKS];
  alignas(256) uint4 rows[2][ROWS][RANKS][COLUMNS];
};
static_assert(sizeof(RowWindow) <= WINDOW_BYTES);

// The CTAs take turns at a row's warps, so that all of them share a short row too.
DEVICE int warp_in_row() { return threadIdx.x / 32 * SPLITS + blockIdx.x % SPLITS; }

// This thread's 16 bytes of a row.
DEVICE int column() { return warp_in_row() * 32 + lane_id(); }

DEVICE int first_row() { return blockIdx.x / SPLITS; }

DEVICE int row_step() { return gridDim.x / SPLITS; }

// A warp's packet in one row, in the exchange that is under way. Sets of ranks are bit masks.
struct Slot {
  const Link<RowWindow>& link;
  int row, warp;
  u32 epoch;

  DEVICE Slot(const Link<RowWindow>& link, int row)
      : link(link), row(row), warp(warp_in_row()), epoch(link.own->epochs[row][warp] + 1) {}

  DEVICE void send(uint4 chunk, u32 to) const {
#pragma unroll
    for (int turn = 1; turn <= RANKS; ++turn) {
      const int peer = (link.rank + turn) % RANKS;  // so that the ranks do not all start on one link
      if (to >> peer & 1) store_system(&link.of(peer)->rows[epoch % 2][row][link.rank][column()], chunk);
    }
    const u64 flag = link.flag(epoch, link.rank, row, digest(chunk, column()));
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
    for (int i = 0; i < COUNT; ++i)
      chunks[i] = load_system(&link.own->rows[epoch % 2][row][first + i][column()]);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u64 flag = link.flag(epoch, first + i, row, digest(chunks[i], column()));
      if (lane_id() == i) expected = flag;
    }
    if (seen != expected) link.fail(CORRUPT, sender);
  }

  DEVICE void finish() const {
    __syncwarp();
    if (lane_id() == 0) link.own->epochs[row][warp] = epoch;
  }
};
