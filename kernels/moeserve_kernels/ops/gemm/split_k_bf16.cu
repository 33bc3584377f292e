// Split-K GEMM for dense BF16 layers: output[tokens, N] = x[tokens, K] @ weights[N, K].T for up to 64 tokens,
// or the SwiGLU of two. Bound by the weights' bytes. They stay row-major, as cuBLAS reads the same copy for
// more tokens, and TMA swizzles them on their way into shared memory.
#include "ops/gemm/split_k.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) __cluster_dims__(SPLITS, 1, 1)
    split_k_bf16(const u8* x, int x_stride, int tokens, const __grid_constant__ TensorMap w0,
                 const __grid_constant__ TensorMap w1, u8* output) {
  const auto weights = [](const TensorMap& map) { return Weights{reinterpret_cast<const u8*>(&map)}; };
  run_split_k({.x = x,
               .x_stride = x_stride,
               .tokens = tokens,
               .weights = {weights(w0), weights(w1)},
               .output = output});
}
