// The split-KV merge for hopper_decode.cu, with the output gate and quantisation. Latency bounds it.
//
// It has the same grid, once for each 128 channels, and its CTAs take the segments in turn.
#include "ops/attention/gqa/segments.cuh"

constexpr int PARTS_AT_ONCE = 9;

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    hopper_merge(const Segment* schedule, int sequences, int width, const u16* qkv, int qkv_stride,
                 Part* parts, const int* plan, Part* prefix_parts, uint2* found, u32 value_scale, u8* output,
                 float* output_scales) {
  const Step step = {schedule, sequences,    width,        qkv,   qkv_stride,
                     parts,    plan,         prefix_parts, found, __uint_as_float(value_scale),
                     output,   output_scales};
  const int half = blockIdx.y;
  pdl_trigger();
#pragma unroll 1
  for (int number = blockIdx.x; number < sequences * segments_each(width); number += gridDim.x) {
    const Segment segment = schedule[gridDim.x + number];
    if (number + gridDim.x < sequences * segments_each(width))
      prefetch_to_l1(schedule + 2 * gridDim.x + number);
    const int own = segment.last_cta - segment.first_cta + 1;
    if (own == 1 && segment.keys == Keys::ALL) continue;
    const uint4 gates = GATED ? *step.gates(segment, half) : uint4{};
    const Part* own_parts = step.parts_of(segment, segment.first_cta) + half;
    pdl_wait();
    const uint2 prefix = segment.keys == Keys::REST ? found[number] : uint2{};
    const int count = own + prefix.y;
    Merged merged;
#pragma unroll 1
    for (int first = 0; first < count; first += PARTS_AT_ONCE) {
      Merged others[PARTS_AT_ONCE];  // all are asked for before any is used
#pragma unroll
      for (int i = 0; i < PARTS_AT_ONCE; ++i) {
        const int n = first + i;
        if (n < count)
          others[i] = Merged::of(n < own ? own_parts[n * HALVES]
                                         : prefix_parts[prefix.x + half + (n - own) * MEMBERS * HALVES]);
      }
      merged.add(others);
    }
    merged.store(step, segment, half, gates);
  }
  pdl_wait();
}
