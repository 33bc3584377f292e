// Chunked gated delta net prefill, first pass: all that needs no state, for every tile of 64 tokens at once.
//
// A CTA either convolves and normalises one key head's queries and keys, and solves the triangular system of
// each value head that shares them, or it convolves those heads' values. The latency of those chains of
// instructions bounds it, since registers leave room for only twelve warps on an SM.
#include "ops/gated_delta_net/delta_tiles.cuh"

struct Shared {
  KeyTile own;
  Square systems[2];  // by turns, so that a head needs one barrier
  float log2_decays[SHARING][TILE], strengths[SHARING][TILE];
};

struct Tile {
  const u16* inputs;  // of the chunk's first token
  int stride;
  int past, begin, end;  // tokens before the chunk, and the range of its tokens that the tile may hold
  Slot& slot;
};

// Sixteen neighbouring lanes take eight tokens of one head. `emit` gets a token's index and eight channels.
template <typename Emit>
DEVICE void convolve(const Tile& tile, const float* taps, int head, Emit emit) {
  const int channel = head * DIM + threadIdx.x % 16 * 8, first = tile.begin + threadIdx.x / 16 * 8;
  const auto input = [&](int step, bool may_be_earlier) {
    const u16* row = may_be_earlier && step < 0 ? tile.slot.input(tile.past + step)
                                                : tile.inputs + i64(step) * tile.stride;
    return step < tile.end ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
  };
  uint4 rows[BEFORE + 8];
#pragma unroll
  for (int i = 0; i < BEFORE + 8; ++i) rows[i] = input(first + i - BEFORE, i < BEFORE);
  alignas(16) float weights[TAPS][8];
#pragma unroll
  for (int i = 0; i < 2 * TAPS; ++i) {
    *reinterpret_cast<float4*>(weights[i / 2] + i % 2 * 4) =
        *reinterpret_cast<const float4*>(taps + i / 2 * CHANNELS + channel + i % 2 * 4);
  }
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    float x[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        const u32 pair = word(rows[row + tap], i / 2);
        x[i] = fmaf(i % 2 ? second_of(pair) : first_of(pair), weights[tap][i], x[i]);
      }
      x[i] *= sigmoid(x[i]);
    }
    emit(threadIdx.x / 16 * 8 + row, x);
  }
}

DEVICE uint4& own_chunk(Square (&halves)[2], int token) {
  return *reinterpret_cast<uint4*>(halves[threadIdx.x % 16 / 8] + swizzled(token, threadIdx.x % 8));
}

DEVICE void prepare_values(const Tile& tile, const float* taps, int head, HeadTile& result) {
  convolve(tile, taps, 2 * KEY_HEADS + head, [&](int token, const float (&x)[8]) {
    const bool odd = threadIdx.x % 2;
    u32 kept[2], received[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 first = to_f16_pair(x[4 * i], x[4 * i + 1]), second = to_f16_pair(x[4 * i + 2], x[4 * i + 3]);
      kept[i] = odd ? second : first, received[i] = __shfl_xor_sync(ALL_LANES, odd ? first : second, 1);
    }
    own_chunk(result.values, token) = odd ? uint4{received[0], received[1], kept[0], kept[1]}
                                          : uint4{kept[0], kept[1], received[0], received[1]};
  });
}

// A 16 x 16 block of a warp. As pairs, register m holds rows from 8 * (m % 2) and columns from 8 * (m / 2).
struct Block {
  float sums[2][4] = {};

  DEVICE static int row(int m) { return m % 2 * 8 + quad(); }

  DEVICE static int column(int m) { return m / 2 * 8 + 2 * quad_lane(); }

  DEVICE float& at(int m, int i) { return sums[m / 2][m % 2 * 2 + i]; }

