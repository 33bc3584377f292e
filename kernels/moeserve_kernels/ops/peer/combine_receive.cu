// Combine, second half: a warp for each token and segment waits for the ranks that the token went to, checks
// their replies, and sums them in rank order, then `shared`. Bound by the replies' bytes.
#include "ops/peer/sum.cuh"
#include "ops/peer/tokens.cuh"

constexpr int AT_ONCE = 4;  // ranks whose replies are loaded together

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_receive(const Windows* windows, i64 site, i64 capacity, const int* places, i64 tokens,
                    i64 places_per_rank, const uint4* shared, uint4* output) {
  const Link<TokenWindow> link(windows, site, capacity);
  const int row = warp_in_grid() / SEGMENTS, segment = warp_in_grid() % SEGMENTS, lane = lane_id();
  pdl_wait();
  if (row >= tokens) return;
  const u32 epoch = link.own->epochs[0][row];
  bool replies = false;  // whether rank `lane` does
#pragma unroll
  for (int k = 0; k < TOP_K; ++k)
    replies |= u32(places[row * TOP_K + k] - lane * int(places_per_rank)) < places_per_rank;
  u64 seen = 0, expected = 0;
  if (replies) seen = link.await(&link.own->reply_flags[row][segment][lane], epoch, lane);
  __syncwarp();

  Sum sums[REPLY_CHUNKS];
  for (u32 left = __ballot_sync(ALL_LANES, replies); left;) {
    int senders[AT_ONCE];
    uint4 chunks[AT_ONCE][REPLY_CHUNKS];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      senders[n] = __ffs(left) - 1, left &= left - 1;
#pragma unroll
      for (int i = 0; i < REPLY_CHUNKS; ++i) {
        const int at = reply_chunk(segment, i);
        if (senders[n] >= 0 && at < REPLY) chunks[n][i] = load_system(&link.own->replies[senders[n]][row][at]);
      }
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      if (senders[n] < 0) continue;
      u32 digests = 0;
#pragma unroll
      for (int i = 0; i < REPLY_CHUNKS; ++i) {
        const int at = reply_chunk(segment, i);
        if (at < REPLY) sums[i].add(chunks[n][i]), digests += digest(chunks[n][i], at);
      }
      const u64 flag = link.flag(epoch, senders[n], row, digests);
      if (lane == senders[n]) expected = flag;
    }
  }
  if (seen != expected) link.fail(CORRUPT, lane);
#pragma unroll
  for (int i = 0; i < REPLY_CHUNKS; ++i) {
    const int at = reply_chunk(segment, i);
    if (at >= REPLY) continue;
    if (shared) sums[i].add(shared[row * REPLY + at]);
    output[row * REPLY + at] = sums[i].rounded();
  }
}
