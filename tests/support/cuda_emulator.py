"""Builds the CUDA kernels with the host's C++ compiler, against a CPU version of their instructions."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

from moeserve_kernels.runtime.cuda.compiler import PACKAGE, specialise
from moeserve_kernels.runtime.cuda.tensor_map import TensorMap

ENTRY = """
extern "C" __attribute__((visibility("default"))) bool run(unsigned x, unsigned y, const long long* words) {{
  return cpu::run_grid({name}, {{x, y}}, words);
}}
"""
FLAGS = "-std=c++20 -O2 -shared -fPIC -w -fno-strict-aliasing -fvisibility=hidden -U_FORTIFY_SOURCE".split()  # noqa: SIM905


def _described(tensor_map):
    matrix = tensor_map.matrix
    return (ctypes.c_int64 * 4)(
        matrix.data_ptr(), len(matrix), matrix.stride(0) * matrix.itemsize, tensor_map.box_rows
    )


class EmulatedKernel:
    """Stands in for `LoadedKernel`."""

    def __init__(self, source, constants, arguments):
        constants = {"CLUSTER": constants.get("SPLITS", 1)} | constants
        text = specialise(source, constants) + ENTRY.format(name=Path(source).stem)
        includes = [f"-I{Path(__file__).with_name('emulated')}", f"-I{PACKAGE}"]
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            command = ["g++", *FLAGS, *includes, "-x", "c++", "-", "-o", library.name]
            subprocess.run(command, input=text, text=True, check=True)
            self._run = ctypes.CDLL(library.name).run
        self._run.restype = ctypes.c_bool

    def launch(self, grid, words):
        maps = {i: _described(word) for i, word in enumerate(words) if isinstance(word, TensorMap)}
        words = [ctypes.addressof(maps[i]) if i in maps else word for i, word in enumerate(words)]
        assert self._run(*grid, (ctypes.c_int64 * len(words))(*words)), "the kernel deadlocked"
