// Applies RoPE to an image's queries and keys, and writes them and its values as packed.cuh describes.
//
// A CTA takes eight patches of one part, 16 bytes a thread. Memory bandwidth bounds it.
#include "ops/attention/vision/packed.cuh"

DEVICE u32 rotated(u32 pair, float cos, float sin) {
  const float a = first_of(pair), b = second_of(pair);
  return to_bf16_pair(a * cos - b * sin, b * cos + a * sin);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    pack_patches(const uint4* __restrict__ qkv, const float4* __restrict__ phases, int patches,
                 u8* __restrict__ packed) {
  pdl_wait();
  const int part = blockIdx.y, first = blockIdx.x * 8, patch = first + threadIdx.x % 8;
#pragma unroll
  for (int start = 0; start < HEADS * CHUNKS; start += THREADS / 8) {
    const int core = start + threadIdx.x / 8, head = core / CHUNKS, chunk = core % CHUNKS;
    if (head >= HEADS) break;
    uint4 x = {};
    if (patch < patches && chunk < DIM / 8) {
      x = qkv[((i64(patch) * 3 + part) * HEADS + head) * (DIM / 8) + chunk];
      if (part != VALUE) {
        const float4* own = phases + (i64(patch) * (DIM / 8) + chunk) * 2;
        const float4 low = own[0], high = own[1];
        x = {rotated(x.x, low.x, low.y), rotated(x.y, low.z, low.w), rotated(x.z, high.x, high.y),
             rotated(x.w, high.z, high.w)};
      }
    }
    u8* cores = packed + packed_offset(part, head, first, 8 * gridDim.x);
    reinterpret_cast<uint4*>(cores + chunk * CORE_BYTES)[patch % 8] = x;
  }
}
