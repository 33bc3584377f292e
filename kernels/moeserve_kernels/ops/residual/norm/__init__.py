"""RMSNorm, fused with the residual sum before it and the quantisation after it."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen, plain
from moeserve_kernels.ops.residual.norm.reference import Norm, NormSpec, PendingNorm
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm

__all__ = ["NORM", "Norm", "NormSpec", "PendingNorm"]


def _describe(spec: NormSpec) -> str:
    return f"{len(spec.weight)}" + (f" to {spec.output_format}" if spec.output_format else "")


def _probe(norm: Norm, spec: NormSpec) -> list[Tensor]:
    update, residual = probe_rows(norm.target, 2, 16, len(spec.weight))
    alone, added = norm(update), norm.after_adding(update, residual, 0.5)
    return [as_seen(alone), as_seen(added), plain(added).float(), residual.float()]


NORM = Operation("norm", (TritonNorm,), Norm, _describe, _probe)
