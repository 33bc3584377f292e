// Exact top-k by radix select, one block for each row of scores. The result is in the order of the columns,
// and of equal scores the earlier wins, so it never depends on timing.
//
// A histogram of the leading 11 bits narrows down the k-th score, and a second pass moves all that may still
// win into shared memory, where the remaining bits are settled. Scores that crowd into one bin only cost
// more histogram passes over the row. Few rows are bound by latency, and many by reading the scores twice.
#include "runtime/cuda/common.cuh"

constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
constexpr int RUN = 8;  // neighbouring scores that a thread takes from a row at a time

struct Shared {
  u32 ranks[CAPACITY];  // of the survivors
  int columns[CAPACITY];
  int histogram[BINS];
  int top_ids[TOP_K > TOP_BLOCKS ? TOP_K : TOP_BLOCKS];
  int warp_totals[2][32];
  int bin, above, inside;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && CAPACITY % RUN == 0 && BINS % THREADS == 0);

// An integer that orders as float32 values do. No score has rank 0, which stands for none.
DEVICE u32 rank_of(u32 bits) { return bits ^ (u32(int(bits) >> 31) | 0x80000000); }

// A source gives EACH ranks from a column on. It may be read up to a multiple of RUN past its end.
struct ScoreRow {
  static constexpr int EACH = RUN;
  const u32* scores;
  const int* blocks;  // if given, the row has every entry's score, and only these blocks of it count

  DEVICE void load(int column, u32 (&ranks)[EACH]) const {
#pragma unroll
    for (int i = 0; i < EACH; i += 4) {
      const int at = column + i;
      const int entry = LISTED && blocks ? blocks[min(at / BLOCK, LISTED - 1)] * BLOCK + at % BLOCK : at;
      const uint4 four = *reinterpret_cast<const uint4*>(scores + max(entry, 0));
#pragma unroll
      for (int j = 0; j < 4; ++j) ranks[i + j] = rank_of(word(four, j));
    }
  }
};

struct Survivors {
  static constexpr int EACH = 4;
  const u32* stored;

  DEVICE void load(int column, u32 (&ranks)[EACH]) const {
    const uint4 four = *reinterpret_cast<const uint4*>(stored + column);
#pragma unroll
    for (int j = 0; j < 4; ++j) ranks[j] = word(four, j);
  }
};

// Calls visit(column, ranks) in every thread at each step, with the next step's loads under way.
template <typename Source, typename Visit>
DEVICE void sweep(const Source& source, int count, Visit visit) {
  constexpr int EACH = Source::EACH, STEP = THREADS * EACH;
  u32 next[EACH] = {};
  if (int(threadIdx.x) * EACH < count) source.load(threadIdx.x * EACH, next);
  for (int base = 0; base < count; base += STEP) {
    const int column = base + threadIdx.x * EACH;
    u32 ranks[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) ranks[i] = next[i];
    if (column + STEP < count) source.load(column + STEP, next);
    if (column + EACH > count) {
#pragma unroll
      for (int i = 0; i < EACH; ++i) ranks[i] = column + i < count ? ranks[i] : 0;
    }
    visit(column, ranks);
  }
}

// The k-th rank lies in [low, low + 2^bits). Of the `inside` ranks in that range, `wanted` are kept.
struct Selection {
  Shared& shared;
  int wanted, inside;
  u32 low = 0;
  int bits = 32, scans = 0;

  DEVICE u32 span() const { return bits ? 0xFFFFFFFF >> (32 - bits) : 0; }

  DEVICE bool settled() const { return bits == 0 || inside == wanted; }

  // The sum over the threads before this one, and over all.
  DEVICE int sum_before(int x, int& total) {
    int* warp_totals = shared.warp_totals[scans++ % 2];
    const int so_far = running_sum(x), warp = threadIdx.x / 32;
    if (lane_id() == 31) warp_totals[warp] = so_far;
    __syncthreads();
    const int own = lane_id() < THREADS / 32 ? warp_totals[lane_id()] : 0, warps = running_sum(own);
    total = __shfl_sync(ALL_LANES, warps, 31);
    return __shfl_sync(ALL_LANES, warps - own, warp) + so_far - x;
  }

  // Fixes the next digit of the k-th rank. The histogram is clear before and after.
  template <typename Source>
  DEVICE void refine(const Source& source, int count) {
    const int shift = max(bits - DIGIT_BITS, 0);
    const u32 range = span();
    sweep(source, count, [&](int column, const u32(&ranks)[Source::EACH]) {
      if (column >= count) return;
#pragma unroll
      for (u32 rank : ranks) {
        if (rank - low <= range) atomicAdd(shared.histogram + ((rank - low) >> shift), 1);
      }
    });
    __syncthreads();
    constexpr int OWN = BINS / THREADS;
    const int highest = BINS - 1 - threadIdx.x * OWN;
    int sizes[OWN], sum = 0, total;
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      sum += sizes[i] = shared.histogram[highest - i], shared.histogram[highest - i] = 0;
    int above = sum_before(sum, total);
#pragma unroll
    for (int i = 0; i < OWN; above += sizes[i++]) {
      if (above < wanted && wanted <= above + sizes[i])
        shared.bin = highest - i, shared.above = above, shared.inside = sizes[i];
    }
    __syncthreads();
    low += u32(shared.bin) << shift, bits = shift, wanted -= shared.above, inside = shared.inside;
  }

