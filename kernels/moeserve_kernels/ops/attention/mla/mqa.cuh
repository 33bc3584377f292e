// What the CUDA kernels of sparse MLA share: their arguments, where a token's rows are, and the final store.
#pragma once
#include "formats/latent_cache.cuh"

constexpr int VALUE_DIM = 512, ROTARY = 64;
constexpr RowFormat MAIN = ROW_FORMAT(MAIN), EXTRA = ROW_FORMAT(EXTRA);
constexpr int LONGEST_RECORD =
    MAIN_RECORD_BYTES > EXTRA_RECORD_BYTES ? MAIN_RECORD_BYTES : EXTRA_RECORD_BYTES;
constexpr float LOG2_E = 1.44269504f, NO_PEAK = -1e30f;

struct Cache {
  const u8* pages;
  i64 page_stride;
  int page_rows;
  u32 multiplier, shift;  // they divide by `page_rows`, which would otherwise take dozens of instructions
  int record_bytes, scale_offset, scale_stride;

  DEVICE u32 page_of(u32 row) const { return u64(row) * multiplier >> shift; }
};

// They mean what they do in `Keys`. With `early`, only the queries come from the previous kernel.
struct Arguments {
  const u16* queries;
  i64 query_stride;
  int tokens, heads;
  float scale;
  const float *sinks, *rope_table;
  const int* rope_positions;
  u8* output;
  float *output_scales, *lses;
  Cache main;
  const int* index;
  i64 index_stride;
  int list_width;
  const int *counts, *slots;
  Cache extra;
  const int* extra_index;
  i64 extra_stride;
  int extra_width;
  bool early;

  DEVICE const float* angles(int token) const {
    return ROTATED ? rope_table + i64(rope_positions[token]) * ROTARY : nullptr;
  }
};

#define CACHE_PARAMETERS(P)                                                                       \
  const u8 *P##_pages, i64 P##_page_stride, int P##_page_rows, u32 P##_multiplier, u32 P##_shift, \
      int P##_scale_offset, int P##_scale_stride
#define CACHE_ARGUMENTS(P, RECORD_BYTES)                                                                  \
  Cache {                                                                                                 \
    P##_pages, P##_page_stride, P##_page_rows, P##_multiplier, P##_shift, RECORD_BYTES, P##_scale_offset, \
        P##_scale_stride                                                                                  \
  }
#define MQA_PARAMETERS                                                                                      \
  const u16 *queries, i64 query_stride, int tokens, int heads, u32 scale_bits, const float *sinks,          \
      const float *rope_table, const int *rope_positions, u8 *output, float *output_scales, float *lses,    \
      CACHE_PARAMETERS(main), const int *index, i64 index_stride, int list_width, const int *counts,        \
      const int *slots, CACHE_PARAMETERS(extra), const int *extra_index, i64 extra_stride, int extra_width, \
      int early
#define MQA_ARGUMENTS                                                                                   \
  queries, query_stride, tokens, heads, __uint_as_float(scale_bits) * LOG2_E, sinks, rope_table,        \
      rope_positions, output, output_scales, lses, CACHE_ARGUMENTS(main, MAIN_RECORD_BYTES), index,     \
      index_stride, list_width, counts, slots, CACHE_ARGUMENTS(extra, EXTRA_RECORD_BYTES), extra_index, \
      extra_stride, extra_width, early != 0

// This block's share [first, end) of a token's tiles of keys. Those of the extra cache come first.
struct Share {
  int token, count, index_row, first, end;

  DEVICE static int extra_tiles(const Arguments& op) { return u32(op.extra_width + KEYS - 1) / KEYS; }

  DEVICE static Share of(const Arguments& op, int token, bool whole = false) {
    const int listed = op.counts ? max(op.counts[token], 0) : op.list_width;
    const u32 count = op.slots ? listed : min(listed, op.list_width);
    const u32 split = blockIdx.x % SPLITS, tiles = extra_tiles(op) + (count + KEYS - 1) / KEYS;
    const int first = split * tiles / SPLITS, end = (split + 1) * tiles / SPLITS;
    return {token, int(count), op.slots ? op.slots[token] : token, whole ? 0 : first,
            whole ? int(tiles) : end};
  }

  // The row of one of a tile's keys, or its page if the cache is paged, or -1.
  DEVICE int look_up(const Arguments& op, int tile, int key) const {
    const bool extra = tile < extra_tiles(op);
    key += (extra ? tile : tile - extra_tiles(op)) * KEYS;
    const int* list =
        extra ? op.extra_index + token * op.extra_stride : op.index + index_row * op.index_stride;
    const u32 column = op.slots && !extra ? op.main.page_of(key) : key;
    return (tile < end) & (key < (extra ? op.extra_width : count)) ? list[column] : -1;
  }
};

struct Row {
  const u8 *record, *scales;
};

// From what `look_up` found.
DEVICE Row locate(const Arguments& op, int tile, int key, int found) {
  const bool extra = tile < Share::extra_tiles(op), paged = op.slots && !extra;
  const Cache cache = extra ? op.extra : op.main;
  const u32 place = paged ? (tile - Share::extra_tiles(op)) * KEYS + key : found;
  const u32 quotient = cache.page_of(place), row = place - quotient * cache.page_rows;
  const u8* page = cache.pages + (paged ? u32(found) : quotient) * cache.page_stride;
  const u8 *record = page + row * cache.record_bytes,
           *scales = page + (cache.scale_offset + row * cache.scale_stride);
  return {found < 0 ? zero_row() : record, found < 0 ? zero_row() : scales};
}

DEVICE u32 rotate_pair(float a, float b, float cos, float sin) {
  return to_bf16_pair(a * cos - b * sin, b * cos + a * sin);
}

DEVICE float element(const float4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEVICE float4 read_split(int split, const void* shared) {
  if constexpr (SPLITS == 1) return *static_cast<const float4*>(shared);
  return read_from_block(split, static_cast<const float*>(shared));
}

// `lse` is to the base 2.
DEVICE void store_lse(const Arguments& op, int token, int head, float lse) {
  if (op.lses && head < op.heads) op.lses[i64(token) * op.heads + head] = lse / LOG2_E;
}

// Neighbouring lanes store a group of 128 channels of a head's output. All lanes must call it.
template <int PAIRS>
DEVICE void store_output(const Arguments& op, int token, int head, int channel, const u32 (&pairs)[PAIRS]) {
  struct alignas(2 * PAIRS) Quantized {
    u16 pairs[PAIRS];
  };
  struct alignas(4 * PAIRS) Plain {
    u32 pairs[PAIRS];
  };
  const i64 start = (i64(token) * op.heads + head) * VALUE_DIM + channel;
  if constexpr (FP8_OUTPUT) {
    Quantized quantized;
    const float scale = quantize_group<POWER_OF_TWO>(pairs, quantized.pairs);
    if (head < op.heads) *reinterpret_cast<Quantized*>(op.output + start) = quantized;
    if (head < op.heads && channel % 128 == 0) op.output_scales[start / 128] = scale;
  } else if (head < op.heads) {
    *reinterpret_cast<Plain*>(op.output + 2 * start) = *reinterpret_cast<const Plain*>(pairs);
  }
}
