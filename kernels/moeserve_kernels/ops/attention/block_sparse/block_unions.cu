// For prompts and drafts: the union of the blocks that an item's tokens chose, and who chose each.
//
// Neighbouring tokens choose much alike, so gathering the union once shares each load among 128 query rows,
// and masking by membership keeps the result exact. A CTA takes one item: it marks the blocks in a bitmap by
// position, and a block's rank there is its place in the union. Shared-memory atomics bound it.
#include "ops/attention/gqa/prefill_items.cuh"

constexpr int BLOCK = Unions::BLOCK, IN_A_PAGE = PAGE / BLOCK, TOKENS = Item::MOST_TOKENS;

struct Shared {
  u32 marks[MOST_WORDS];
  int ranks[MOST_WORDS];  // of each word's first mark
  u32 members[MOST_BLOCKS / 32][TOKENS];
  int warp_sums[THREADS / 32];
};

struct Lists {
  const int *rows, *counts;
  const int* page_order;  // each page's index in its sequences' page tables
};

// `visit` gets a token's index in the item, and the position in its sequence of each block that it sees.
template <typename Visit>
DEVICE void for_each_choice(const Lists& lists, const Item& item, Visit visit) {
  const int tokens = item.step(item.rows - 1) - item.step(0) + 1;
#pragma unroll 2
  for (int i = threadIdx.x; i < tokens * (TOP_K / 4); i += THREADS) {
    const int token = i / (TOP_K / 4), first = i % (TOP_K / 4) * 4,
              count = lists.counts[item.token(0) + token];
    const uint4 four = *reinterpret_cast<const uint4*>(lists.rows + (item.token(0) + token) * TOP_K + first);
    int blocks[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = first + j < count ? int(word(four, j)) : -1;
      blocks[j] = row < 0 ? -1 : lists.page_order[row / IN_A_PAGE] * IN_A_PAGE + row % IN_A_PAGE;
    }
#pragma unroll
    for (int block : blocks) {  // in a warm-up step all pages are the null page, which has no one position
      if (block >= 0 && block * BLOCK < item.keys) visit(token, block);
    }
  }
  for (int token = threadIdx.x; token < tokens; token += THREADS) {
    const int position = item.position(0) + token;
    if ((position + 1) % BLOCK) visit(token, position / BLOCK);
  }
}

// Returns the number of marks.
DEVICE int rank_marks(Shared& shared, int words) {
  const int each = ceil_div(words, THREADS), first = threadIdx.x * each, end = min(first + each, words);
  int own = 0, total = 0;
  for (int i = first; i < end; ++i) own += __popc(shared.marks[i]);
  int rank = running_sum(own);
  if (lane_id() == 31) shared.warp_sums[threadIdx.x / 32] = rank;
  __syncthreads();
  rank -= own;
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    total += shared.warp_sums[warp];
    if (warp < threadIdx.x / 32) rank += shared.warp_sums[warp];
  }
  for (int i = first; i < end; ++i) shared.ranks[i] = rank, rank += __popc(shared.marks[i]);
  __syncthreads();
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    block_unions(const int* page_table, int table_stride, const int* slots, const int* lengths,
                 const int* starts, int sequences, int width, const int* list_rows, const int* list_counts,
                 const int* page_order, int* keys, int* blocks, u32* members, int capacity) {
  static_assert(sizeof(Shared) <= SHARED_BYTES && TOP_K % 4 == 0);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Unions unions = {keys, blocks, members, capacity};
  const Lists lists = {list_rows, list_counts, page_order};
  const Item item = find_item({slots, lengths, starts, sequences, width}, blockIdx.x, 0);
  const int slot = slots[item.sequence], last_block = (item.keys - 1) / BLOCK, words = last_block / 32 + 1;
  pdl_wait();
  if (item.rows <= 0 || slot == 0) {
    if (threadIdx.x == 0) keys[item.block] = 0;
    return;
  }
  for (int i = threadIdx.x; i < words; i += THREADS) shared.marks[i] = 0;
  for (int i = threadIdx.x; i < capacity / 32 * TOKENS; i += THREADS)
    shared.members[i / TOKENS][i % TOKENS] = 0;
  __syncthreads();
  const auto mark = [&](int, int block) { atomicOr(shared.marks + block / 32, 1u << block % 32); };
  for_each_choice(lists, item, mark);
  for (int block = item.position(0) / BLOCK + threadIdx.x; block <= last_block; block += THREADS)
    mark(0, block);
  __syncthreads();

  const int count = rank_marks(shared, words);
  const auto rank_of = [&](int block) {
    return shared.ranks[block / 32] + __popc(shared.marks[block / 32] & lanes_below(block % 32));
  };
  for_each_choice(lists, item, [&](int token, int block) {
    const int rank = rank_of(block);
    atomicOr(&shared.members[rank / 32][token], 1u << rank % 32);
  });
  const int* pages = page_table + i64(slot) * table_stride;
#pragma unroll 4
  for (int block = threadIdx.x; block <= last_block; block += THREADS) {
    const int row = pages[block / IN_A_PAGE] * IN_A_PAGE + block % IN_A_PAGE;
    if (shared.marks[block / 32] >> block % 32 & 1) unions.blocks_of(item)[rank_of(block)] = row;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < ceil_div(count, 32) * TOKENS; i += THREADS)
    unions.members_of(item)[i] = shared.members[i / TOKENS][i % TOKENS];
  if (threadIdx.x == 0) keys[item.block] = item.keys - (last_block + 1 - count) * BLOCK;
}
