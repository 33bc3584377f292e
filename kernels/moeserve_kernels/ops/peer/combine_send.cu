// Combine, first half: for each row that named an expert, a warp stores one segment of its [CHANNELS] BF16 result
// on the token's own rank. It never waits, and is bound by the links.
#include "ops/peer/tokens.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_send(const Windows* windows, i64 site, i64 capacity, const uint4* results, const int* experts) {
  const Link<TokenWindow> link(windows, site, capacity);
  const int segment = warp_in_grid() % SEGMENTS, slot = warp_in_grid() / SEGMENTS;
  const int row = slot / RANKS, peer = (slot + link.rank) % RANKS, in = peer * int(capacity) + row;
  pdl_wait();
  if (row >= capacity) return;
  const u32 epoch = link.own->epochs[peer][row];
  if (!__ballot_sync(ALL_LANES, lane_id() < TOP_K && experts[in * TOP_K + lane_id()] >= 0)) return;
  TokenWindow* home = link.of(peer);
  uint4 chunks[REPLY_CHUNKS];
  u32 digests = 0;
#pragma unroll
  for (int i = 0; i < REPLY_CHUNKS; ++i)
    if (reply_chunk(segment, i) < REPLY) chunks[i] = results[in * REPLY + reply_chunk(segment, i)];
#pragma unroll
  for (int i = 0; i < REPLY_CHUNKS; ++i) {
    const int at = reply_chunk(segment, i);
    if (at < REPLY) store_system(&home->replies[link.rank][row][at], chunks[i]), digests += digest(chunks[i], at);
  }
  const u64 flag = link.flag(epoch, link.rank, row, digests);
  __syncwarp();
  if (lane_id() == 0) store_release(&home->reply_flags[row][segment][link.rank], flag);
}
