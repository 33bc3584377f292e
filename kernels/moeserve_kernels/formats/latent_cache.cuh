// Reads 16 channels of a latent cache's row and widens them to BF16, in any `CacheFormat`.
#pragma once
#include "runtime/cuda/common.cuh"

enum class Element { BF16, E4M3, E2M1, FLOAT32, UE8M0 };

// As `cuda_constants` in latent_cache.py describes it.
struct RowFormat {
  int body;
  Element body_type, tail_type;
  int tail_offset, group;
  Element scale_type;
  int scale_lanes;

  constexpr bool operator==(const RowFormat&) const = default;
};

#define ROW_FORMAT(P)                                                                     \
  RowFormat {                                                                             \
    P##_BODY, Element(P##_BODY_TYPE), Element(P##_TAIL_TYPE), P##_TAIL_OFFSET, P##_GROUP, \
        Element(P##_SCALE_TYPE), P##_SCALE_LANES                                          \
  }

// Stands in for the record and the scales of a row that is not there, so that loads need no predicate.
__device__ const uint4 ZERO_ROW[576 * 2 / 16] = {};

DEVICE const u8* zero_row() { return reinterpret_cast<const u8*>(ZERO_ROW); }

// The bytes of 16 channels, and of their scale.
struct StoredRun {
  uint4 low, high;
  u32 scale;

  template <Element TYPE>
  DEVICE void load_values(const u8* values, int channel) {
    if constexpr (TYPE == Element::E2M1) {
      const uint2 codes = __ldg(reinterpret_cast<const uint2*>(values + channel / 2));
      low.x = codes.x, low.y = codes.y;
    } else {
      const uint4* source =
          reinterpret_cast<const uint4*>(values + channel * (TYPE == Element::BF16 ? 2 : 1));
      low = __ldg(source);
      if (TYPE == Element::BF16) high = __ldg(source + 1);
    }
  }

  // The run must lie in the tail if and only if IN_TAIL.
  template <RowFormat FORMAT, bool IN_TAIL>
  DEVICE void load(const u8* record, const u8* scales, int channel) {
    if constexpr (IN_TAIL) {
      load_values<FORMAT.tail_type>(record + FORMAT.tail_offset, channel - FORMAT.body);
    } else {
      load_values<FORMAT.body_type>(record, channel);
      if constexpr (FORMAT.group > 0) {
        const int group = channel / FORMAT.group, lanes = FORMAT.scale_lanes;
        const int at = group % lanes * (FORMAT.body / FORMAT.group / lanes) + group / lanes;
        scale = FORMAT.scale_type == Element::FLOAT32 ? __ldg(reinterpret_cast<const u32*>(scales) + at)
                                                      : __ldg(scales + at);
      }
    }
  }

  // Conversions are slow instructions, so this shifts each exponent into the lowest bits of a BF16's, and
  // multiplies by the difference of the biases.
  template <Element TYPE>
  DEVICE u32 pair(int i) const {
    if constexpr (TYPE == Element::E2M1) {
      const u32 codes = word(low, i / 4), even = codes & 0x0F0F0F0F, odd = codes >> 4 & 0x0F0F0F0F;
      const u32 spread = permute_bytes(even, odd, 0x8480 + i % 4 * 0x0101);
      return scale_bf16_pair<false>(spread * 0x1040 & 0x81C081C0, 0x7E80);
    } else if constexpr (TYPE == Element::E4M3) {
      const u32 with_signs = permute_bytes(word(low, i / 2), 0, i % 2 ? 0xB3A2 : 0x9180);
      return scale_bf16_pair<false>(with_signs << 4 & 0x87F087F0, 0x7B80);
    } else {
      return word(i < 4 ? low : high, i % 4);
    }
  }

  template <RowFormat FORMAT, bool IN_TAIL>
  DEVICE void widen(u32 (&pairs)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = pair<IN_TAIL ? FORMAT.tail_type : FORMAT.body_type>(i);
    if constexpr (IN_TAIL || FORMAT.group == 0) {
      return;
    } else if constexpr (FORMAT.scale_type == Element::FLOAT32) {  // as the sum of two BF16 values
      const float exact = __uint_as_float(scale);
      const u32 large = to_bf16_pair(exact, exact), small = to_bf16_pair(exact - first_of(large), 0);
#pragma unroll
      for (u32& x : pairs) x = fma_bf16_pair(x, large, scale_bf16_pair<false>(x, small));
    } else {
      const u32 factor =
          FORMAT.scale_type == Element::UE8M0 ? scale << 7 : scale_bf16_pair<false>(scale << 4, 0x7B80);
#pragma unroll
      for (u32& x : pairs) x = scale_bf16_pair<false>(x, factor);
    }
  }
};
