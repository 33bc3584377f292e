// Dispatch, second half: a warp for each sender's token waits for it, checks it, and copies it to row
// sender * capacity + token of the experts' input. An empty slot's row names no expert. Bound by the rows' bytes.
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_receive(const Windows* windows, i64 site, i64 capacity, uint4* values, u32* scales, int* experts,
                     u32* weights) {
  const Link<TokenWindow> link(windows, site, capacity);
  const int row = warp_in_grid() / RANKS, sender = warp_in_grid() % RANKS, out = sender * int(capacity) + row;
  pdl_wait();
  if (row >= capacity) return;
  const u32 epoch = link.own->epochs[sender][row];
  u64 seen = 0;
  if (lane_id() == 0) seen = link.await(&link.own->flags[epoch % 2][sender][row], epoch, sender);
  __syncwarp();
  const bool present = __ballot_sync(ALL_LANES, (seen & HAS_PAYLOAD) != 0);
  Token token;
  if (present) {
    const Packet& packet = link.own->packets[sender][row];
    token.each_value([&](uint4& v, int i) { v = load_system(packet.values + i); });
    token.each_of_tail([&](u32& v, int i) { v = load_system(packet.tail + i); });
    token.each_value([&](uint4& v, int i) { values[out * VALUES + i] = v; });
    token.each_scale([&](u32& v, int i) { scales[out * SCALES + i] = v; });
  }
  const u64 expected = link.flag(epoch, sender, row, present ? token.digests() : 0, present);
  const bool intact = __ballot_sync(ALL_LANES, seen == expected) & 1;
  if (!intact && lane_id() == 0) link.fail(CORRUPT, sender);
  if (lane_id() < TOP_K) {
    experts[out * TOP_K + lane_id()] = intact ? token.expert : -1;  // a corrupt id could index anything
    weights[out * TOP_K + lane_id()] = token.weight;
  }
}