  DEVICE uint4 rounded(float factor = 1) {
    const auto pair = [&](int m) { return to_f16_pair(factor * at(m, 0), factor * at(m, 1)); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // Each of the 8 x 8 quarters of `right` is transposed.
  DEVICE void add_product(uint4 left, uint4 right) {
    mma_f16(sums[0], {left.x, left.y, left.z, left.w}, right.x, right.y);
    mma_f16(sums[1], {left.x, left.y, left.z, left.w}, right.z, right.w);
  }
};

DEVICE void put_block(Square& square, int rows, int columns, uint4 pairs) {
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    u8* chunk = square + swizzled(16 * rows + Block::row(m), 2 * columns + m / 2);
    reinterpret_cast<u32*>(chunk)[quad_lane()] = word(pairs, m);
  }
}

// As `put_block` for global memory, where a lane must write 16 bytes to fill whole sectors.
DEVICE void store_block(Square& square, int rows, int columns, uint4 block) {
  u32 pairs[4] = {block.x, block.y, block.z, block.w};
  transpose_in_quad(pairs);
  *reinterpret_cast<uint4*>(square +
                            swizzled(16 * rows + Block::row(quad_lane()), 2 * columns + quad_lane() / 2)) = {
      pairs[0], pairs[1], pairs[2], pairs[3]};
}

// (I + lower)^-1, by doubling the blocks on its diagonal. A power series would cancel ruinously.
DEVICE Block invert(uint4 lower) {
  Block inverse;
#pragma unroll
  for (int i = 0; i < 8; ++i) inverse.at(i / 2, i % 2) = Block::row(i / 2) == Block::column(i / 2) + i % 2;
#pragma unroll
  for (int level = 0; level < 4; ++level) {
    const auto between = [&](int m) {
      const int apart = Block::row(m) ^ Block::column(m);
      return word(lower, m) &
             ((apart >> level == 1 ? 0xFFFF : 0) | ((apart ^ 1) >> level == 1 ? 0xFFFF0000 : 0));
    };
    const uint4 known = inverse.rounded();
    Block half;
    half.add_product(known, {between(0), between(1), between(2), between(3)});
    inverse.add_product(half.rounded(-1),
                        {transpose_8x8(known.x), transpose_8x8(known.y), 0, transpose_8x8(known.w)});
  }
  return inverse;
}

// A warp finds 16 rows of T and of P, given those rows of K K^T and Q K^T.
DEVICE void solve(Shared& shared, int index, int warp, Block (&key_products)[4], Block (&query_products)[4],
                  HeadTile& result) {
  const float *log2_decays = shared.log2_decays[index], *strengths = shared.strengths[index];
  Square& system = shared.systems[index % 2];
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    Block lower, matches;
    if (block <= warp) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int m = i / 2, row = 16 * warp + Block::row(m), column = 16 * block + Block::column(m) + i % 2;
        const float fade = column <= row ? fast_exp2(log2_decays[row] - log2_decays[column]) : 0;
        matches.at(m, i % 2) = query_products[block].at(m, i % 2) * fade;
        lower.at(m, i % 2) = column < row ? key_products[block].at(m, i % 2) * fade * strengths[row] : 0;
      }
      put_block(system, warp, block, lower.rounded());
    }
    store_block(result.matches, warp, block, matches.rounded());
  }
  __syncwarp();
  const Block diagonal = invert(load_matrices_transposed(block_at(system, warp, warp)));
  __syncwarp();
  put_block(system, warp, warp, Block(diagonal).rounded());
  __syncthreads();

  // Back substitution along the row. The system's diagonal blocks now hold their inverses.
  uint4 found[4];
#pragma unroll
  for (int block = 3; block >= 0; --block) {
    Block inverse = block == warp ? diagonal : Block();
    if (block < warp) {
      Block sum;
#pragma unroll
      for (int k = block + 1; k < 4; ++k) {
        if (k <= warp) sum.add_product(found[k], load_matrices_transposed(block_at(system, k, block)));
      }
      inverse.add_product(sum.rounded(-1), load_matrices_transposed(block_at(system, block, block)));
    }
    found[block] = inverse.rounded();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      inverse.at(i / 2, i % 2) *= strengths[16 * block + Block::column(i / 2) + i % 2];
    store_block(result.solver, warp, block, inverse.rounded());
  }
}

