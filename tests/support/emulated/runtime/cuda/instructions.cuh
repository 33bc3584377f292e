// The kernels' instructions on a CPU, as the PTX manual describes them. Copies and multiplies finish at once,
// so this finds wrong indices, layouts and barrier counts, but not races.
#pragma once
#include <array>

#include "threads.h"

#define DEVICE inline
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

inline u8* shared_memory() { return cpu::block().shared; }
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory(); }
inline void pdl_wait() {}
inline void pdl_wait_alone() {}
inline void pdl_trigger() {}
template <int>
void give_up_registers() {}
template <int>
void take_registers() {}
inline void prefetch_bulk(const void*, int) {}
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*) {}
inline u32 load_relaxed(const u32* global) { return *global; }
inline uint4 load_relaxed(const uint4* global) { return *global; }
inline uint2 load_relaxed(const uint2* global) { return *global; }
inline void store_relaxed(u32* global, u32 v) { *global = v; }
inline void raise_flag(u32* flag) { *flag = 1; }
inline bool flag_is_raised(const u32* flag) { return *flag; }
inline void count_up(u32* count) { ++*count; }
inline void await_count(const u32* count, u32 least) {
  cpu::wait_until([=] { return *count >= least; });
}
inline int warp_max(int x) {
  const auto lanes = cpu::exchange(x);
  for (int lane = 0; lane < 32; ++lane) x = max(x, lanes(lane));
  return x;
}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int>
void wgmma_wait() {
  __syncwarp();
}
inline void pin(float&) {}
inline void pin(u32&) {}
inline u32 mask_or(u32 bits, u32 mask, u32 extra) { return bits & mask | extra; }
inline float fast_inverse(float x) { return 1 / x; }
inline float fast_exp2(float x) { return std::exp2(x); }

struct Barrier {
  i64 bytes : 32, pending : 15, arrivals : 15;
  u64 phase : 1;

  void update(int arrived, int more_bytes) {
    pending -= arrived, bytes += more_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }
};

inline Barrier& barrier_at(u64* word) { return *reinterpret_cast<Barrier*>(word); }
inline void barrier_init(u64* word, int arrivals) { barrier_at(word) = {0, arrivals, arrivals, 0}; }
inline void barrier_arrive(u64* word) { barrier_at(word).update(1, 0); }
inline void barrier_arrive_expecting(u64* word, int bytes) { barrier_at(word).update(1, bytes); }
inline void barrier_arrive_after_copies(u64* word) { barrier_arrive(word); }
inline void barrier_wait(u64* word, int parity) {
  cpu::wait_until([=] { return barrier_at(word).phase != parity; });
}
inline void named_wait(int id, int threads) { cpu::block().named_meetings[id].attend(threads); }
inline void named_arrive(int id, int threads) { cpu::block().named_meetings[id].arrive(threads); }

inline void cluster_sync() { cpu::cluster_meeting.attend(CLUSTER * THREADS); }
inline void cluster_leave() { cluster_sync(); }
inline float4 read_from_block(int rank, const float* shared) {
  return *reinterpret_cast<const float4*>(cpu::cluster[rank].shared + shared_address(shared));
}
inline void write_to_cta(int rank, float* shared, float value) {
  *reinterpret_cast<float*>(cpu::cluster[rank].shared + shared_address(shared)) = value;
}

inline uint4 stream_16(const void* global) { return *static_cast<const uint4*>(global); }
inline uint2 stream_8(const void* global) { return *static_cast<const uint2*>(global); }
inline u32 stream_4(const void* global) { return *static_cast<const u32*>(global); }
inline void copy_4(void* shared, const void* global) { std::memcpy(shared, global, 4); }
inline void copy_16(void* shared, const void* global, bool present = true) {
  *static_cast<uint4*>(shared) = present ? stream_16(global) : uint4{};
}
inline void await_copies() {}
inline void copy_bulk(void* shared, const void* global, int bytes, u64* word, bool) {
  std::memcpy(shared, global, bytes);
  barrier_at(word).update(0, -bytes);
}

struct TensorMap {
  const u8* start;
  i64 rows, stride, box_rows;

