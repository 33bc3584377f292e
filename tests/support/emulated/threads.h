// Runs a CUDA kernel on one CPU thread: clusters of blocks in turn, and each of their threads as a coroutine.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __grid_constant__
#define __device__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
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

struct Block {
  alignas(1024) unsigned char shared[SHARED_BYTES];
  Meeting warp_meetings[32], named_meetings[16];
  unsigned char offers[2][THREADS][32];
  Thread threads[THREADS];
};

inline Block cluster[CLUSTER];
inline Meeting cluster_meeting;
inline jmp_buf scheduler;
inline std::function<void()> body;
inline bool progressed;

inline Block& block() { return cluster[blockIdx.x % CLUSTER]; }
inline Thread& thread() { return block().threads[threadIdx.x]; }

template <typename Condition>
void wait_until(Condition met) {
  while (!met()) {
    if (!_setjmp(thread().place)) _longjmp(scheduler, 1);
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
  static_assert(sizeof(T) <= sizeof(Block::offers[0][0]));
  Meeting& meeting = block().warp_meetings[threadIdx.x / 32];
  auto* lanes = block().offers[meeting.round % 2] + threadIdx.x / 32 * 32;
  std::memcpy(lanes[threadIdx.x % 32], &value, sizeof(T));
  meeting.attend(32);
  return [lanes](int lane) { return *reinterpret_cast<const T*>(lanes[lane]); };
}

inline void run_thread() {
  body();
  thread().finished = progressed = true;
  _longjmp(scheduler, 1);
}

inline void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread().stack, .ss_size = sizeof(Thread::stack)};
  makecontext(&context, run_thread, 0);
  thread().finished = false;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline void resume_thread() {
  if (!thread().finished && !_setjmp(scheduler)) _longjmp(thread().place, 1);
}

// False if the cluster deadlocks. To expose races, a test may name a warp that runs only when no other can.
inline bool run_cluster(unsigned first_block) {
  const char* named = std::getenv("EMULATED_SLOW_WARP");
  const int slow_warp = named ? std::atoi(named) : -1;
  const auto for_each_thread = [&](auto work) {
    for (blockIdx.x = first_block; blockIdx.x < first_block + CLUSTER; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) work();
    }
  };
  for (Block& block : cluster) {
    std::memset(block.shared, 0xFF, SHARED_BYTES);  // NaN in every format
    for (Meeting& meeting : block.named_meetings) meeting = {};
  }
  for_each_thread(start_thread);
  do {
    progressed = false;
    for_each_thread([&] {
      if (int(threadIdx.x / 32) != slow_warp) resume_thread();
    });
    if (!progressed) for_each_thread(resume_thread);
  } while (progressed);
  bool finished = true;
  for_each_thread([&] { finished &= thread().finished; });
  return finished;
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
    for (unsigned first_block = 0; first_block < grid.x; first_block += CLUSTER) {
      if (!run_cluster(first_block)) return false;
    }
  }
  return true;
}

}  // namespace cpu

inline void __syncthreads() { cpu::block().named_meetings[0].attend(THREADS); }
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

inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline unsigned atomicInc(unsigned* word, unsigned last) {
  const unsigned old = *word;
  return *word = old >= last ? 0 : old + 1, old;
}
inline int atomicAdd(int* word, int x) { return (*word += x) - x; }
inline unsigned atomicAdd(unsigned* word, unsigned x) { return (*word += x) - x; }
inline unsigned atomicCAS(unsigned* word, unsigned expected, unsigned x) {
  return *word == expected ? std::exchange(*word, x) : *word;
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <typename T>
T __ldg(const T* pointer) {
  return *pointer;
}
