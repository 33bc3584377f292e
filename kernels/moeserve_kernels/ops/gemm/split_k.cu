// Split-K GEMM for dense FP8 and FP4 layers with too few tiles to fill the card: up to 64 tokens by 128
// outputs a tile. Bound by the weights' bytes, or by latency.
#include "ops/gemm/split_k.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) __cluster_dims__(SPLITS, 1, 1)
    split_k(GEMM_PARAMETERS) {
  run_split_k(GEMM_OPERANDS);
}
