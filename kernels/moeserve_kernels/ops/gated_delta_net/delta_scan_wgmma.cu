// The delta net's scan on Hopper. Two warpgroups multiply by wgmma. A third streams in the tiles by TMA, and
// applies the gated norm. With many chunks their bytes bound it. With few its chain of dependent GEMMs does,
// so a head is split over two SMs.
#include "ops/gated_delta_net/delta_finish.cuh"
#include "ops/gated_delta_net/delta_scan.cuh"

constexpr int STAGES = 3;
constexpr int READS_STRIDE = DIM + 16;  // padded against bank conflicts

struct alignas(1024) Stage {
  KeyTile keys;
  HeadTile head;
};

struct Shared {
  Stage stages[STAGES];
  u16 reads[TILE][READS_STRIDE];
  alignas(16) float norm[DIM];
  Ring<STAGES> ring;
  u64 taken;  // `reads` may be overwritten
};

struct Wgmma {
  // d (+)= a @ tile^T, where the tile's squares lie along the contracted axis.
  template <int STEPS>
  DEVICE static void start(float (&d)[TILE / 2], u32 (&a)[STEPS][4], const u8* tile, bool accumulate) {
    pin(d), pin(a);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      wgmma_f16(d, a[step], describe(tile) + step / 4 * (TILE * 8) + step % 4 * 2, accumulate || step > 0);
    wgmma_commit();
  }

  // d += a @ keys.
  DEVICE static void start_update(float (&d)[DIM / 2], u32 (&a)[TILE / 16][4], const Square (&keys)[2]) {
    pin(d), pin(a);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step)
      wgmma_f16<true>(d, a[step], describe(keys[0], sizeof(Square)) + step * 16 * 8, true);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE static void wait() {
    wgmma_wait<PENDING>();
  }
};

// The last warpgroup's work. It starts each tile's copy, and unless heads are split, finishes what was read.
DEVICE void feed_and_finish(Shared& shared, const Chunk& chunk, int head, bool split, const Finisher& finish,
                            const KeyTile* key_tiles, const HeadTile* head_tiles) {
  constexpr int AT_ONCE = WARPGROUP / 8, PASSES = TILE / AT_ONCE;
  const int own = threadIdx.x % WARPGROUP / 8, tiles = chunk.tiles();
  const auto fetch = [&](int tile, int place) {
    if (threadIdx.x % WARPGROUP > 0 || tile >= tiles) return;
    const i64 number = chunk.first_tile + tile;
    u64* filled = shared.ring.filled + place;
    Stage& stage = shared.stages[place];
    barrier_arrive_expecting(filled, sizeof(KeyTile) + sizeof(HeadTile));
    copy_bulk(&stage.keys, key_tiles + number * KEY_HEADS + head / SHARING, sizeof(KeyTile), filled, false);
    copy_bulk(&stage.head, head_tiles + number * HEADS + head, sizeof(HeadTile), filled, false);
  };
  const auto gates_of = [&](int tile, int row) {
    return finish.gates(chunk.start + min(chunk.begin(tile) + row, chunk.count - 1), head);
  };
  for (int tile = 0; tile < STAGES; ++tile) fetch(tile, tile);
  if (split && threadIdx.x % WARPGROUP > 0) return;

  Cursor<STAGES> at;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile, at.advance()) {
    Share gates[PASSES];
    if (!split) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) gates[pass] = Share::of(gates_of(tile, pass * AT_ONCE + own));
      prefetch_to_l2(gates_of(tile + 1, threadIdx.x % WARPGROUP / 2) + threadIdx.x % 2 * DIM / 2);
    }
    barrier_wait(shared.ring.emptied + at.stage, at.parity);
    fetch(tile + STAGES, at.stage);
    if (split) continue;
#pragma unroll 2
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * AT_ONCE + own, step = chunk.begin(tile) + row;
      const Share reads = Share::of(shared.reads[row]);
      if (pass == PASSES - 1) barrier_arrive(&shared.taken);
      finish(reads, gates[0], chunk.start + step, head, step < chunk.end(tile));
#pragma unroll
      for (int i = 1; i < PASSES; ++i) gates[i - 1] = gates[i];  // registers take no run-time index
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_scan_wgmma(const u16* qkvz, int stride, Slot* pool, const int* slots, const int* lengths,
                     const int* starts, const int* cuts, int sequences, Slot* snapshots,
                     const KeyTile* key_tiles, const HeadTile* head_tiles, u16* reads, const float* norm,
                     u8* output, float* output_scales) {
  static_assert(THREADS == 3 * WARPGROUP && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Finisher finish = {qkvz, stride, shared.norm, output, output_scales};
  // The shuffle is for wgmma, which needs branches known to be uniform.
  const bool split = __shfl_sync(ALL_LANES, int(heads_are_split(slots, sequences)), 0);
  const int parts = split ? 2 : 1, warps = 8 / parts, warp = warp_id();
  const int index = blockIdx.x / parts / HEADS, head = blockIdx.x / parts % HEADS;
  const Chunk chunk = Chunks{slots, lengths, starts, cuts}[min(index, sequences - 1)];
  if (threadIdx.x == 0) shared.ring.init(1, warps), barrier_init(&shared.taken, WARPGROUP);
  if (threadIdx.x < DIM) shared.norm[threadIdx.x] = norm[threadIdx.x];
  __syncthreads();
  pdl_wait();
  if (index >= sequences || chunk.count == 0) return;
  if (chunk.slot == 0) {
#pragma unroll 1
    for (int first = 0; first < chunk.count && !split; first += THREADS / 8) {
      const int step = first + threadIdx.x / 8;
      finish({}, {}, chunk.start + step, head, step < chunk.count);
    }
    return;
  }

  if (warp >= 8) {
    give_up_registers<88>();
    feed_and_finish(shared, chunk, head, split, finish, key_tiles, head_tiles);
  } else {
    take_registers<208>();
    if (warp >= warps) return;
    const int first_value = 16 * (blockIdx.x % parts * 4 + warp);
    Cursor<STAGES> at;
    const auto take_tile = [&](Matrix& matrix, int tile, Reads reads) {
      const auto await_room = [&] {
        if (split) return reads;
        barrier_wait(&shared.taken, ~tile & 1);
        return Reads{shared.reads[0] + first_value, READS_STRIDE, TILE};
      };
      const Stage& stage = shared.stages[at.stage];
      shared.ring.await_full(at);
      scan_tile<Wgmma>(matrix, stage.keys, stage.head, [] {}, await_room);
      shared.ring.release(at), at.advance();
    };
    scan_chunk(chunk, head, first_value, pool, snapshots, qkvz, stride, reads, take_tile);
  }
}