  // Calls keep(place, column, rank) for the ranks above the range and the first `allowed` inside it.
  template <typename Source, typename Keep>
  DEVICE void compact(const Source& source, int count, int allowed, Keep keep) {
    const u32 high = low + span(), least = max(low, 1u);
    int above = 0, ties = 0;
    sweep(source, count, [&](int column, const u32(&ranks)[Source::EACH]) {
      int kinds = 0, total;  // both counts in one word, so that one scan serves
#pragma unroll
      for (u32 rank : ranks) kinds += rank > high ? 1 : rank >= least ? 1 << 16 : 0;
      const int before = sum_before(kinds, total);
      int tie = ties + (before >> 16), place = above + (before & 0xFFFF) + min(tie, allowed);
      above += total & 0xFFFF, ties += total >> 16;
      if (kinds == 0) return;
#pragma unroll
      for (int i = 0; i < Source::EACH; ++i) {
        if (ranks[i] > high || (ranks[i] >= least && tie++ < allowed)) keep(place++, column + i, ranks[i]);
      }
    });
    __syncthreads();
  }
};

// Leaves the columns of the best k of more than k scores in shared.top_ids.
DEVICE void select(Shared& shared, const ScoreRow& row, int count, int k) {
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) shared.histogram[bin] = 0;
  Selection selection{shared, k, count};
  const bool fits = count <= CAPACITY;
  if (fits) {
    sweep(row, count, [&](int column, const u32(&ranks)[RUN]) {
      if (column >= count) return;
#pragma unroll
      for (int i = 0; i < RUN; i += 4)
        *reinterpret_cast<uint4*>(shared.ranks + column + i) = {ranks[i], ranks[i + 1], ranks[i + 2],
                                                                ranks[i + 3]};
    });
  }
  __syncthreads();
  if (!fits) {
    const auto surviving = [&] { return k - selection.wanted + selection.inside; };
    while (!selection.settled() && surviving() > CAPACITY) selection.refine(row, count);
    if (selection.settled()) selection.inside = selection.wanted;  // a plateau gives only its first scores
    selection.compact(row, count, selection.inside, [&](int place, int column, u32 rank) {
      shared.ranks[place] = rank, shared.columns[place] = column;
    });
    count = surviving();
  }
  const Survivors survivors{shared.ranks};
  while (!selection.settled()) selection.refine(survivors, count);
  selection.compact(survivors, count, selection.wanted, [&](int place, int survivor, u32) {
    shared.top_ids[place] = fits ? survivor : shared.columns[survivor];
  });
}

// Lists the TOP_BLOCKS blocks with the highest peaks. The newest always wins.
DEVICE void name_blocks(Shared& shared, const float* scores, u32* peaks, int entries, int* named) {
  const int count = ceil_div(entries, BLOCK);
  if (count > TOP_BLOCKS) {
    for (int block = threadIdx.x; block < count - 1; block += THREADS) {
      float peak = scores[block * BLOCK];
#pragma unroll
      for (int i = 0; i < BLOCK; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(scores + block * BLOCK + i);
        peak = fmaxf(fmaxf(fmaxf(peak, four.x), fmaxf(four.y, four.z)), four.w);
      }
      peaks[block] = __float_as_uint(peak);
    }
    if (threadIdx.x == 0) peaks[count - 1] = 0x7FFFFFFF;  // it ranks above infinity
    __syncthreads();
    select(shared, ScoreRow{peaks, nullptr}, count, TOP_BLOCKS);
  }
  for (int i = threadIdx.x; i < TOP_BLOCKS; i += THREADS)
    named[i] = count > TOP_BLOCKS ? shared.top_ids[i] : i < count ? i : -1;
}

// Block (x, 0) chooses the rows of token first + x, and block (x, 1) names its candidate blocks.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    top_k(const float* scores, i64 width, int first, const int* page_table, i64 table_stride,
          const int* slots, const int* positions, const int* blocks, int dense, u32* peaks,
          int* rows, int* counts, int* named) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const i64 token = first + blockIdx.x;
  const int slot = slots[token];  // the scoring kernel has read these already
  int count = slot ? (positions[token] + 1) / RATIO : 0;
  pdl_wait();
  scores += blockIdx.x * width;
  if constexpr (TOP_BLOCKS > 0) {
    if (blockIdx.y == 1)
      return name_blocks(shared, scores, peaks + blockIdx.x * (width / BLOCK), count,
                         named + token * TOP_BLOCKS);
  }
  const bool scored_densely = count <= dense;
  if (LISTED) count -= max(ceil_div(count, BLOCK) - LISTED, 0) * BLOCK, blocks += token * LISTED;
  if (count > TOP_K) {
    const ScoreRow row{reinterpret_cast<const u32*>(scores), scored_densely ? blocks : nullptr};
    select(shared, row, count, TOP_K);
  }
  for (int i = threadIdx.x; i < TOP_K; i += THREADS) {
    int row = -1;
    if (i < count) {
      int entry = count > TOP_K ? shared.top_ids[i] : i;
      if (LISTED) entry = blocks[entry / BLOCK] * BLOCK + entry % BLOCK;
      row = page_table[slot * table_stride + entry / PAGE_ROWS] * PAGE_ROWS + entry % PAGE_ROWS;
    }
    rows[token * TOP_K + i] = row;
  }
  if (threadIdx.x == 0) counts[token] = min(count, TOP_K);
}
