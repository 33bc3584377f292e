// All-gather through peer memory: every rank stores its `chunks` of 16 bytes into all, in one shot.
// Rank r's go to `gathered + r * stride`. The grid must fit the GPU at once, since its CTAs wait.
#include "ops/peer/rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    all_gather(const Windows* windows, i64 site, const uint4* x, i64 chunks, uint4* gathered, i64 stride) {
  const Link<RowWindow> link(windows, site, chunks);
  const int first = blockIdx.x * THREADS + threadIdx.x, step = gridDim.x * THREADS;
  pdl_wait();
  for (int at = first; at - lane_id() < chunks; at += step)
    Slot(link, at / THREADS).send(at < chunks ? x[at] : uint4{}, EVERYONE);
  for (int at = first; at - lane_id() < chunks; at += step) {
    const Slot slot(link, at / THREADS);
    uint4 parts[RANKS];
    slot.receive(parts);
    slot.finish();
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank)
      if (at < chunks) gathered[rank * stride + at] = parts[rank];
  }
}
