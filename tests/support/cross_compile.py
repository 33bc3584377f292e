"""Compiles kernels for a GPU that is not there: `python -m tests.support.cross_compile CAPABILITY CASE...`

A case is a module in tests/kernels/compile_cases whose `launch_all(target)` calls kernels on CPU tensors.
One JSON line is printed for each kernel.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeserve_kernels.core.target import Target
from moeserve_kernels.runtime.cuda.compiler import Binary
from moeserve_kernels.runtime.triton_launch import compile_only


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def pretend_target(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    return Target(torch.device("cpu"), capability=capability, num_sms=132)


def resources(kernel):
    in_cuda = isinstance(kernel, Binary)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.cubin if in_cuda else kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": kernel.name,
        "gluon": not in_cuda and kernel.src.fn.is_gluon(),
        "shared": kernel.shared_bytes if in_cuda else kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "serialized": in_cuda and "serialized" in kernel.log,
    }


if __name__ == "__main__":
    for capability in sys.argv[1].split(","):
        target = pretend_target(int(capability))
        for case in sys.argv[2:]:
            launch_all = importlib.import_module(f"tests.kernels.compile_cases.{case}").launch_all
            for kernel in compile_only(partial(launch_all, target)):
                where = {"case": case, "capability": target.capability, "limit": target.shared_memory}
                print(json.dumps(where | resources(kernel)), flush=True)
