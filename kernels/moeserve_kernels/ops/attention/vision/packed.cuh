// The layout that pack_patches.cu writes and attend_patches.cu reads: [3, HEADS, patches / 8, CHUNKS, 8, 8].
//
// Each 8x8 block is one of wgmma's core matrices, so any run of a head's patches is a tile that one bulk copy
// can fetch, whatever the head's width. Channels are padded with zeros to a multiple of 16.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int CHUNKS = (DIM + 15) / 16 * 2, ROW_BYTES = 16 * CHUNKS, CORE_BYTES = 128;

enum Part { QUERY, KEY, VALUE };

DEVICE i64 packed_offset(int part, int head, int patch, int padded_patches) {
  return (i64(part * HEADS + head) * padded_patches + patch) * ROW_BYTES;
}
