"""Launches CUDA C++ kernels on torch's current stream."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.runtime.cuda.compiler import capability_of, checked, compile_binary
from moeserve_kernels.runtime.cuda.tensor_map import TensorMap
from moeserve_kernels.runtime.triton_launch import compilation, triton_refusal

Argument = Tensor | TensorMap | int | None

# Shared memory that the driver keeps for each CTA.
RESERVED_BYTES = 1024
SHARED_GRAIN = 128  # it is allotted in multiples of this


def cuda_refusal(target: Target) -> str | None:
    if target.device.type == "cuda" and not (find_spec("cuda") and find_spec("cuda.bindings")):
        return "needs the cuda-bindings package"
    return triton_refusal(target)


def hopper_refusal(target: Target) -> str | None:
    if target.is_gpu and not target.runs_hopper_kernels:
        return "is not portable" if target.portable else "needs Hopper"
    return cuda_refusal(target)


def shared_bytes_each(most: int, ctas: int) -> int:
    """What each of `ctas` CTAs on an SM may have, where a lone one may have `most`."""
    return (most + RESERVED_BYTES) // ctas - RESERVED_BYTES


class CudaKernel:
    """One specialisation of a source file, whose entry point has the file's name.

    Its CTA is THREADS wide and gets SHARED_BYTES. It must call `pdl_wait()`, as Triton kernels do.
    It is built for Hopper, or for the CAPABILITY that a portable kernel gives.
    """

    def __init__(self, source: str, /, **constants: float) -> None:
        self.source, self.constants = source, constants
        self._loaded: LoadedKernel | None = None

    def __call__(self, grid: tuple[int, int], *arguments: Argument) -> None:
        if ahead := compilation.get():
            if self not in ahead.kernels:
                ahead.kernels[self] = ahead.pool.submit(compile_binary, self.source, self.constants)
        elif all(grid):
            if self._loaded is None:
                self._loaded = LoadedKernel(self.source, self.constants, arguments)
            self._loaded.launch(grid, [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments])


# Layers of one shape share their kernels.
shared_kernel = cache(CudaKernel)


def float_bits(value: float) -> int:
    """Kernels take only integers. As a constant, each value of a float would need its own compile."""
    return int.from_bytes(struct.pack("<f", value), "little")


class LoadedKernel:
    def __init__(self, source: str, constants: dict[str, float], arguments: Sequence[Argument]) -> None:
        from cuda.bindings import driver

        binary = compile_binary(source, constants)
        self._driver, self._device = driver, torch.cuda.current_device()
        module = checked(driver.cuModuleLoadData(binary.cubin))
        self._function = checked(driver.cuModuleGetFunction(module, binary.name.encode()))
        shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, shared_limit, constants["SHARED_BYTES"]))
        if constants.get("LEAVES_ROOM"):  # for the next kernel, in what the driver would else give to L1
            carve_out = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            checked(driver.cuFuncSetAttribute(self._function, carve_out, 100))

        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ, config.gridDimZ = constants["THREADS"], 1, 1, 1
        config.sharedMemBytes, config.attrs = constants["SHARED_BYTES"], [overlap]
        config.numAttrs = int(capability_of(constants) >= 90)

        # Pointers and integers each fit one little-endian word.
        count = len(arguments)
        self._words = (ctypes.c_int64 * count)()
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._maps = [i for i, argument in enumerate(arguments) if isinstance(argument, TensorMap)]

    def launch(self, grid: tuple[int, int], words: list[Any]) -> None:
        config = self._config
        config.gridDimX, config.gridDimY = grid
        config.hStream = torch._C._cuda_getCurrentRawStream(self._device)
        for i in self._maps:
            self._pointers[i], words[i] = words[i].encoded.getPtr(), 0
        self._words[:] = words
        checked(self._driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._pointers), 0))
