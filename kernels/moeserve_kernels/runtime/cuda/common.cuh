// What the CUDA kernels share: shared-memory tiles, the ring that feeds them, and FP8 output.
#pragma once
#include "runtime/cuda/instructions.cuh"

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr int WARPGROUP = 128;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE int lane_id() { return threadIdx.x % 32; }

// The mask of the lanes before `lane`, which may lie outside the warp.
DEVICE u32 lanes_below(int lane) { return lane >= 32 ? ALL_LANES : (1u << max(lane, 0)) - 1; }

// By way of a shuffle, which tells the compiler that it is the same in every lane.
DEVICE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// In a tensor-core fragment, four neighbouring lanes (a quad) share rows `quad` and `quad + 8`.
DEVICE int quad() { return lane_id() / 4; }

DEVICE int quad_lane() { return threadIdx.x % 4; }

// Over each aligned run of LANES lanes, or with STEP over the lanes that lie that far apart within it.
template <int LANES, int STEP = 1>
DEVICE float max_over(float x) {
#pragma unroll
  for (int distance = STEP; distance < LANES; distance *= 2)
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

template <int LANES, int STEP = 1>
DEVICE float sum_over(float x) {
#pragma unroll
  for (int distance = STEP; distance < LANES; distance *= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

DEVICE float quad_max(float x) { return max_over<4>(x); }

DEVICE float quad_sum(float x) { return sum_over<4>(x); }

// Of COUNT values that lie STRIDE apart. Adding them in pairs keeps the chain of additions short.
template <int COUNT, int STRIDE = 1>
DEVICE float tree_sum(const float* values) {
  if constexpr (COUNT == 1) {
    return *values;
  } else {
    return tree_sum<COUNT / 2, STRIDE>(values) + tree_sum<COUNT - COUNT / 2, STRIDE>(values + COUNT / 2 * STRIDE);
  }
}

// The sum over this lane and those before it.
DEVICE int running_sum(int x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, x, distance);
    if (lane_id() >= distance) x += before;
  }
  return x;
}

DEVICE u32 word(const uint4& chunk, int i) {
  return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}

template <typename T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// Lane t's pair j changes places with lane j's pair t, which gives each lane eight neighbouring channels.
DEVICE void transpose_in_quad(u32* pairs) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j & distance) continue;
      const bool upper = threadIdx.x & distance;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? pairs[j] : pairs[j + distance], distance);
      pairs[j] = upper ? received : pairs[j];
      pairs[j + distance] = upper ? pairs[j + distance] : received;
    }
  }
}

// A tile has rows of 128 bytes, whose 16-byte chunks are swizzled so that columns spread over the banks.
DEVICE int swizzled(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Describes a tile to wgmma. Adding n to it moves n chunks on. A transposed operand spans several tiles.
DEVICE u64 describe(const void* tile, int bytes_to_next_tile = 16) {
  constexpr u64 SWIZZLE_128 = u64(1) << 62, EIGHT_ROWS = u64(1024 / 16) << 32;
  return SWIZZLE_128 | EIGHT_ROWS | u32(bytes_to_next_tile / 16) << 16 |
         (shared_address(tile) & 0x3FFFF) / 16;
}

// A thread's place in a ring of STAGES buffers.
template <int STAGES>
struct Cursor {
  int stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Hands buffers from a loading warpgroup to the multiplying warps and back.
template <int STAGES>
struct Ring {
  u64 filled[STAGES], emptied[STAGES];

  DEVICE void init(int fill_arrivals, int reading_warps) {
    for (int i = 0; i < STAGES; ++i)
      barrier_init(filled + i, fill_arrivals), barrier_init(emptied + i, 32 * reading_warps);
  }

  DEVICE u64* await_empty(Cursor<STAGES> at) {
    barrier_wait(emptied + at.stage, at.parity ^ 1);
    return filled + at.stage;
  }

  DEVICE void await_full(Cursor<STAGES> at) { barrier_wait(filled + at.stage, at.parity); }

  // Every lane arrives, since compute-sanitizer cannot follow one that speaks for its warp.
  DEVICE void release(Cursor<STAGES> at) { barrier_arrive(emptied + at.stage); }
};

DEVICE float first_of(u32 bf16_pair) { return __uint_as_float(bf16_pair << 16); }

DEVICE float second_of(u32 bf16_pair) { return __uint_as_float(bf16_pair & 0xFFFF0000); }

constexpr float SMALLEST_PEAK = 1e-10f;

// Of a group whose largest magnitude is `peak`, which is at least SMALLEST_PEAK.
template <bool POWER_OF_TWO>
DEVICE float fp8_scale(float peak) {
  const float scale = peak * (1.0f / 448);
  return POWER_OF_TWO ? __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & ~0x7FFFFFu) : scale;
}

DEVICE u32 to_fp8_word(const float* x, float factor) {
  return to_fp8_pair(x[0] * factor, x[1] * factor) | u32(to_fp8_pair(x[2] * factor, x[3] * factor)) << 16;
}

// Quantises the group of 128 channels that neighbouring lanes hold as BF16 pairs, as `quantize_rows` does.
// Returns the group's scale.
template <bool POWER_OF_TWO, int PAIRS>
DEVICE float quantize_group(const u32 (&pairs)[PAIRS], u16 (&quantized)[PAIRS]) {
  float peak = SMALLEST_PEAK;
#pragma unroll
  for (u32 pair : pairs) peak = fmaxf(peak, fmaxf(fabsf(first_of(pair)), fabsf(second_of(pair))));
  const float scale = fp8_scale<POWER_OF_TWO>(max_over<64 / PAIRS>(peak));
  const float inverse = __frcp_rn(scale);
#pragma unroll
  for (int i = 0; i < PAIRS; ++i)
    quantized[i] = to_fp8_pair(first_of(pairs[i]) * inverse, second_of(pairs[i]) * inverse);
  return scale;
}

// In each run of 32 channels of a row that a quad stores, a lane holds eight neighbours, as four pairs.
DEVICE int pair_channel(int pair) { return pair / 4 * 32 + quad_lane() * 8 + pair % 4 * 2; }

template <int PAIRS>
DEVICE void store_bf16(u16* row, const u32 (&pairs)[PAIRS], int channels) {
#pragma unroll
  for (int i = 0; i < PAIRS; i += 4) {
    if (pair_channel(i) < channels)
      *reinterpret_cast<uint4*>(row + pair_channel(i)) = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
  }
}

// Every lane of the warp must call it, whether or not its row is `live`.
template <bool POWER_OF_TWO>
DEVICE void store_fp8_group(u8* values, float* scales, i64 start, const u32 (&pairs)[16], bool live) {
  u16 quantized[16];
  const float scale = quantize_group<POWER_OF_TWO>(pairs, quantized);
  if (!live) return;
  if (quad_lane() == 0) scales[start / 128] = scale;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    const uint2 bytes = {quantized[i] | u32(quantized[i + 1]) << 16, quantized[i + 2] | u32(quantized[i + 3])
                                                                                            << 16};
    *reinterpret_cast<uint2*>(values + start + pair_channel(i)) = bytes;
  }
}
