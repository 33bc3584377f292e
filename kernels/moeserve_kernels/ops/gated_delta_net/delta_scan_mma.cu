// The delta net's scan for any card, by mma.sync in under 99 KB of shared memory. A CTA takes half a head.
// A tile's second half arrives during its first two GEMMs, and the next one's first half during the rest.
// Each warp reads the whole tile, so shared memory's bandwidth bounds it.
#include "ops/gated_delta_net/delta_scan.cuh"

struct Shared {
  KeyTile keys[2];
  HeadTile head;
};

struct Mma {
  template <int COUNT>
  DEVICE static void add(float (&d)[COUNT], int columns, const u32 (&a)[4], u32 b0, u32 b1) {
    mma_f16(reinterpret_cast<float (&)[4]>(d[4 * columns]), a, b0, b1);
  }

  // d (+)= a @ tile^T, where the tile's squares lie along the contracted axis. A lone one is triangular.
  template <int STEPS>
  DEVICE static void start(float (&d)[TILE / 2], u32 (&a)[STEPS][4], const u8* tile, bool accumulate) {
#pragma unroll
    for (float& sum : d) sum = accumulate ? sum : 0;
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const int step = i / 4, block = i % 4;
      if (STEPS == 4 && step > block) continue;
      const uint4 b = load_matrices(block_at(tile + step / 4 * sizeof(Square), block, step % 4));
      add(d, 2 * block, a[step], b.x, b.z), add(d, 2 * block + 1, a[step], b.y, b.w);
    }
  }

  // d += a @ keys.
  DEVICE static void start_update(float (&d)[DIM / 2], u32 (&a)[TILE / 16][4], const Square (&keys)[2]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int step = i / 8, block = i % 8;
      const uint4 b = load_matrices_transposed(block_at(keys[block / 4], step, block % 4));
      add(d, 2 * block, a[step], b.x, b.y), add(d, 2 * block + 1, a[step], b.z, b.w);
    }
  }

  template <int PENDING>
  DEVICE static void wait() {}
};

template <typename T>
DEVICE void fetch(T& shared, const T* global) {
#pragma unroll 4
  for (int i = threadIdx.x; i < sizeof(T) / 16; i += THREADS)
    copy_16(reinterpret_cast<uint4*>(&shared) + i, reinterpret_cast<const uint4*>(global) + i);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_scan_mma(const u16* qkvz, int stride, Slot* pool, const int* slots, const int* lengths,
                   const int* starts, const int* cuts, int, Slot* snapshots, const KeyTile* key_tiles,
                   const HeadTile* head_tiles, u16* reads, const float*, u8*, float*) {
  static_assert(THREADS == WARPGROUP && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Chunk chunk = Chunks{slots, lengths, starts, cuts}[blockIdx.x / 2 / HEADS];
  const int head = blockIdx.x / 2 % HEADS;
  pdl_wait();
  if (chunk.slot == 0 || chunk.count == 0) return;

  key_tiles += i64(chunk.first_tile) * KEY_HEADS + head / SHARING;
  head_tiles += i64(chunk.first_tile) * HEADS + head;
  fetch(shared.keys[0], key_tiles);
  const auto take_tile = [&](Matrix& matrix, int tile, Reads reads) {
    await_copies(), __syncthreads();
    fetch(shared.head, head_tiles + i64(tile) * HEADS);
    const auto await_head = [&] {
      await_copies(), __syncthreads();
      if (tile + 1 < chunk.tiles()) fetch(shared.keys[1 - tile % 2], key_tiles + i64(tile + 1) * KEY_HEADS);
    };
    scan_tile<Mma>(matrix, shared.keys[tile % 2], shared.head, await_head, [&] { return reads; });
  };
  scan_chunk(chunk, head, 16 * (blockIdx.x % 2 * 4 + warp_id()), pool, snapshots, qkvz, stride, reads,
             take_tile);
}
