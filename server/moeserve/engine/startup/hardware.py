"""What kernels are built for, and which ones were chosen."""

import logging
import os
import shutil
import sysconfig
import zlib
from dataclasses import replace
from pathlib import Path

import torch

from moeserve.config import Settings
from moeserve.engine.startup.memory import host_available
from moeserve.errors import StartupError
from moeserve.parallel.group import Group
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.dispatch import PERMUTE
from moeserve_kernels.runtime.cpu import best_dtype

logger = logging.getLogger(__name__)


def choose_target(settings: Settings, folder: Path, device: torch.device) -> Target:
    if device.type == "cuda":
        check_toolchain()
    name = settings.model.dtype
    native = torch.bfloat16 if device.type == "cuda" else best_dtype()
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return replace(
        Target.detect(device, native if name == "auto" else getattr(torch, name)),
        quantize_activations=settings.model.activation_quantization != "none",
        deterministic=settings.runner.deterministic,
        portable=settings.runner.kernel_backend == "portable",
        widen_weights=4 * stored < host_available(),  # widened, they may take four times their size
    )


def forced_kernels(settings: Settings) -> dict[str, str]:
    attention = ("attention", "mla", "sparse mla", "block attention")
    return dict.fromkeys(attention, settings.runner.attention_backend) | {
        "experts": settings.runner.moe_backend
    }


def check_toolchain() -> None:
    """Triton builds a small C module to launch each kernel."""
    missing = []
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        missing.append("a C compiler")
    # Debian's default scheme points into /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        missing.append("Python's headers")
    if missing:
        raise StartupError(
            f"Triton needs {' and '.join(missing)} to run on a GPU: on Debian or Ubuntu, "
            "`apt install gcc python3-dev`."
        )


def check_rows_agree(selector: Selector, ranks: Group) -> None:
    """Each node chooses its formats for its own hardware, and a collective does not compare them."""
    packets = [choice.shape for choice in selector.choices.values() if choice.operation == PERMUTE.name]
    own = zlib.crc32(f"{selector.target.dtype} {packets}".encode())
    if unlike := (ranks.all_gather(torch.tensor(own)) != own).nonzero().flatten().tolist():
        raise StartupError(
            f"Rank {unlike[0]} sends activations in another format than rank {ranks.rank}. On every node, "
            "pass --kernel-backend portable if their GPUs differ, or --dtype if their CPUs do."
        )


def kernel_table(selector: Selector) -> str:
    rows = [("operation", "shape", "layers", "kernel", "passed over")]
    for choice in selector.choices.values():
        reasons = "; ".join(f"{name}: {reason}" for name, reason in (choice.declined | choice.failed).items())
        rows.append((choice.operation, choice.shape, str(choice.layers), choice.kernel.name, reasons))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def warn_of_shortfalls(selector: Selector) -> None:
    if selector.target.deterministic and not (selector.target.is_gpu and selector.capturable):
        logger.warning(
            "Only the GPU kernels honour --deterministic: here logprobs may still vary with the batch."
        )
    for choice in selector.choices.values():
        for name, reason in choice.failed.items():
            logger.warning(
                "The %s kernel for %s (%s) failed its self-check, so %s runs instead: %s",
                name, choice.operation, choice.shape, choice.kernel.name, reason,
            )  # fmt: skip
