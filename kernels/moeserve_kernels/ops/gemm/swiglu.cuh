// The gated GEMMs' epilogue. A positive LIMIT caps the gate from above, and `up` on both sides.
#pragma once
#include "runtime/cuda/common.cuh"

DEVICE float swiglu(float gate, float up) {
  if (LIMIT > 0) gate = fminf(gate, LIMIT), up = fminf(fmaxf(up, -LIMIT), LIMIT);
  return __fdividef(gate, 1 + fast_exp2(gate * -1.44269504f)) * up;
}
