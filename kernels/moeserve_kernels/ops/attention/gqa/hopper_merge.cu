// Merges the parts of the segments that several blocks of hopper_decode.cu shared. It has the same grid, and
// each block takes the segment that its twin began.
#include "ops/attention/gqa/segments.cuh"

constexpr int PARTS_AT_ONCE = 9;

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    hopper_merge(const int* lengths, int sequences, int width, Part* parts, u8* output,
                 float* output_scales) {
  const Step step = {lengths, sequences, width, parts, output, output_scales};
  pdl_trigger();
  Segment begun = {};
  for_each_segment(step, [&](const Segment& segment) {
    if (segment.first_block == blockIdx.x) begun = segment;
  });
  pdl_wait();
  if (begun.first_block == begun.last_block) return;
  Merged merged;
  for (int first = begun.first_block; first <= begun.last_block; first += PARTS_AT_ONCE) {
    Merged others[PARTS_AT_ONCE];  // all are asked for before any is used
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i) {
      if (first + i <= begun.last_block) others[i] = Merged::of(begun.part(step, first + i));
    }
#pragma unroll
    for (const Merged& other : others) merged.add(other);
  }
  merged.store(step, begun);
}
