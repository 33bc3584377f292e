// Dense BF16 GEMV for few tokens: output[tokens, N] = x[tokens, K] @ weights[N, K].T, or the SwiGLU of two.
// Bound by the weights' bytes, or for a small matrix by latency. A skinny matrix splits K over the CTAs of a
// cluster, which add up in the first one's shared memory.
#include "ops/gemm/gemv_bf16.cuh"
#include "ops/gemm/swiglu.cuh"

struct Shared {
  alignas(16) Sums of_warps[K_WARPS];
  alignas(16) Sums of_ctas[SPLITS];
};

// What turns the sum over a PACKED row into the true one. A thread needs it for only one row.
struct Unpacking {
  float scale;
  int first, last;  // of the escapes
  const int* columns;
  const float* differences;

  DEVICE float operator()(float sum, const u16* x) const {
    sum *= scale;
#pragma unroll 1
    for (int i = first; i < last; ++i) sum = fmaf(differences[i], first_of(x[columns[i]]), sum);
    return sum;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(SPLITS, 1, 1)
    gemv_bf16(const u8* x, int x_stride, int tokens, const u8* w0, const u8* w1, u8* output,
              const float* scales, const int* starts, const int* columns, const float* differences) {
  static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS % BLOCK_N == 0);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Unpacking unpack;
  sum_by_warp(shared.of_warps, x, x_stride, tokens, w0, w1, [&] {
    if (PACKED && threadIdx.x < tokens * BLOCK_N) {
      const int row = min(first_output() + int(threadIdx.x % BLOCK_N), N - 1);
      unpack = {scales[row], starts[row], starts[row + 1], columns, differences};
      if (unpack.first < unpack.last)
        prefetch_to_l1(columns + unpack.first), prefetch_to_l1(differences + unpack.first);
    }
    if (SPLITS > 1) cluster_leave();  // a CTA's shared memory may be written only once it has started
    pdl_wait();
  });
  if constexpr (SPLITS > 1) {
    for (int i = threadIdx.x; i < tokens * BLOCK_N * SIDES; i += THREADS) {
      const int side = i / BLOCK_N % SIDES, token = i / BLOCK_N / SIDES, row = i % BLOCK_N;
      write_to_cta(0, shared.of_ctas[split()][side][token] + row,
                   total_of(shared.of_warps, side, token, row));
    }
    cluster_sync();
    if (split() > 0) return;
  }

  for (int i = threadIdx.x; i < tokens * BLOCK_N; i += THREADS) {
    const int token = i / BLOCK_N, row = i % BLOCK_N;
    const auto total = [&](int side) {
      return SPLITS > 1 ? total_of(shared.of_ctas, side, token, row)
                        : total_of(shared.of_warps, side, token, row);
    };
    float result = GATED ? swiglu(total(0), total(SIDES - 1)) : total(0);
    if constexpr (PACKED) result = unpack(result, reinterpret_cast<const u16*>(x + token * x_stride));
    const int place = token * N + first_output() + row;
    if (first_output() + row >= N) continue;
    if (FLOAT_OUTPUT) {
      reinterpret_cast<float*>(output)[place] = result;
    } else {
      reinterpret_cast<u16*>(output)[place] = to_bf16_pair(result, 0);
    }
  }
}
