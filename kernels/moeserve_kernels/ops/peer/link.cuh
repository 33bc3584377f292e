// How a packet crosses to a peer. One warp stores it into the peer's window and then releases a flag beside
// it. One warp of the peer acquires the flag, reads the packet and checks it.
//
// A flag is [epoch: 31, has a payload: 1, checksum: 32]. Every slot counts its own epochs, on the device, so
// graphs replay and no CTA waits for another of its grid. The checksum also covers the epoch, the call site
// and the exchange's size, so ranks that have fallen out of step fail instead of mixing two layers.
//
// Constants: RANKS.
#pragma once
#include "runtime/cuda/common.cuh"
#include "runtime/cuda/peer_instructions.cuh"

enum Fault : u64 { LATE = 1, CORRUPT = 2 };

constexpr u64 HAS_PAYLOAD = u64(1) << 32;
constexpr u32 POLLS_BETWEEN_CHECKS = 64;

// See window.py. Each window starts with its fault word.
struct Windows {
  i64 rank, patience;
  u8* of[RANKS];
};

// One-to-one in either argument, so no change to a single word of a packet goes unseen.
DEVICE u32 mix(u32 state, u32 word) {
  state = (state ^ word) * 0x9E3779B1;
  return state ^ state >> 15;
}

DEVICE u32 digest(u32 word, u32 position) { return mix(mix(1, position), word); }

DEVICE u32 digest(const uint4& v, u32 position) {
  return mix(mix(mix(digest(v.x, position), v.y), v.z), v.w);
}

template <typename Layout>
struct Link {
  const Windows* windows;
  Layout* own;
  int rank;
  u32 site, salt;

  DEVICE Link(const Windows* windows, u32 site, u32 size)
      : windows(windows), rank(windows->rank), site(site), salt(mix(site, size)) {
    own = of(rank);
  }

  DEVICE Layout* of(int peer) const { return reinterpret_cast<Layout*>(windows->of[peer]); }

  // The whole warp calls it, each lane with the sum of its digests.
  DEVICE u64 flag(u32 epoch, int sender, int row, u32 digests, bool has_payload = true) const {
    const u32 checksum = mix(mix(mix(salt, epoch), row * RANKS + sender), warp_sum(digests));
    return u64(epoch) << 33 | (has_payload ? HAS_PAYLOAD : 0) | checksum;
  }

  // Every rank is told, since this one goes on sending, and what it sends may now be wrong.
  DEVICE void fail(Fault fault, int peer) const {
    u64 record = load_acquire(&own->fault);  // the first fault is the cause of the rest
    if (!record) record = fault << 48 | u64(rank) << 40 | u64(peer) << 32 | site;
    for (int to = 0; to < RANKS; ++to) store_release(&of(to)->fault, record);
  }

  // The flag, once it has this epoch. Gives 0 at the deadline, and without waiting after any fault.
  DEVICE u64 await(const u64* flag, u32 epoch, int sender) const {
    i64 deadline = 0;
    for (u32 polls = 1;; ++polls) {
      const u64 seen = load_acquire(flag);
      if ((seen ^ u64(epoch) << 33) >> 33 == 0) return seen;
      if (polls % POLLS_BETWEEN_CHECKS) continue;
      if (!deadline) deadline = nanoseconds() + windows->patience;
      if (load_acquire(&own->fault) || nanoseconds() > deadline) return fail(LATE, sender), 0;
    }
  }
};
