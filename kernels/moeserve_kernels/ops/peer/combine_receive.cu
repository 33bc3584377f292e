// Combine, second half: a warp for each token and segment waits for the ranks that the token went to, checks
// their replies, and sums them in rank order, then `shared`. Bound by the replies' bytes.
//
// Only the output waits for the previous kernel, so `shared` must be older than combine_send.
#include "ops/peer/sum.cuh"
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_receive(const Windows* windows, i64 site, i64 capacity, i64 places_per_rank, const u32* places,
                    i64 tokens, const uint4* shared, uint4* output) {
  pdl_trigger();
  const Link<TokenWindow> link(windows, site, capacity);
  const int row = warp_in_grid() / SEGMENTS, segment = warp_in_grid() % SEGMENTS, lane = lane_id();
  if (row >= tokens) return;
  const u32 epoch = link.own->sent_epochs[row];
  bool replies = false;  // whether rank `lane` does
#pragma unroll
  for (int k = 0; k < TOP_K; ++k)
    replies |= places[row * TOP_K + k] - lane * u32(places_per_rank) < u32(places_per_rank);
  u64 seen = 0, expected = 0;
  if (replies) seen = link.await(&link.own->reply_flags[row][segment][lane], epoch, lane);
  __syncwarp();

  uint4 extra[REPLY_CHUNKS] = {};
  if (shared) each_reply_chunk(segment, [&](int i, int at) { extra[i] = shared[row * REPLY + at]; });
  Sum sums[REPLY_CHUNKS];
  for (u32 left = __ballot_sync(ALL_LANES, replies); left;) {
    int senders[AT_ONCE];
    uint4 chunks[AT_ONCE][REPLY_CHUNKS];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      if ((senders[n] = take_lowest(left)) < 0) continue;
      const uint4* reply = link.own->replies[row * RANKS + senders[n]];
      each_reply_chunk(segment, [&](int i, int at) { chunks[n][i] = load_system(reply + at); });
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      if (senders[n] < 0) continue;
      u32 digests = 0;
      each_reply_chunk(
          segment, [&](int i, int at) { sums[i].add(chunks[n][i]), digests += digest(chunks[n][i], at); });
      const u64 flag = link.flag(epoch, senders[n], row, digests);
      if (lane == senders[n]) expected = flag;
    }
  }
  if (seen != expected) link.fail(CORRUPT, lane);

  pdl_wait();
  each_reply_chunk(segment, [&](int i, int at) {
    sums[i].add(extra[i]);
    output[row * REPLY + at] = sums[i].rounded();
  });
}
