// What the decode kernels share: the segments that each CTA takes, and the parts that it leaves.
//
// A segment is one sequence's keys under one key head, for eight query rows.
#pragma once
#include "ops/attention/gqa/numbers.cuh"

constexpr int ROWS = 8, WARPS = 4;  // the warps that multiply
// A warp takes 16 keys and 128 channels of the output, so wider heads leave fewer warps side by side on keys.
constexpr int HALVES = DIM / 128, KEY_WARPS = WARPS / HALVES;
constexpr int UNIT = 16 * KEY_WARPS;  // keys that a CTA takes at a time

// The softmax of eight rows over some of their keys, for 128 channels.
struct alignas(16) Part {
  float mixed[ROWS][128 + 4];  // padded against bank conflicts
  float2 peak_and_total[ROWS];
};

static_assert(sizeof(Part) == PART_BYTES);

// Cascade attention, as cascade.py plans it. A group of sequences reads its shared prefix once.
struct Cascade {
  const int* plan;
  int sequences;

  DEVICE const int* own_lengths() const { return plan; }

  DEVICE const int* prefix_lengths() const { return plan + sequences; }  // 0 but for a group's first member

  DEVICE int member(int leader, int rank) const { return plan[(2 + rank) * sequences + leader]; }  // or -1
};

enum class Keys { ALL, PREFIX, REST };  // of a sequence's; its group reads the prefix together

// The schedule has each CTA's first segment, then the start of every segment by its number, then likewise
// the prefixes'.
struct alignas(16) Segment {
  int sequence, kv_head, first_row;  // a sequence of -1 is no segment
  int number;                        // among all of the step's
  int length, begin, end;            // the number of its `keys`, and this CTA's share
  int pages;                         // where the page table names those keys' pages
  int first_cta, last_cta;           // those that share it
  Keys keys;
  int next;  // this CTA's next segment in the schedule, or -1
};

static_assert(sizeof(Segment) == SEGMENT_BYTES);

// Then a group is one sequence's sets of rows, and their prefix is nearly all of its keys.
DEVICE bool groups_drafts(int width) { return width > 1 && width * SHARING > ROWS; }

DEVICE int segment_rows(int width, bool prefix) {
  return prefix && groups_drafts(width) ? MEMBERS * ROWS : ROWS;
}

DEVICE int segments_each(int width, bool prefix = false) {
  return KV_HEADS * ceil_div(width * SHARING, segment_rows(width, prefix));
}

struct Step {
  const Segment* schedule;
  int sequences, width;
  const u16* qkv;
  int qkv_stride;
  Part* parts;
  const int* plan;  // of cascade attention, or null
  Part* prefix_parts;
  uint2* found;  // for each group member's segment: its first part over the prefix, and their number
  float value_scale;
  u8* output;
  float* output_scales;

  // CTAs and segments rise together, so their sum names one pair.
  DEVICE Part* parts_of(const Segment& segment, int cta) const {
    return parts + (segment.number + cta) * HALVES;
  }

  // Rows past the last repeat it.
  DEVICE i64 token(int sequence, int step) const { return sequence * width + min(step, width - 1); }

  // Sixteen neighbouring lanes hold 128 channels of a head.
  DEVICE const uint4* chunk(i64 token, int head) const {
    return reinterpret_cast<const uint4*>(qkv + token * qkv_stride + head * DIM) + threadIdx.x % 16;
  }

  DEVICE const uint4* gates(const Segment& segment, int half) const {
    const int flat = segment.first_row + threadIdx.x / 16;
    const int head = HEADS + 2 * KV_HEADS + segment.kv_head * SHARING + flat % SHARING;
    return chunk(token(segment.sequence, flat / SHARING), head) + 16 * half;
  }
};

// A thread's eight channels of one row, over one part or several. A warpgroup holds all eight rows.
struct Merged {
  float mixed[8] = {}, peak = NO_PEAK, total = 0;

  DEVICE static Merged of(const Part& part) {
    const float4* channels =
        reinterpret_cast<const float4*>(part.mixed[threadIdx.x / 16]) + threadIdx.x % 16 * 2;
    const float2 sums = part.peak_and_total[threadIdx.x / 16];
    const float4 low = channels[0], high = channels[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, sums.x, sums.y};
  }

  template <int COUNT>
  DEVICE void add(const Merged (&others)[COUNT]) {
    float highest = peak;
#pragma unroll
    for (const Merged& other : others) highest = fmaxf(highest, other.peak);
    const float keep = fast_exp2(peak - highest);
    total *= keep, peak = highest;
#pragma unroll
    for (float& x : mixed) x *= keep;
#pragma unroll
    for (const Merged& other : others) {
      const float take = fast_exp2(other.peak - highest);
      total = fmaf(other.total, take, total);
#pragma unroll
      for (int i = 0; i < 8; ++i) mixed[i] = fmaf(other.mixed[i], take, mixed[i]);
    }
  }

  DEVICE void save(Part& part) const {
    float4* channels = reinterpret_cast<float4*>(part.mixed[threadIdx.x / 16]) + threadIdx.x % 16 * 2;
    channels[0] = {mixed[0], mixed[1], mixed[2], mixed[3]},
    channels[1] = {mixed[4], mixed[5], mixed[6], mixed[7]};
    if (threadIdx.x % 16 == 0) part.peak_and_total[threadIdx.x / 16] = {peak, total};
  }

  DEVICE void store(const Step& step, const Segment& segment, int half, uint4 gates) const {
    const int flat = segment.first_row + threadIdx.x / 16, chunk = threadIdx.x % 16;
    const i64 token = step.token(segment.sequence, flat / SHARING);
    const i64 group = (token * HEADS + segment.kv_head * SHARING + flat % SHARING) * HALVES + half;
    const float share = __fdividef(step.value_scale, fmaxf(total, 1e-30f));
    u32 pairs[4];
    u16 bytes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = to_bf16_pair(mixed[2 * i] * share, mixed[2 * i + 1] * share);
    if constexpr (GATED) apply_gates(pairs, gates);
    const float scale = FP8_OUTPUT ? quantize_group<POWER_OF_TWO>(pairs, bytes) : 0;
    if (flat >= step.width * SHARING) return;
    if (FP8_OUTPUT) {
      reinterpret_cast<uint2*>(step.output)[group * 16 + chunk] = {bytes[0] | u32(bytes[1]) << 16,
                                                                   bytes[2] | u32(bytes[3]) << 16};
      if (chunk == 0) step.output_scales[group] = scale;
    } else {
      reinterpret_cast<uint4*>(step.output)[group * 16 + chunk] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
};
