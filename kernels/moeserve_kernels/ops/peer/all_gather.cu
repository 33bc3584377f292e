// All-gather through peer memory: every rank stores its `chunks` of 16 bytes into all, in one shot.
// Rank r's go to `gathered + r * stride`. The grid must fit the GPU at once, since its CTAs wait.
#include "ops/peer/rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, SPLITS / 2)
    all_gather(const Windows* windows, i64 site, const uint4* x, i64 chunks, uint4* gathered, i64 stride) {
  const Link<RowWindow> link(windows, site, chunks);
  const int first = first_row() * COLUMNS + column(), step = row_step() * COLUMNS;
  pdl_wait();
  for (int at = first; at - lane_id() < chunks; at += step)
    Slot(link, at / COLUMNS).send(at < chunks ? x[at] : uint4{}, EVERYONE);
  for (int at = first; at - lane_id() < chunks; at += step) {
    const Slot slot(link, at / COLUMNS);
    uint4 parts[RANKS];
    slot.receive(parts);
    slot.finish();
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank)
      if (at < chunks) gathered[rank * stride + at] = parts[rank];
  }
}
