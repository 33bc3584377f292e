// The split-KV merge for hopper_decode.cu, with the output gate and quantisation. Latency bounds it.
//
// It has the same grid, once for each 128 channels, and each CTA takes the segments that its twin began.
#include "ops/attention/gqa/segments.cuh"

constexpr int PARTS_AT_ONCE = 9;

DEVICE void add_parts(Merged& merged, const Part* parts, int stride, int count) {
  for (int first = 0; first < count; first += PARTS_AT_ONCE) {
    Merged others[PARTS_AT_ONCE];  // all are asked for before any is used
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i) {
      if (first + i < count) others[i] = Merged::of(parts[(first + i) * stride]);
    }
#pragma unroll
    for (const Merged& other : others) merged.add(other);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    hopper_merge(const int* lengths, int sequences, int width, const u16* qkv, int qkv_stride, Part* parts,
                 const int* plan, Part* prefix_parts, uint2* found, u32 value_scale, u8* output,
                 float* output_scales) {
  const Step step = {lengths,
                     sequences,
                     width,
                     qkv,
                     qkv_stride,
                     parts,
                     {plan, sequences, prefix_parts, found},
                     __uint_as_float(value_scale),
                     output,
                     output_scales};
  const int half = blockIdx.y;
  pdl_trigger();
  for_each_segment<1>(step, step.own_lengths(), [&](const Segment& segment) {
    const bool has_prefix = step.prefix(segment);
    if (segment.first_cta != blockIdx.x || (segment.first_cta == segment.last_cta && !has_prefix)) return;
    const uint4 gates = GATED ? *step.gates(segment, half) : uint4{};
    pdl_wait();
    const uint2 prefix = has_prefix ? found[segment.number] : uint2{};
    Merged merged;
    add_parts(merged, step.parts_of(segment, blockIdx.x) + half, HALVES, segment.last_cta - blockIdx.x + 1);
    add_parts(merged, prefix_parts + prefix.x + half, WARPS * HALVES, prefix.y);
    merged.store(step, segment, half, gates);
  });
  pdl_wait();
}
