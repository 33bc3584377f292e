// PTX instructions, one function each. Some need Hopper. Only peer_instructions.cuh holds other PTX, so tests
// can put a CPU in the place of both.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#include "runtime/cuda/wgmma.cuh"

DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Waits for the previous kernel, then lets the next one start. Earlier code may read what is two kernels old,
// not counting those that call `pdl_trigger`.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900  // older cards run kernels one after another
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// As `pdl_wait`, but the next kernel starts only when this one ends. An SM changes its split between L1 and
// shared memory only while it is empty, so this gives L1 back after a kernel that took nearly all of it.
DEVICE void pdl_wait_alone() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start before the previous one ends, and fetch its weights meanwhile.
DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers in shared memory

DEVICE void barrier_init(u64* barrier, int arrivals) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)),
      "r"(arrivals)
      : "memory");
}

DEVICE void barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void barrier_arrive_expecting(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// Arrives once this thread's `copy_16` and `copy_4` calls have landed.
DEVICE void barrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

DEVICE void barrier_wait(u64* barrier, int parity) {
  asm volatile(
      "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY;}" ::
          "r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// The hardware's numbered barriers

DEVICE void named_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE int warp_max(int x) {
  asm volatile("redux.sync.max.s32 %0, %0, 0xFFFFFFFF;" : "+r"(x));
  return x;
}

// Clusters of blocks

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Keeps a block's shared memory alive until no other block reads it.
DEVICE void cluster_leave() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Reads the same place in the shared memory of another block of the cluster.
DEVICE float4 read_from_block(int rank, const float* shared) {
  float4 v;
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(shared_address(shared)), "r"(rank)
      : "memory");
  return v;
}

// Writes to the same place in the shared memory of another CTA of the cluster.
DEVICE void write_to_cta(int rank, float* shared, float value) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; st.shared::cluster.f32 [a], %2;}" ::"r"(
                   shared_address(shared)),
               "r"(rank), "f"(value)
               : "memory");
}

// Copies

// Without `present` it writes zeros and reads nothing.
DEVICE void copy_16(void* shared, const void* global, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void copy_4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// Waits until this thread's `copy_16` and `copy_4` calls have landed.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// L2 drops what is read once before anything else, and so keeps the code and the tables that every layer
// uses.
DEVICE u64 cache_policy(bool read_once) {
#if __CUDA_ARCH__ == 900
  return read_once ? 0x12F0000000000000 : 0x1000000000000000;  // what `createpolicy` gives, as constants
#else
  u64 policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
#endif
}

DEVICE void copy_bulk(void* shared, const void* global, int bytes, u64* barrier, bool read_once) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy(read_once))
      : "memory");
}

// See tensor_map.py.
struct alignas(64) TensorMap {
  u8 opaque[128];
};

// Copies the box at this row and byte of a `TensorMap`.
DEVICE void copy_box(void* shared, const void* map, int row, int byte, u64* barrier, bool read_once = true) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::
          "r"(shared_address(shared)),
      "l"(map), "r"(byte), "r"(row), "r"(shared_address(barrier)), "l"(cache_policy(read_once))
      : "memory");
}

// Lets bulk stores see what this thread wrote to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_bulk(void* global, const void* shared, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Waits until this thread's bulk stores have read their shared memory.
DEVICE void await_bulk_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Single words that another CTA of the same launch writes or reads. They order nothing else.
DEVICE u32 load_relaxed(const u32* global) {
  u32 v;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(global) : "memory");
  return v;
}

DEVICE void store_relaxed(u32* global, u32 v) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(global), "r"(v) : "memory");
}

DEVICE uint4 load_relaxed(const uint4* global) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global)
               : "memory");
  return v;
}

// Whoever sees the flag by `flag_is_raised` also sees what this thread had written or seen.
DEVICE void raise_flag(u32* flag) {
  asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory");
}

DEVICE bool flag_is_raised(const u32* flag) {
  u32 v;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(flag) : "memory");
  return v;
}

// Whoever sees the count in `await_count` also sees what this thread had written or seen.
DEVICE void count_up(u32* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
}

DEVICE void await_count(const u32* count, u32 least) {
  u32 v;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(count) : "memory");
  } while (v < least);
}

// Into L2.
DEVICE void prefetch_bulk(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

DEVICE uint2 load_relaxed(const uint2* global) {
  uint2 v;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(global) : "memory");
  return v;
}

DEVICE void prefetch_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// For what is read once. These stay on their side of `pdl_wait`, whereas the assembler moves `ld.global.nc`
// and `__ldg` past it.
DEVICE uint4 stream_16(const void* global) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global), "l"(cache_policy(true)));
  return v;
}

DEVICE uint2 stream_8(const void* global) {
  uint2 v;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(global));
  return v;
}

DEVICE u32 stream_4(const void* global) {
  u32 v;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(global));
  return v;
}

// Tensor cores

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across the start or end of an asynchronous multiply.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// d[16, 8] += a[16, 16] @ b[8, 16].T within one warp.
DEVICE void mma_bf16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8x8 matrices of 16-bit values as fragments. Lane l points at row l % 8 of matrix l / 8.
DEVICE uint4 load_matrices(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row))
               : "memory");
  return v;
}

DEVICE uint4 load_matrices_transposed(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row))
               : "memory");
  return v;
}

// Transposes a warp's 8x8 matrix of 16-bit values.
DEVICE u32 transpose_8x8(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Number formats. A pair's first value is in the low bits.

DEVICE u32 to_bf16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// Saturates at FP16's largest value.
DEVICE u32 to_f16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE float2 from_f16_pair(u32 pair) {
  float2 wide;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(pair));
  return wide;
}

DEVICE u16 to_fp8_pair(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE u32 fp8_to_f16_pair(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// Both pairs of a word, which spares a shift.
DEVICE uint2 fp8_to_f16_pairs(u32 bytes) {
  uint2 wide;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(wide.x), "=r"(wide.y)
      : "r"(bytes));
  return wide;
}

// Multiplies a BF16 pair by the first or the second value of `factors`.
template <bool SECOND>
DEVICE u32 scale_bf16_pair(u32 pair, u32 factors) {
  u32 product;
  if constexpr (SECOND) {
    asm("{.reg .b16 a, b; .reg .b32 f; mov.b32 {a, b}, %2; mov.b32 f, {b, b}; mul.bf16x2 %0, %1, f;}"
        : "=r"(product)
        : "r"(pair), "r"(factors));
  } else {
    asm("{.reg .b16 a, b; .reg .b32 f; mov.b32 {a, b}, %2; mov.b32 f, {a, a}; mul.bf16x2 %0, %1, f;}"
        : "=r"(product)
        : "r"(pair), "r"(factors));
  }
  return product;
}

// a * b + c on BF16 pairs, rounded once.
DEVICE u32 fma_bf16_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Each hex digit of `selector` picks one of the eight bytes. With 8 added, it gives that byte's sign in all
// bits.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (bits & mask) | extra, in one instruction.
DEVICE u32 mask_or(u32 bits, u32 mask, u32 extra) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(extra));
  return result;
}

DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
