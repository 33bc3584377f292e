// Add-and-norm as a GEMV's prologue, for TOKENS rows of K channels. Every CTA repeats it, which costs less
// than a launch. A warp takes the K blocks that it will multiply, and a lane four channels of each.
#pragma once
#include "ops/gemm/gemv_ring.cuh"

static_assert(BLOCKS % WARPS == 0);
constexpr int WARP_BLOCKS = BLOCKS / WARPS;

// The rows are norm(residual + scale * x), and that sum goes to `new_residual`. Without `gains` they are x.
struct NormOperands {
  const u16* x;
  int x_stride;  // in channels
  const u16* residual;
  u16* new_residual;
  const float* gains;
  float eps, scale;
};

#define NORM_PARAMETERS \
  const u16 *x, int x_stride, const u16 *residual, u16 *new_residual, const float *gains, u32 eps, u32 scale
#define NORM_OPERANDS \
  NormOperands { x, x_stride, residual, new_residual, gains, __uint_as_float(eps), __uint_as_float(scale) }

struct StagedRows {
  InputBlock blocks[BLOCKS][TOKENS];
  float scales[BLOCKS][TOKENS];
  alignas(16) float squares[TOKENS][WARPS];

  DEVICE Inputs inputs(int block, int token) const { return blocks[block][token].read(token); }
};

// A thread's channels of every row, in BF16.
struct RowShare {
  u32 pairs[TOKENS][WARP_BLOCKS][2];
  uint2 residuals[TOKENS][WARP_BLOCKS];
  uint4 gains[WARP_BLOCKS];

  DEVICE static int channel(int i) { return 4 * (i * THREADS + threadIdx.x); }

  // May run ahead of `pdl_wait`.
  DEVICE void fetch_gains(const NormOperands& op) {
#pragma unroll
    for (int i = 0; i < WARP_BLOCKS; ++i) gains[i] = op.gains ? stream_16(op.gains + channel(i)) : uint4{};
  }

  DEVICE void load(const NormOperands& op) {
#pragma unroll
    for (int n = 0; n < TOKENS * WARP_BLOCKS; ++n) {
      const int token = n / WARP_BLOCKS, i = n % WARP_BLOCKS;
      const uint2 x = *reinterpret_cast<const uint2*>(op.x + token * op.x_stride + channel(i));
      pairs[token][i][0] = x.x, pairs[token][i][1] = x.y;
      if (op.gains)
        residuals[token][i] = *reinterpret_cast<const uint2*>(op.residual + token * K + channel(i));
    }
  }

  // Always has one `__syncthreads`. One CTA must be the `writer` of the new residual.
  DEVICE void normalize(const NormOperands& op, StagedRows& staged, bool writer) {
    if (!op.gains) return __syncthreads();
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < WARP_BLOCKS; ++i) {
        u32(&own)[2] = pairs[token][i];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const u32 old = j ? residuals[token][i].y : residuals[token][i].x;
          own[j] = to_bf16_pair(first_of(own[j]) * op.scale + first_of(old),
                                second_of(own[j]) * op.scale + second_of(old));
          squares += first_of(own[j]) * first_of(own[j]) + second_of(own[j]) * second_of(own[j]);
        }
        if (writer) *reinterpret_cast<uint2*>(op.new_residual + token * K + channel(i)) = {own[0], own[1]};
      }
      squares = sum_over<32>(squares);
      if (lane_id() == 0) staged.squares[token][threadIdx.x / 32] = squares;
    }
    __syncthreads();
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      const float shrink = rsqrtf(tree_sum<WARPS>(staged.squares[token]) * (1.0f / K) + op.eps);
#pragma unroll
      for (int n = 0; n < 2 * WARP_BLOCKS; ++n) {
        u32& pair = pairs[token][n / 2][n % 2];
        const auto gain = [&](int j) { return __uint_as_float(word(gains[n / 2], n % 2 * 2 + j)); };
        pair = to_bf16_pair(first_of(pair) * shrink * gain(0), second_of(pair) * shrink * gain(1));
      }
    }
  }

  // Each warp reads back only what it wrote.
  DEVICE void stage(StagedRows& staged) {
#pragma unroll
    for (int n = 0; n < TOKENS * WARP_BLOCKS; ++n) {
      const int token = n / WARP_BLOCKS, block = n % WARP_BLOCKS * WARPS + threadIdx.x / 32;
      u32(&own)[2] = pairs[token][n % WARP_BLOCKS];
      const float scale = prepare_inputs(own);
      if (lane_id() == 0) staged.scales[block][token] = scale;
#pragma unroll
      for (int j = 0; j < 2; ++j)
        staged.blocks[block][token].pairs[InputBlock::place(2 * lane_id() + j, token)] = own[j];
    }
    __syncwarp();
  }
};
