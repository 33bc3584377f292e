// The two warpgroups of mqa_wgmma.cu that fill its tiles of keys.
//
// A warp owns eight rows of each tile, and a quad one. BF16 channels are copied asynchronously. Quantised
// ones are fetched into registers while the tile is still in use, and then widened. One warp to a scheduler
// could not widen as fast as the tensor cores multiply.
#pragma once
#include "ops/attention/mla/mqa_jobs.cuh"

constexpr int OWN_ROWS = 8;
constexpr int SOUGHT_TILES = 32 / OWN_ROWS;  // whose rows a warp's lanes look up at once

DEVICE const u8* from_lane(const u8* pointer, int lane) {
  const u64 bits = reinterpret_cast<u64>(pointer);
  const u32 low = __shfl_sync(ALL_LANES, u32(bits), lane),
            high = __shfl_sync(ALL_LANES, u32(bits >> 32), lane);
  return reinterpret_cast<const u8*>(u64(high) << 32 | low);
}

// A thread's 16 channels of every strip of one key.
template <RowFormat FORMAT>
struct Gathered {
  uint4 values[VALUE_DIM / 64];
  u32 scales[8];
  const u8* record;

  // Plain loads, since the assembler would move `__ldg` past the wait for the tile.
  DEVICE Gathered(Row row) : record(row.record) {
    if constexpr (QUANTIZED_STRIPS<FORMAT> > 0) {
#pragma unroll
      for (int strip = 0; strip < QUANTIZED_STRIPS<FORMAT>; ++strip) {
        if constexpr (FORMAT.body_type == Element::E2M1) {
          const uint2 codes = (reinterpret_cast<const uint2*>(record) + quad_lane())[4 * strip];
          values[strip] = {codes.x, codes.y};
        } else {
          values[strip] = (reinterpret_cast<const uint4*>(record) + quad_lane())[4 * strip];
        }
      }
      constexpr int SCALE_BYTES = VALUE_DIM / FORMAT.group * (FORMAT.scale_type == Element::FLOAT32 ? 4 : 1);
#pragma unroll
      for (int j = 0; j < SCALE_BYTES / 8; ++j) {
        const uint2 eight = reinterpret_cast<const uint2*>(row.scales)[j];
        scales[2 * j] = eight.x, scales[2 * j + 1] = eight.y;
      }
    }
  }

  DEVICE u32 scale(int strip) const {
    constexpr int GROUP = FORMAT.group ? FORMAT.group : 64;
    const int first = 64 * strip / GROUP;
    if constexpr (FORMAT.scale_type == Element::FLOAT32) return scales[first];
    return permute_bytes(scales[first / 4], 0, 0x4440 + first % 4 + 16 * quad_lane() / GROUP);
  }

  DEVICE void copy(Rows& tile, int key) const {
#pragma unroll
    for (int first = 64 * QUANTIZED_STRIPS<FORMAT>; first < CHANNELS; first += 32) {
      const int own = first + 8 * quad_lane();
      copy_16(&tile.chunk(key, own),
              record + (first < FORMAT.body ? 0 : FORMAT.tail_offset - 2 * FORMAT.body) + 2 * own);
    }
  }

  DEVICE void widen(int strip, u32 (&pairs)[8]) const {
    if constexpr (!SHRUNK) {
      StoredRun{values[strip], {}, scale(strip)}.widen<FORMAT, false>(pairs);
    } else if constexpr (FORMAT.body_type == Element::E2M1) {
      // As in `StoredRun`, a code stands for its value over 2^126. Times 2^118, any scale fits a BF16.
      const u32 factor = scale_bf16_pair<false>(scale_bf16_pair<false>(scale(strip) << 4, 0x7B80), 0x7A80);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 codes = word(values[strip], i / 4), even = codes & 0x0F0F0F0F,
                  odd = codes >> 4 & 0x0F0F0F0F;
        const u32 spread = permute_bytes(even, odd, 0x8480 + i % 4 * 0x0101);
        pairs[i] = scale_bf16_pair<false>(spread * 0x1040 & 0x81C081C0, factor);
      }
    } else {
      StoredRun{values[strip], {}, u32(max(int(scale(strip)) - 8, 0))}.widen<FORMAT, false>(pairs);
    }
  }
};

struct Loader {
  Shared& shared;
  const Arguments& op;
  const int first_row = u32(warp_id()) % (LOADERS / 32) * OWN_ROWS;
  Cursor<STAGES> at;

  // An empty share gets a tile without keys, to carry its result.
  DEVICE void load(Job job) {
    const Share share = Share::of(op, job.token(), job.is_whole());
    const int end = max(share.end, share.first + 1);
    const int ahead = lane_id() / OWN_ROWS, key = first_row + lane_id() % OWN_ROWS;
    int found = share.look_up(op, share.first + ahead, key);
    Row sought;
    for (int tile = share.first; tile < end; ++tile) {
      const u32 place = u32(tile - share.first) % SOUGHT_TILES;
      if (place == 0) {
        sought = locate(op, tile + ahead, key, found);
        found = share.look_up(op, tile + SOUGHT_TILES + ahead, key);
      }
      const int lane = OWN_ROWS * place + quad();
      const Row row = {from_lane(sought.record, lane), from_lane(sought.scales, lane)};
      if (EXTRA != MAIN && tile < Share::extra_tiles(op))
        fill<EXTRA>(row, tile + 1 == end);
      else
        fill<MAIN>(row, tile + 1 == end);
      at.advance();
    }
  }

  template <RowFormat FORMAT>
  DEVICE void fill(Row row, bool closes) {
    const Gathered<FORMAT> gathered(row);
    u64* filled = shared.ring.await_empty(at);
    const int key = first_row + quad();
    Rows& tile = shared.keys[at.stage];
    if (threadIdx.x % LOADERS == 0) shared.closes[at.stage] = closes;
    if (quad_lane() == 0) shared.masks[at.stage][key] = row.record == zero_row() ? 2 * NO_PEAK : 0;
    gathered.copy(tile, key);
    uint4* chunks[2] = {&tile.chunk(key, 16 * quad_lane()), &tile.chunk(key, 16 * quad_lane() + 8)};
#pragma unroll
    for (int strip = 0; strip < QUANTIZED_STRIPS<FORMAT>; ++strip) {
      constexpr int PITCH = sizeof(tile.strips[0]) / sizeof(uint4);
      u32 pairs[8];
      gathered.widen(strip, pairs);
      chunks[0][strip * PITCH] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      chunks[1][strip * PITCH] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
    if (!COPIES) publish_shared();  // the scorer must do it for copies, once they have landed
    barrier_arrive(filled);
    if (COPIES) barrier_arrive_after_copies(filled);
  }
};

DEVICE void load(Shared& shared, const Arguments& op) {
  if (!op.early) pdl_wait();
  Loader loader{shared, op};
  for (Job job{whole_jobs(op)}; job.exists(op); job = job.next()) loader.load(job);
}
