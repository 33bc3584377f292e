// Runs a CUDA kernel on one CPU thread: blocks in turn, and each of a block's threads as a coroutine.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __launch_bounds__(...)
using std::max, std::min;

struct Index {
  unsigned x, y;
};
struct uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
inline Index threadIdx, blockIdx, gridDim;

namespace cpu {

struct Thread {
  jmp_buf place;
  bool finished;
  char stack[32768];
};

struct Meeting {
  int arrived, round;

  void arrive(int expected);
  void attend(int expected);
};

inline Thread threads[1024];
inline jmp_buf scheduler;
inline std::function<void()> body;
inline bool progressed;
inline Meeting warp_meetings[32], named_meetings[16];
inline unsigned char offers[2][1024][32];
alignas(1024) inline unsigned char shared[SHARED_BYTES];

template <typename Condition>
void wait_until(Condition met) {
  while (!met()) {
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
  }
  progressed = true;
}

inline void Meeting::arrive(int expected) {
  if (++arrived == expected) arrived = 0, ++round;
}

inline void Meeting::attend(int expected) {
  const int joined = round;
  arrive(expected);
  wait_until([&] { return round != joined; });
}

// Every lane of the warp offers a value, and gets a way to look at any lane's.
template <typename T>
auto exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof(offers[0][0]));
  Meeting& meeting = warp_meetings[threadIdx.x / 32];
  auto* lanes = offers[meeting.round % 2] + threadIdx.x / 32 * 32;
  std::memcpy(lanes[threadIdx.x % 32], &value, sizeof(T));
  meeting.attend(32);
  return [lanes](int lane) { return *reinterpret_cast<const T*>(lanes[lane]); };
}

inline void start_thread() {
  body();
  threads[threadIdx.x].finished = progressed = true;
  _longjmp(scheduler, 1);
}

// False if the block deadlocks.
inline bool run_block() {
  std::memset(shared, 0xFF, sizeof(shared));  // NaN in every format
  for (Meeting& meeting : named_meetings) meeting = {};
  for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
    Thread& thread = threads[threadIdx.x];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = thread.stack, .ss_size = sizeof(thread.stack)};
    makecontext(&context, start_thread, 0);
    thread.finished = false;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  do {
    progressed = false;
    for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
      if (!threads[threadIdx.x].finished && !_setjmp(scheduler)) _longjmp(threads[threadIdx.x].place, 1);
    }
  } while (progressed);
  return std::all_of(threads, threads + THREADS, [](Thread& thread) { return thread.finished; });
}

template <typename... Parameters>
bool run_grid(void (*kernel)(Parameters...), Index grid, const long long* words) {
  body = [=] {
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      kernel((Parameters)words[I]...);
    }(std::index_sequence_for<Parameters...>());
  };
  gridDim = grid;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      if (!run_block()) return false;
    }
  }
  return true;
}

}  // namespace cpu

inline void __syncthreads() { cpu::named_meetings[0].attend(THREADS); }
inline void __syncwarp() { cpu::exchange(0); }
template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return cpu::exchange(value)(lane);
}
template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return cpu::exchange(value)(threadIdx.x % 32 ^ mask);
}
template <typename T>
T __shfl_up_sync(unsigned, T value, int by) {
  return cpu::exchange(value)(max(int(threadIdx.x % 32) - by, 0));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = cpu::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes(lane)) << lane;
  return bits;
}

inline void __threadfence() {}
inline int atomicAdd(int* counter, int amount) { return (*counter += amount) - amount; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <typename T>
T __ldg(const T* pointer) {
  return *pointer;
}
template <typename T>
T __ldcg(const T* pointer) {
  return *pointer;
}
