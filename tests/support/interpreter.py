"""Mends Triton's interpreter, whose own BF16 and FP8 casts and dots are silently wrong.

Arithmetic on BF16 tiles stays wrong, so kernels widen to float32 first.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def convert_float(data, source, target, rounding_mode):
    raw = torch.from_numpy(np.frombuffer(data.tobytes(), dtype=np.uint8).copy())
    values = raw.view(TORCH_TYPES[source]).float()
    if target == tl.float8e4nv:
        values = values.clamp(-448, 448)  # the GPU's conversion saturates
    converted = values.to(TORCH_TYPES[target]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def create_dot(builder, a, b, accumulator, input_precision, max_num_imprecise_acc):
    left, right = (convert_float(x.data, x.dtype.scalar, tl.float32, None).view(np.float32) for x in (a, b))
    return interpreter.TensorHandle(left @ right + accumulator.data, accumulator.dtype.scalar)


def mend():
    tl.constexpr.__rmod__ = lambda self, other: other % self.value  # constants are plain ints here
    interpreter._convert_float = convert_float
    interpreter.InterpreterBuilder.create_dot = create_dot
