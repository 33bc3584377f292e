// Dispatch, second half: a warp for each slot waits for its token, checks it, and writes its routing among
// the local experts. An empty slot names no expert. Bound by reading the rows once.
//
// Only the routing waits for the previous kernel, so the rest hides behind the shared expert.
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_receive(const Windows* windows, i64 site, i64 capacity, i64 places_per_rank, int* experts,
                     u32* weights) {
  pdl_trigger();
  const Link<TokenWindow> link(windows, site, capacity);
  const int slot = warp_in_grid(), row = slot / RANKS, sender = slot % RANKS, lane = lane_id();
  if (row >= capacity) return;
  const u32 epoch = link.own->received_epochs[slot] + 1;
  u64 seen = 0;
  if (lane == 0) seen = link.await(&link.own->flags[epoch % 2][slot], epoch, sender);
  __syncwarp();
  const bool present = __ballot_sync(ALL_LANES, (seen & HAS_PAYLOAD) != 0);
  Token token;
  if (present) token.load(link.own, slot);
  const u64 expected = link.flag(epoch, sender, row, present ? token.digests() : 0, present);
  const bool intact = __ballot_sync(ALL_LANES, seen == expected) & 1;
  if (!intact && lane == 0) link.fail(CORRUPT, sender);

  pdl_wait();
  if (lane == 0) link.own->received_epochs[slot] = epoch;
  if (lane >= TOP_K) return;
  const u32 expert = token.place - link.rank * u32(places_per_rank);
  const bool local = intact && expert < u32(places_per_rank);
  experts[slot * TOP_K + lane] = local ? expert : -1;
  weights[slot * TOP_K + lane] = local ? token.weight : 0;
}
