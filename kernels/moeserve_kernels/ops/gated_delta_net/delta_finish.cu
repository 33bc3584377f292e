// Chunked gated delta net prefill, last pass: what a scan that splits its heads leaves undone. Memory
// bandwidth bounds it.
#include "ops/gated_delta_net/delta_finish.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    delta_finish(const u16* qkvz, int stride, const int* slots, const int* starts, int sequences,
                 const u16* reads, const float* norm, u8* output, float* output_scales) {
  const Finisher finish = {qkvz, stride, norm, output, output_scales};
  const u32 begin = starts[0] * HEADS,
            end = heads_are_split(slots, sequences) ? starts[sequences] * HEADS : 0;
  pdl_wait();
#pragma unroll 1
  for (u32 first = begin + blockIdx.x * (THREADS / 8); first < end; first += gridDim.x * (THREADS / 8)) {
    const u32 wanted = first + threadIdx.x / 8, row = min(wanted, end - 1);
    const u32 token = row / HEADS, head = row % HEADS;
    finish(Share::of(reads + i64(row) * DIM), Share::of(finish.gates(token, head)), token, head,
           wanted == row);
  }
}
