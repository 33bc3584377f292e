// What the CUDA kernels of sparse MLA share: their arguments, where a token's rows are, and the final store.
#pragma once
#include "formats/latent_cache.cuh"

constexpr int KEYS = 64, VALUE_DIM = 512, ROTARY = 64;
constexpr RowFormat MAIN = ROW_FORMAT(MAIN), EXTRA = ROW_FORMAT(EXTRA);
constexpr float LOG2_E = 1.44269504f, NO_PEAK = -1e30f;

struct Cache {
  const u8* pages;
  i64 page_stride;
  int page_rows, record_bytes, scale_offset, scale_stride;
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
  int width;
  Cache extra;
  const int* extra_index;
  i64 extra_stride;
  int extra_width;
  bool early;

  DEVICE const float* angles(int token) const {
    return ROTATED ? rope_table + i64(rope_positions[token]) * ROTARY : nullptr;
  }
};

#define CACHE_PARAMETERS(P) \
  const u8 *P##_pages, i64 P##_page_stride, int P##_page_rows, int P##_scale_offset, int P##_scale_stride
#define CACHE_ARGUMENTS(P, RECORD_BYTES) \
  Cache { P##_pages, P##_page_stride, P##_page_rows, RECORD_BYTES, P##_scale_offset, P##_scale_stride }
#define MQA_PARAMETERS \
  const u16 *queries, i64 query_stride, int tokens, int heads, u32 scale_bits, const float *sinks, const float *rope_table, const int *rope_positions, u8 *output, float *output_scales, float *lses, CACHE_PARAMETERS(main), const int *index, i64 index_stride, int list_width, const int *counts, const int *slots, int width, CACHE_PARAMETERS(extra), const int *extra_index, i64 extra_stride, int extra_width, int early
#define MQA_ARGUMENTS \
  queries, query_stride, tokens, heads, __uint_as_float(scale_bits) * LOG2_E, sinks, rope_table, rope_positions, output, output_scales, lses, CACHE_ARGUMENTS(main, MAIN_RECORD_BYTES), index, index_stride, list_width, counts, slots, width, CACHE_ARGUMENTS(extra, EXTRA_RECORD_BYTES), extra_index, extra_stride, extra_width, early != 0

// This block's share [first, end) of a token's tiles of keys. Those of the extra cache come first.
struct Share {
  int token, count, index_row, first, end;

  DEVICE static int extra_tiles(const Arguments& op) { return ceil_div(op.extra_width, KEYS); }

  DEVICE static Share of(const Arguments& op, int token) {
    const int count = op.slots ? max(op.counts[token / op.width] - (op.width - 1 - token % op.width), 0)
                               : min(max(op.counts ? op.counts[token] : op.list_width, 0), op.list_width);
    const int split = blockIdx.x % SPLITS, tiles = extra_tiles(op) + ceil_div(count, KEYS);
    return {token, count, op.slots ? op.slots[token / op.width] : token, split * tiles / SPLITS, (split + 1) * tiles / SPLITS};
  }

  // The row of one of a tile's keys, or its page if the cache is paged, or -1.
  DEVICE int look_up(const Arguments& op, int tile, int key) const {
    if (tile >= end) return -1;
    const bool extra = tile < extra_tiles(op);
    key += (extra ? tile : tile - extra_tiles(op)) * KEYS;
    const int* list = extra ? op.extra_index + token * op.extra_stride : op.index + index_row * op.index_stride;
    return key < (extra ? op.extra_width : count) ? list[op.slots && !extra ? key / op.main.page_rows : key] : -1;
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
  const u32 quotient = place / cache.page_rows, row = place - quotient * cache.page_rows;
  const u8* page = cache.pages + (paged ? found : quotient) * cache.page_stride;
  if (found < 0) return {zero_row(), zero_row()};
  return {page + row * cache.record_bytes, page + cache.scale_offset + row * cache.scale_stride};
}

DEVICE u32 rotate_pair(float a, float b, float cos, float sin) {
  return to_bf16_pair(a * cos - b * sin, b * cos + a * sin);
}

DEVICE float4 read_split(int split, const void* shared) {
  if constexpr (SPLITS == 1) return *static_cast<const float4*>(shared);
  return read_from_block(split, static_cast<const float*>(shared));
}

// Neighbouring lanes store a group of 128 channels of a head's output. All lanes must call it.
template <int PAIRS>
DEVICE void store_output(const Arguments& op, int token, int head, int channel, const u32 (&pairs)[PAIRS]) {
  struct alignas(2 * PAIRS) Quantized { u16 pairs[PAIRS]; };
  struct alignas(4 * PAIRS) Plain { u32 pairs[PAIRS]; };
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
