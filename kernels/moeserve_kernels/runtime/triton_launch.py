"""Launches Triton kernels, or compiles them side by side ahead of their first use."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from moeserve_kernels.core.operation import Kernel, Spec
from moeserve_kernels.core.target import Target

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass
class Compilation:
    pool: ThreadPoolExecutor
    kernels: dict[object, Any] = field(default_factory=dict)  # each is compiled, or a future of that


# Set while launches are to be compiled instead of run.
compilation: ContextVar[Compilation | None] = ContextVar("compilation", default=None)


def triton_refusal(target: Target) -> str | None:
    if not target.is_gpu:
        return "needs a GPU"
    if target.capability < 89:
        return "needs compute capability 8.9 or later"
    return None if target.dtype == torch.bfloat16 else "needs bfloat16 activations"


class TritonKernel(Kernel[Spec]):
    name = "triton"
    capturable = True

    @classmethod
    def refusal(cls, spec: Spec, target: Target) -> str | None:
        return triton_refusal(target)


def launch(kernel: Any, grid: tuple[int, ...], target: Target, *args: Any, **options: Any) -> None:
    """Launch a kernel that takes a constexpr `PDL` and calls `pdl_wait(PDL)` before it reads them."""
    overlap = target.capability >= 90 and not INTERPRETED
    options.setdefault("enable_fp_fusion", True)  # Triton's own default is due to change
    if ahead := compilation.get():
        compiled = kernel.warmup(*args, grid=grid, PDL=overlap, launch_pdl=overlap, **options)
        ahead.kernels[compiled] = compiled
    elif all(grid):
        kernel[grid](*args, PDL=overlap, launch_pdl=overlap, **options)


def compile_only(work: Callable[[], object]) -> list[Any]:
    """Compile every kernel that `work` launches, on all cores, and run none of them.

    The outputs of those launches are never written, so `work` may not use them as indices.
    """
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        ahead = Compilation(pool)
        token = compilation.set(ahead)
        try:
            work()
        finally:
            compilation.reset(token)
    # Errors surface only here: raised while Triton's compile mode is closing, they would leave it open.
    return [kernel.result() if hasattr(kernel, "result") else kernel for kernel in ahead.kernels.values()]


def compile_ahead(work: Callable[[], object]) -> None:
    """As `compile_only`, and also build each kernel's launcher, which costs a run of the C compiler.

    This only saves time. Whatever fails here fails again, with its own error, when it is really launched.
    """
    with suppress(Exception), ThreadPoolExecutor(os.cpu_count()) as pool:
        for kernel in compile_only(work):
            if isinstance(kernel, triton.compiler.CompiledKernel):
                pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)
