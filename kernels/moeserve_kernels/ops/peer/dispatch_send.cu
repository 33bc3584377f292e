// Dispatch, first half: a warp reads a token once, and stores it on each rank that has one of its `places`.
// Tokens from `tokens` up to `capacity` go nowhere. It never waits, and is bound by the links.
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_send(const Windows* windows, i64 site, i64 capacity, i64 places_per_rank, const uint4* values,
                  const u32* scales, const u32* places, const u32* weights, i64 tokens) {
  const Link<TokenWindow> link(windows, site, capacity);
  const int row = warp_in_grid(), slot = row * RANKS + link.rank, lane = lane_id();
  const u32 epoch = row < capacity ? link.own->sent_epochs[row] + 1 : 0;
  pdl_wait();
  if (row >= capacity) return;
  Token token;
  if (row < tokens) {
    if (lane < TOP_K) token.place = places[row * TOP_K + lane], token.weight = weights[row * TOP_K + lane];
    token.each_value([&](uint4& v, int i) { v = values[row * VALUES + i]; });
    token.each_scale([&](u32& v, int i) { v = scales[row * SCALES + i]; });
  }
  bool wanted = false;  // by rank `lane`
#pragma unroll 1
  for (int turn = 0; turn < RANKS; ++turn) {
    const int peer = (slot + row + turn) % RANKS;  // so that the warps do not all start on one link
    if (!__ballot_sync(ALL_LANES, token.place - peer * u32(places_per_rank) < u32(places_per_rank))) continue;
    token.store(link.of(peer), slot);
    wanted |= lane == peer;
  }
  const u64 full = link.flag(epoch, link.rank, row, token.digests());
  const u64 bare = link.flag(epoch, link.rank, row, 0, false);
  __syncwarp();
  if (lane < RANKS) store_release(&link.of(lane)->flags[epoch % 2][slot], wanted ? full : bare);
  if (lane == 0) link.own->sent_epochs[row] = epoch;
}
