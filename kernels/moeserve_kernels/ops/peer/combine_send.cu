// Combine, first half: for each slot that named an expert, a warp takes one segment of its [TOP_K, CHANNELS]
// BF16 `results`, and stores their weighted sum on the token's own rank. It never waits. Bound by reading the
// results, or by the links.
//
// A warp serves `batch` slots, 32 at most, and then releases all their flags with one fence.
#include "ops/peer/sum.cuh"
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_send(const Windows* windows, i64 site, i64 capacity, const uint4* results, const int* experts,
                 const float* weights, i64 batch) {
  const Link<TokenWindow> link(windows, site, capacity);
  const int segment = warp_in_grid() % SEGMENTS, first = warp_in_grid() / SEGMENTS * batch, lane = lane_id();
  pdl_wait();
  u32 epoch = 0, named = 0;  // of slot `first + lane`
  if (lane < batch && first + lane < capacity * RANKS) {
    epoch = link.own->received_epochs[first + lane];
#pragma unroll
    for (int k = 0; k < TOP_K; ++k) named |= u32(experts[(first + lane) * TOP_K + k] >= 0) << k;
  }
  u64 flag = 0;
  for (u32 live = __ballot_sync(ALL_LANES, named != 0); live;) {
    const int nth = take_lowest(live), slot = first + nth, row = slot / RANKS;
    Sum sums[REPLY_CHUNKS];
    for (u32 left = __shfl_sync(ALL_LANES, named, nth); left;) {
      int ks[AT_ONCE];
      float shares[AT_ONCE];
      uint4 chunks[AT_ONCE][REPLY_CHUNKS];
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        if ((ks[n] = take_lowest(left)) < 0) continue;
        const i64 result = slot * TOP_K + ks[n];
        shares[n] = weights[result];
        each_reply_chunk(segment, [&](int i, int at) { chunks[n][i] = results[result * REPLY + at]; });
      }
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n)
        if (ks[n] >= 0) each_reply_chunk(segment, [&](int i, int) { sums[i].add(chunks[n][i], shares[n]); });
    }
    uint4* reply = link.of(slot % RANKS)->replies[row * RANKS + link.rank];
    u32 digests = 0;
    each_reply_chunk(segment, [&](int i, int at) {
      const uint4 chunk = sums[i].rounded();
      store_system(reply + at, chunk), digests += digest(chunk, at);
    });
    const u64 sealed = link.flag(__shfl_sync(ALL_LANES, epoch, nth), link.rank, row, digests);
    if (lane == nth) flag = sealed;
  }
  __syncwarp();
  const int slot = first + lane;
  if (named) store_release(&link.of(slot % RANKS)->reply_flags[slot / RANKS][segment][link.rank], flag);
}
