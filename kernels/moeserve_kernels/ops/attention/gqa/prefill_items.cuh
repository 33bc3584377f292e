// Cuts a step's queries into work items of 128 rows: consecutive tokens times one key head's query heads.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int ROWS = 128;

struct Sequences {
  const int *slots, *lengths, *starts;  // without `starts`, each sequence has `width` queries
  int count, width;
  int blocks;  // of ROWS rows for each key head, some of them unused
};

struct Item {
  static constexpr int SHARING = HEADS / KV_HEADS;
  static constexpr int MOST_TOKENS = (ROWS - 2) / SHARING + 2;

  int block, sequence, kv_head;
  int start, past;      // the sequence's first token on the token axis, and that token's position
  int first_row, rows;  // within the sequence
  int keys, length;     // that its last row sees, and that the sequence has

  DEVICE int step(int row) const { return u32(first_row + row) / SHARING; }

  DEVICE int position(int row) const { return past + step(row); }

  DEVICE i64 token(int row) const { return start + step(row); }

  DEVICE int head(int row) const { return kv_head * SHARING + u32(first_row + row) % SHARING; }
};

// Sequence s owns the blocks from (its first row / ROWS + s) on, which leaves room for its partial one.
DEVICE Item find_item(const Sequences& all, int block, int kv_head) {
  constexpr int SHARING = Item::SHARING;
  Item item = {.block = block, .kv_head = kv_head};
  int count = all.width;
  if (all.starts) {
    const int origin = all.starts[0];
    item.sequence = -1;
    for (int begun = 32; begun == 32; item.sequence += begun) {
      const int s = item.sequence + 1 + lane_id();
      begun = __popc(
          __ballot_sync(ALL_LANES, s < all.count && (all.starts[s] - origin) * SHARING / ROWS + s <= block));
    }
    item.start = all.starts[item.sequence];
    count = all.starts[item.sequence + 1] - item.start;
    block -= (item.start - origin) * SHARING / ROWS + item.sequence;
  } else {
    const int blocks_each = ceil_div(all.width * SHARING, ROWS);
    item.sequence = block / blocks_each, item.start = item.sequence * all.width, block %= blocks_each;
  }
  item.length = all.lengths[item.sequence], item.past = item.length - count;
  item.first_row = block * ROWS;
  item.rows = min(ROWS, count * SHARING - item.first_row);
  item.keys = item.position(item.rows - 1) + 1;
  return item;
}

// For block-sparse attention: the cache's blocks of four keys that any of an item's tokens sees, in order.
// The list ends with every block from its first token's to its last's, so causal masking works as ever.
struct Unions {
  static constexpr int BLOCK = 4;

  int* keys;     // [items]: how many the list holds, up to the last token
  int* blocks;   // [items, capacity]
  u32* members;  // [items, capacity / 32, MOST_TOKENS]: a bit for each block that a token sees
  int capacity;

  DEVICE int* blocks_of(const Item& item) const { return blocks + i64(item.block) * capacity; }

  DEVICE u32* members_of(const Item& item) const {
    return members + i64(item.block) * (capacity / 32) * Item::MOST_TOKENS;
  }
};