  TensorMap(i64 described) { std::memcpy(this, reinterpret_cast<void*>(described), sizeof(*this)); }
};
inline void copy_box(void* shared, const void* map, int row, int byte, u64* word, bool = true) {
  const TensorMap& matrix = *static_cast<const TensorMap*>(map);
  for (int i = 0; i < matrix.box_rows * 8; ++i) {
    const u8* source = matrix.start + (row + i / 8) * matrix.stride + byte + i % 8 * 16;
    copy_16(static_cast<uint4*>(shared) + (i ^ i / 8 % 8), source, row + i / 8 < matrix.rows);
  }
  barrier_at(word).update(0, -128 * matrix.box_rows);
}

inline void publish_shared() {}
inline void store_bulk(void* global, const void* shared, int bytes) { std::memcpy(global, shared, bytes); }
inline void await_bulk_stores() {}

inline float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
inline float from_f16(u16 bits) { return std::bit_cast<_Float16>(bits); }
inline float from_fp8(u8 bits) {
  return (bits & 127) == 127 ? NAN : __uint_as_float((bits & 128) << 24 | (bits & 127) << 20) * 0x1p120f;
}
inline u32 round_off(u32 bits, int dropped) {
  return (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped;
}
inline u16 to_bf16(float x) { return std::isnan(x) ? 0x7FFF : round_off(__float_as_uint(x), 16); }
inline u8 to_fp8(float x) {
  const float size = min(std::abs(x), 448.0f);
  return std::signbit(x) << 7 | (size < 0x1p-6f ? int(std::nearbyint(size * 512))
                                                : round_off(__float_as_uint(size), 20) - (120 << 3));
}
inline u32 to_bf16_pair(float first, float second) { return to_bf16(first) | u32(to_bf16(second)) << 16; }
inline u16 to_f16(float x) { return std::bit_cast<u16>(_Float16(std::clamp(x, -65504.0f, 65504.0f))); }
inline u32 to_f16_pair(float first, float second) { return to_f16(first) | u32(to_f16(second)) << 16; }
inline float2 from_f16_pair(u32 pair) { return {from_f16(pair), from_f16(pair >> 16)}; }
inline u16 to_fp8_pair(float first, float second) { return to_fp8(first) | to_fp8(second) << 8; }
inline u32 fp8_to_f16_pair(u16 pair) {
  return std::bit_cast<u16>(_Float16(from_fp8(pair))) | u32(std::bit_cast<u16>(_Float16(from_fp8(pair >> 8))))
                                                            << 16;
}
inline uint2 fp8_to_f16_pairs(u32 bytes) { return {fp8_to_f16_pair(bytes), fp8_to_f16_pair(bytes >> 16)}; }
template <bool SECOND>
u32 scale_bf16_pair(u32 pair, u32 factors) {
  const float factor = from_bf16(factors >> 16 * SECOND);
  return to_bf16_pair(from_bf16(pair) * factor, from_bf16(pair >> 16) * factor);
}

inline u32 fma_bf16_pair(u32 a, u32 b, u32 c) {
  const auto half = [&](int at) { return from_bf16(a >> at) * from_bf16(b >> at) + from_bf16(c >> at); };
  return to_bf16_pair(half(0), half(16));
}
inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u8 byte = (u64(high) << 32 | low) >> 8 * (selector & 7);
    result |= u32(selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline uint4 load_matrices(const void* row) {
  const auto rows = cpu::exchange(static_cast<const u32*>(row));
  const auto pair = [&](int matrix) { return rows(8 * matrix + threadIdx.x % 32 / 4)[threadIdx.x % 4]; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline u32 transpose_8x8(u32 pair) {
  const auto lanes = cpu::exchange(pair);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto element = [&](int r, int c) { return u32(u16(lanes(r * 4 + c / 2) >> c % 2 * 16)); };
  return element(column, row) | element(column + 1, row) << 16;
}

inline uint4 load_matrices_transposed(const void* row) {
  const uint4 plain = load_matrices(row);
  return {transpose_8x8(plain.x), transpose_8x8(plain.y), transpose_8x8(plain.z), transpose_8x8(plain.w)};
}

// Adds a(row of the warp's 16, k) * b(column, k) to each sum that this lane holds.
template <int COUNT, typename A, typename B>
void multiply(float (&d)[COUNT], int depth, bool accumulate, A a, B b) {
  for (int i = 0; i < COUNT; ++i) {
    const int row = threadIdx.x % 32 / 4 + i % 4 / 2 * 8, column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (!accumulate) d[i] = 0;
    for (int k = 0; k < depth; ++k) d[i] += a(row, k) * b(column, k);
  }
}

// Registers 0 to 3 are an A fragment, and 4 and 5 a B fragment.
template <float (*WIDEN)(u16)>
struct Fragments {
  decltype(cpu::exchange(std::array<u32, 6>())) lanes;

  Fragments(const u32 (&a)[4], u32 b0 = 0, u32 b1 = 0)
      : lanes(cpu::exchange(std::array{a[0], a[1], a[2], a[3], b0, b1})) {}
  float at(int quad, int index, int k) const {
    return WIDEN(lanes(quad * 4 + k % 8 / 2)[index] >> k % 2 * 16);
  }
  auto a() const {
    return [this](int row, int k) { return at(row % 8, row / 8 + k / 8 * 2, k); };
  }
  auto b() const {
    return [this](int column, int k) { return at(column, 4 + k / 8, k); };
  }
};

inline void mma_bf16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments<from_bf16> fragments(a, b0, b1);
  multiply(d, 16, true, fragments.a(), fragments.b());
}

inline void mma_f16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments<from_f16> fragments(a, b0, b1);
  multiply(d, 16, true, fragments.a(), fragments.b());
}

// Reads a tile through its descriptor: one with the 128-byte swizzle, or 16-bit core matrices with none.
template <int BYTES, bool TRANSPOSED = false, float (*WIDEN)(u16) = from_bf16>
auto tile(u64 descriptor, int first_row = 0) {
  const u32 start = (descriptor & 0x3FFF) * 16, leading = (descriptor >> 16 & 0x3FFF) * 16,
            stride = (descriptor >> 32 & 0x3FFF) * 16;
  return [=](int row, int k) {
    row += first_row;
    if (descriptor >> 62 == 0) {
      const u8* core = shared_memory() + start + row / 8 * stride + k / 8 * leading;
      return WIDEN(reinterpret_cast<const u16*>(core)[TRANSPOSED ? k % 8 * 8 + row % 8 : row % 8 * 8 + k % 8]);
    }
    const u32 plain = start + (TRANSPOSED ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                          : row / 8 * stride + row % 8 * 128 + k * BYTES);
    const u8* element = shared_memory() + (plain ^ (plain >> 7 & 7) << 4);
    return BYTES == 1 ? from_fp8(*element) : WIDEN(*reinterpret_cast<const u16*>(element));
  };
}

template <int COUNT>
void wgmma_fp8(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  multiply(d, 32, accumulate, tile<1>(a, threadIdx.x / 32 % 4 * 16), tile<1>(b));
}

template <int COUNT>
void wgmma_e5m2(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  const auto lanes = cpu::exchange(std::array{a[0], a[1], a[2], a[3]});
  const auto element = [&](int row, int k) {
    return from_f16(lanes(row % 8 * 4 + k % 16 / 4)[row / 8 + k / 16 * 2] >> k % 4 * 8 << 8);
  };
  multiply(d, 32, accumulate, element, tile<1>(b));
}

template <int COUNT>
void wgmma_fp8(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  const auto lanes = cpu::exchange(std::array{a[0], a[1], a[2], a[3]});
  const auto element = [&](int row, int k) {
    return from_fp8(lanes(row % 8 * 4 + k % 16 / 4)[row / 8 + k / 16 * 2] >> k % 4 * 8);
  };
  multiply(d, 32, accumulate, element, tile<1>(b));
}

template <int COUNT>
void wgmma_bf16(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  multiply(d, 16, accumulate, tile<2>(a, threadIdx.x / 32 % 4 * 16), tile<2>(b));
}

template <bool B_TRANSPOSED = false, int COUNT>
void wgmma_bf16(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  multiply(d, 16, accumulate, Fragments<from_bf16>(a).a(), tile<2, B_TRANSPOSED>(b));
}

template <int COUNT>
void wgmma_f16(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  multiply(d, 16, accumulate, tile<2, false, from_f16>(a, threadIdx.x / 32 % 4 * 16),
           tile<2, false, from_f16>(b));
}

template <bool B_TRANSPOSED = false, int COUNT>
void wgmma_f16(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  multiply(d, 16, accumulate, Fragments<from_f16>(a).a(), tile<2, B_TRANSPOSED, from_f16>(b));
}
