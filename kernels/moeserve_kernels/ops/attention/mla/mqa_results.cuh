// The last steps for mqa_wgmma.cu's results, and the merge of a job that the blocks of a cluster share.
#pragma once
#include "ops/attention/mla/mqa_jobs.cuh"

DEVICE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

DEVICE void turn_back(float* pair, float cos, float sin) {
  const float a = pair[0], b = pair[1];
  pair[0] = a * cos + b * sin, pair[1] = b * cos - a * sin;
}

template <int COUNT>
DEVICE float largest(const float* values) {
  if constexpr (COUNT == 1)
    return fabsf(*values);
  else
    return fmaxf(largest<COUNT / 2>(values), largest<COUNT / 2>(values + COUNT / 2));
}

// Results go from float32 straight to FP8, in half the instructions that `quantize_group` takes.
DEVICE float output_scale(float peak) { return fp8_scale<POWER_OF_TWO>(fmaxf(peak, SMALLEST_PEAK)); }

// Stores `factor` times a quad's 128 channels. A lane has two of every eight, and trades for runs of eight.
DEVICE void store_group(const Arguments& op, u64 start, const float (&x)[32], float factor, bool live) {
  if constexpr (FP8_OUTPUT) {
    const float scale = output_scale(quad_max(largest<32>(x)) * factor);
    const u32 own = member_here() % 4;
    const bool upper = own & 2, odd = own & 1;
    const u32 kept_bytes = (odd ? 0x7632 : 0x5410) ^ (upper ? 0x4444 : 0), order = odd ? 0x4444 : 0;
    factor *= fast_inverse(scale);
    if (live && own == 0) op.output_scales[start / 128] = scale;
#pragma unroll
    for (int i = 0; i < 32; i += 8) {
      const u32 low = to_fp8_word(x + i, factor), high = to_fp8_word(x + i + 4, factor);
      const u32 mine = upper ? high : low, far = __shfl_xor_sync(ALL_LANES, upper ? low : high, 2);
      const u32 kept = permute_bytes(mine, far, kept_bytes);
      const u32 near = __shfl_xor_sync(ALL_LANES, permute_bytes(mine, far, kept_bytes ^ 0x2222), 1);
      const uint2 run = {permute_bytes(kept, near, 0x5410 ^ order),
                         permute_bytes(kept, near, 0x7632 ^ order)};
      if (live) *reinterpret_cast<uint2*>(op.output + start + 8 * own + 4 * i) = run;
    }
  } else {
    u32 pairs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) pairs[i] = to_bf16_pair(x[2 * i] * factor, x[2 * i + 1] * factor);
#pragma unroll
    for (int i = 0; i < 16; i += 4) transpose_in_quad(pairs + i);
    if (live) store_bf16(reinterpret_cast<u16*>(op.output) + start, pairs, 128);
  }
}

// A warp takes one group of 128 channels of a few heads. More splits get more lanes to a head, so that every
// warp has a share.
struct Merged {
  static constexpr int RUNS = SPLITS < 4 ? 4 : 8 / SPLITS;  // of eight channels, in a lane
  static constexpr int LANES = 16 / RUNS, OWN_HEADS = 32 / LANES;
  static constexpr int GROUPS = VALUE_DIM / 128, PIECES = HEADS / OWN_HEADS * GROUPS;
  const int head, group, channel = 128 * group + lane_id() % LANES * 8;
  float values[8 * RUNS];

  // Counting from this block, whose own memory is much quicker to read.
  DEVICE static float4 read(int split, const void* shared) {
    return split ? read_split((blockIdx.x + split) % SPLITS, shared) : *static_cast<const float4*>(shared);
  }

  DEVICE void gather(Shared& shared, const Arguments& op, Job job) {
    float weights[SPLITS], peak = NO_PEAK, total = 0;
#pragma unroll
    for (int split = 0; split < SPLITS; ++split)
      peak = fmaxf(peak, weights[split] = element(read(split, shared.lses + head / 4 * 4), head % 4));
#pragma unroll
    for (float& weight : weights) total += weight = fast_exp2(weight - peak);
    const float inverse = inverse_or_zero(total);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
#pragma unroll
      for (int split = 0; split < SPLITS; ++split) {
        const float4 four = read(split, &shared.queries.chunk(head, channel + 8 * LANES * run));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 pair = __float_as_uint(element(four, i / 2));
          const float term = (i % 2 ? second_of(pair) : first_of(pair)) * (weights[split] * inverse);
          values[8 * run + i] = split ? values[8 * run + i] + term : term;
        }
      }
    }
    if (op.lses && channel == 0) store_lse(op, job.token(), job.first_head() + head, peak + log2f(total));
  }

  DEVICE void rotate_back(const float* angles) {
#pragma unroll
    for (int run = RUNS / 2; run < RUNS; ++run) {
      const int place = LANES * run + u32(lane_id()) % LANES - (128 - ROTARY) / 8;
      if (place < 0) continue;
      const float4* fours = reinterpret_cast<const float4*>(angles) + place;
      const float4 cos = fours[0], sin = fours[ROTARY / 2 / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) turn_back(values + 8 * run + 2 * i, element(cos, i), element(sin, i));
    }
  }

  DEVICE void store(const Arguments& op, Job job) const {
    const bool live = job.first_head() + head < op.heads;
    const u64 start = (u64(job.token()) * op.heads + job.first_head() + head) * VALUE_DIM + channel;
    const float scale = FP8_OUTPUT ? output_scale(max_over<LANES>(largest<8 * RUNS>(values))) : 1;
    if (!live) return;
    if (FP8_OUTPUT && lane_id() % LANES == 0) op.output_scales[start / 128] = scale;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const float *x = values + 8 * run, factor = fast_inverse(scale);
      const u64 at = start + 8 * LANES * run;
      if constexpr (FP8_OUTPUT)
        *reinterpret_cast<uint2*>(op.output + at) = {to_fp8_word(x, factor), to_fp8_word(x + 4, factor)};
      else
        *reinterpret_cast<uint4*>(op.output + 2 * at) = {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]),
                                                         to_bf16_pair(x[4], x[5]), to_bf16_pair(x[6], x[7])};
    }
  }
};

// Each block has left its results in the place of its queries. Every warp helps.
DEVICE void merge(Shared& shared, const Arguments& op, Job job) {
  cluster_sync();
#pragma unroll 1
  for (u32 piece = warp_id() * SPLITS + blockIdx.x % SPLITS; piece < Merged::PIECES;
       piece += THREADS / 32 * SPLITS) {
    Merged merged{int(piece / Merged::GROUPS * Merged::OWN_HEADS + lane_id() / Merged::LANES),
                  int(piece % Merged::GROUPS)};
    merged.gather(shared, op, job);
    if (ROTATED && merged.group == Merged::GROUPS - 1) merged.rotate_back(job.angles(shared));
    merged.store(op, job);
  }
  cluster_leave();
}
