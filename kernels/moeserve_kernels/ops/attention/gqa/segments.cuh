// What the two decode kernels share: the segments that each block takes, and the parts that it leaves.
//
// A segment is one sequence's keys under one key head, for eight query rows. Blocks get equal shares of the
// segments, so no mix of lengths leaves a multiprocessor idle.
#pragma once
#include "ops/attention/gqa/split_kv.cuh"

constexpr int DIM = 128, ROWS = 8, SHARING = HEADS / KV_HEADS;
constexpr int UNIT = 64;  // keys that a block takes at a time
constexpr float NO_SCORE = -1e30f;

// The softmax of eight rows over some of their keys.
struct alignas(16) Part {
  float mixed[ROWS][DIM + 4];  // padded against bank conflicts
  float2 peak_and_total[ROWS];
};

static_assert(sizeof(Part) == PART_BYTES);

struct Step {
  const int* lengths;
  int sequences, width;
  Part* parts;  // two for each block: of a segment that others began, and of one that they finish
  u8* output;
  float* output_scales;
};

struct Segment {
  int sequence, kv_head, first_row;
  int length, begin, end;       // the sequence's keys, and this block's
  int first_block, last_block;  // those that share it

  DEVICE Part& part(const Step& step, int block) const {
    return step.parts[2 * block + (block == first_block)];
  }
};

template <typename Work>
DEVICE void for_each_segment(const Step& step, Work work) {
  Share<UNIT> share = {step.lengths, step.sequences, KV_HEADS * ceil_div(step.width * SHARING, ROWS)};
  share.choose_size();
  share.find_start();
  const int stop = (blockIdx.x + 1) * share.size;
  for (int unit = stop - share.size; unit < stop && share.sequence < step.sequences;) {
    const int sequence = share.sequence, units = share.units(sequence), length = step.lengths[sequence];
    const int index = (unit - share.sequence_start) / units, start = share.sequence_start + index * units;
    const int last_used = start + share.used_units(sequence) - 1;
    if (unit <= last_used) {
      work(Segment{sequence, index % KV_HEADS, index / KV_HEADS * ROWS, length, (unit - start) * UNIT,
                   min((stop - start) * UNIT, length), start / share.size, last_used / share.size});
    }
    unit = start + units;
    if (index + 1 == share.segments_each) ++share.sequence, share.sequence_start = unit;
  }
}

// A thread's eight channels of one row, over one part or several. A warpgroup holds all eight rows.
struct Merged {
  float mixed[8] = {}, peak = NO_SCORE, total = 0;

  DEVICE static Merged of(const Part& part) {
    const float4* channels =
        reinterpret_cast<const float4*>(part.mixed[threadIdx.x / 16]) + threadIdx.x % 16 * 2;
    const float2 sums = part.peak_and_total[threadIdx.x / 16];
    const float4 low = channels[0], high = channels[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, sums.x, sums.y};
  }

  DEVICE void add(const Merged& other) {
    const float highest = fmaxf(peak, other.peak), keep = fast_exp2(peak - highest),
                take = fast_exp2(other.peak - highest);
#pragma unroll
    for (int i = 0; i < 8; ++i) mixed[i] = mixed[i] * keep + other.mixed[i] * take;
    total = total * keep + other.total * take, peak = highest;
  }

  DEVICE void save(Part& part) const {
    float4* channels = reinterpret_cast<float4*>(part.mixed[threadIdx.x / 16]) + threadIdx.x % 16 * 2;
    channels[0] = {mixed[0], mixed[1], mixed[2], mixed[3]},
    channels[1] = {mixed[4], mixed[5], mixed[6], mixed[7]};
    if (threadIdx.x % 16 == 0) part.peak_and_total[threadIdx.x / 16] = {peak, total};
  }

  DEVICE void store(const Step& step, const Segment& segment) const {
    const int flat = segment.first_row + threadIdx.x / 16, chunk = threadIdx.x % 16;
    const i64 head = i64(segment.sequence * step.width + flat / SHARING) * HEADS + segment.kv_head * SHARING +
                     flat % SHARING;
    const float share = __frcp_rn(fmaxf(total, 1e-30f));
    u32 pairs[4];
    u16 bytes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = to_bf16_pair(mixed[2 * i] * share, mixed[2 * i + 1] * share);
    const float scale = FP8_OUTPUT ? quantize_group<POWER_OF_TWO>(pairs, bytes) : 0;
    if (flat >= step.width * SHARING) return;
    if (FP8_OUTPUT) {
      reinterpret_cast<uint2*>(step.output)[head * 16 + chunk] = {bytes[0] | u32(bytes[1]) << 16,
                                                                  bytes[2] | u32(bytes[3]) << 16};
      if (chunk == 0) step.output_scales[head] = scale;
    } else {
      reinterpret_cast<uint4*>(step.output)[head * 16 + chunk] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
};
