"""Turns a source file and its constants into machine code, and keeps the result on disk."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton

from moeserve_files import write_atomic
from moeserve_kernels.runtime.cuda.wgmma import wgmma_header

PACKAGE = Path(__file__).parents[2]
OPTIONS = (b"--std=c++20", b"--ptxas-options=-v")


class CudaError(Exception):
    pass


@dataclass(frozen=True)
class Binary:
    name: str
    hash: str
    cubin: bytes
    shared_bytes: int
    log: str  # the assembler's report on registers and spills


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call into cuda-bindings, which returns its status first."""
    status, *values = result
    if status.value:
        raise CudaError(status.name)
    return values[0] if values else None


def capability_of(constants: Mapping[str, float]) -> int:
    return int(constants.get("CAPABILITY", 90))


def specialise(source: str, constants: Mapping[str, float]) -> str:
    """The text to compile: the constants, then the file. `source` is a path within this package."""
    literals = {name: f"{v!r}f" if isinstance(v, float) else str(v).lower() for name, v in constants.items()}
    declarations = "".join(f"constexpr auto {name} = {literal};\n" for name, literal in literals.items())
    return f'{declarations}#line 1 "{source}"\n{(PACKAGE / source).read_text()}'


@cache
def _headers() -> dict[str, str]:
    ours = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.cuh"))}
    return ours | {"runtime/cuda/wgmma.cuh": wgmma_header()}


def compile_binary(source: str, constants: Mapping[str, float]) -> Binary:
    from cuda.bindings import nvrtc

    text, capability = specialise(source, constants), capability_of(constants)
    options = (b"--gpu-architecture=sm_%d%s" % (capability, b"a" if capability == 90 else b""), *OPTIONS)
    key = hashlib.sha256(repr((text, _headers(), options, nvrtc.nvrtcVersion())).encode()).hexdigest()
    # Beside Triton's, so that one volume keeps all compiled kernels.
    stored = Path(triton.knobs.cache.dir, "moeserve", f"{key}.cubin")
    report = stored.with_suffix(".log")
    if not stored.exists():
        cubin, log = _run_nvrtc(nvrtc, source, text, options)
        write_atomic(report, log)
        write_atomic(stored, cubin)
    shared_bytes = int(constants["SHARED_BYTES"])
    return Binary(Path(source).stem, key, stored.read_bytes(), shared_bytes, report.read_text())


def _run_nvrtc(nvrtc: Any, source: str, text: str, options: tuple[bytes, ...]) -> tuple[bytes, bytes]:
    names, bodies = ([item.encode() for item in items] for items in (_headers(), _headers().values()))
    program = checked(
        nvrtc.nvrtcCreateProgram(text.encode(), Path(source).name.encode(), len(names), bodies, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(options))
        log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status.value:
            raise CudaError(log[:-1].decode())
        cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, log[:-1]
    finally:
        nvrtc.nvrtcDestroyProgram(program)