// A lane takes two tokens. Those past the chunk's end neither decay the matrix nor correct it.
DEVICE void prepare_gates(Shared& shared, int index, const u16* ba, int ba_stride, int present, float rate,
                          float bias, HeadTile& result) {
  Gates gates[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u16* own = ba + i64(2 * lane_id() + i) * ba_stride;
    if (2 * lane_id() + i < present) gates[i] = gates_of(first_of(own[HEADS]), first_of(own[0]), rate, bias);
  }
  float sum = gates[0].log2_decay + gates[1].log2_decay;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane_id() >= distance) sum += before;
  }
  const float last = __shfl_sync(ALL_LANES, sum, 31), before = __shfl_up_sync(ALL_LANES, sum, 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_id() + i;
    const float so_far = i ? sum : (lane_id() ? before : 0) + gates[0].log2_decay;
    shared.log2_decays[index][token] = so_far, shared.strengths[index][token] = gates[i].strength;
    result.from_start[token] = fast_exp2(so_far), result.to_end[token] = fast_exp2(last - so_far);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    delta_prepare(const u16* qkvz, int stride, const u16* ba, int ba_stride, Slot* pool, const int* slots,
                  const int* lengths, const int* starts, const int* cuts, int sequences, const float* taps,
                  const float* rates, const float* biases, KeyTile* key_tiles, HeadTile* head_tiles,
                  u16* reads) {
  static_assert(THREADS == 128 && sizeof(Shared) <= SHARED_BYTES && TAPS <= 9);
  static_assert(sizeof(KeyTile) == KEY_TILE_BYTES && sizeof(HeadTile) == HEAD_TILE_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Chunks chunks = {slots, lengths, starts, cuts};
  const int key_head = blockIdx.x % KEY_HEADS, first_head = key_head * SHARING;
  // Later rows have more to solve, so CTAs differ in which scheduler's warp takes them.
  const int warp = (warp_id() + blockIdx.x + blockIdx.y) % 4;
  int index = -1;
  for (int begun = 32; begun == 32; index += begun) {
    const int next = index + 1 + lane_id();
    begun = __popc(__ballot_sync(ALL_LANES, next < sequences && chunks.first_tile(next) <= int(blockIdx.y)));
  }
  const Chunk chunk = chunks[index];
  const int number = blockIdx.y - chunk.first_tile, start = chunk.start, end = chunk.end(number);
  const u16* inputs = qkvz + i64(start) * stride;
  const Tile tile = {inputs, stride, chunk.past, chunk.begin(number), end, pool[chunk.slot]};
  HeadTile* results = head_tiles + i64(blockIdx.y) * HEADS + first_head;
  pdl_wait();
  if (tile.begin >= end) return;
  if (chunk.slot == 0) {  // the scan skips padding
    for (int token = tile.begin + blockIdx.x; token < min(tile.begin + TILE, end); token += gridDim.x) {
      for (int i = threadIdx.x; i < HEADS * DIM / 8; i += THREADS)
        reinterpret_cast<uint4*>(reads + i64(start + token) * HEADS * DIM)[i] = {};
    }
    return;
  }
  // Heads are convolved one after another, so ask for all of their rows now.
  const u16* line = tile.inputs + i64(min(tile.begin + int(threadIdx.x) / 2, end - 1)) * stride;
  const auto ask_for = [&](int head, int part) {
    prefetch_to_l2(line + first_channel(head, part) + threadIdx.x % 2 * DIM / 2);
  };
  if (blockIdx.x >= KEY_HEADS) {
    for (int i = 1; i < SHARING; ++i) ask_for(first_head + i, 2);
#pragma unroll 1
    for (int i = 0; i < SHARING; ++i) prepare_values(tile, taps, first_head + i, results[i]);
    return;
  }

  ask_for(first_head, 0), ask_for(first_head, 1);
  const u16* own_ba = ba + i64(start + min(tile.begin + int(threadIdx.x) / 2, end - 1)) * ba_stride;
  prefetch_to_l2(own_ba + threadIdx.x % 2 * HEADS + first_head);
  KeyTile& result = key_tiles[i64(blockIdx.y) * KEY_HEADS + key_head];
#pragma unroll 1
  for (int is_key = 0; is_key < 2; ++is_key) {
    convolve(tile, taps, is_key * KEY_HEADS + key_head, [&](int token, const float (&x)[8]) {
      float squares = 0;
#pragma unroll
      for (float value : x) squares = fmaf(value, value, squares);
      const float shrink = rsqrtf(sum_over<16>(squares) + LENGTH_EPS);
      const auto pair = [&](int i) { return to_f16_pair(x[2 * i] * shrink, x[2 * i + 1] * shrink); };
      const uint4 unit = {pair(0), pair(1), pair(2), pair(3)};
      own_chunk(is_key ? shared.own.keys : shared.own.queries, token) = unit;
      own_chunk(is_key ? result.keys : result.queries, token) = unit;
    });
  }
  __syncthreads();

  // The first warps have fewer products, and so time for the gates.
  for (int i = warp; i < SHARING; i += 4) {
    prepare_gates(shared, i, ba + i64(start + tile.begin) * ba_stride + first_head + i, ba_stride,
                  end - tile.begin, rates[first_head + i], biases[first_head + i], results[i]);
  }
  Block key_products[4], query_products[4];
#pragma unroll 2
  for (int step = 0; step < DIM / 16; ++step) {
    const uint4 queries = load_matrices(block_at(shared.own.queries[step / 4], warp, step % 4));
    const uint4 keys = load_matrices(block_at(shared.own.keys[step / 4], warp, step % 4));
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (block > warp) break;
      const uint4 earlier = load_matrices(block_at(shared.own.keys[step / 4], block, step % 4));
      key_products[block].add_product(keys, {earlier.x, earlier.z, earlier.y, earlier.w});
      query_products[block].add_product(queries, {earlier.x, earlier.z, earlier.y, earlier.w});
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < SHARING; ++i) solve(shared, i, warp, key_products, query_products, results[i]);
}
