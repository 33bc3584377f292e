// Peers are other processes, or other windows in this one. A CPU orders more than a GPU, so it shows no race.
#pragma once
#include <sched.h>

#include <chrono>

#include "runtime/cuda/instructions.cuh"

template <typename T>
void store_system(T* at, T v) {
  *at = v;
}
template <typename T>
T load_system(const T* at) {
  return *at;
}
inline void store_release(u64* at, u64 v) { __atomic_store_n(at, v, __ATOMIC_RELEASE); }
inline u64 load_acquire(const u64* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }

inline u32 warp_sum(u32 x) {
  const auto lanes = cpu::exchange(x);
  u32 sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += lanes(lane);
  return sum;
}

// Only a thread that waits for a peer asks, so the other threads and processes get their turn here.
inline i64 nanoseconds() {
  cpu::progressed = true;
  bool resumed = false;
  cpu::wait_until([&] { return !(resumed ^= true); });
  if (threadIdx.x == 0) sched_yield();
  return std::chrono::steady_clock::now().time_since_epoch().count();
}
