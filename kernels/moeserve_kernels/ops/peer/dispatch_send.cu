// Dispatch, first half: a warp for each token and rank stores the token there, if that rank has one of its
// `places`. Tokens from `tokens` up to `capacity` go nowhere. It never waits, and is bound by the links.
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_send(const Windows* windows, i64 site, i64 capacity, const uint4* values, const u32* scales,
                  const int* places, const u32* weights, i64 tokens, i64 places_per_rank) {
  const Link<TokenWindow> link(windows, site, capacity);
  const int row = warp_in_grid() / RANKS, peer = (warp_in_grid() + link.rank) % RANKS;
  pdl_wait();
  if (row >= capacity) return;
  const u32 epoch = link.own->epochs[peer][row] + 1;
  Token token;
  if (row < tokens && lane_id() < TOP_K) {
    const u32 local = places[row * TOP_K + lane_id()] - peer * int(places_per_rank);
    const u32 weight = weights[row * TOP_K + lane_id()];
    if (local < places_per_rank) token.expert = local, token.weight = weight;
  }
  const bool wanted = __ballot_sync(ALL_LANES, int(token.expert) >= 0);
  if (wanted) {
    Packet& packet = link.of(peer)->packets[link.rank][row];
    token.each_value([&](uint4& v, int i) { v = values[row * VALUES + i]; });
    token.each_scale([&](u32& v, int i) { v = scales[row * SCALES + i]; });
    token.each_value([&](uint4& v, int i) { store_system(packet.values + i, v); });
    token.each_of_tail([&](u32& v, int i) { store_system(packet.tail + i, v); });
  }
  const u64 flag = link.flag(epoch, link.rank, row, wanted ? token.digests() : 0, wanted);
  __syncwarp();
  if (lane_id() == 0) {
    link.own->epochs[peer][row] = epoch;
    store_release(&link.of(peer)->flags[epoch % 2][link.rank][row], flag);
  }
}
