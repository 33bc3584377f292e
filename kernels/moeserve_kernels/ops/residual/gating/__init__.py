"""A sigmoid gate on attention's output or a shared expert's, fused with the quantisation after it."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.residual.gating.reference import Gating, GatingSpec
from moeserve_kernels.ops.residual.gating.triton_gating import TritonGating

__all__ = ["GATING", "Gating", "GatingSpec"]


def _describe(spec: GatingSpec) -> str:
    shape = f"{spec.channels} by {'channel' if spec.weight is None else 'row'}"
    return shape + (f" to {spec.output_format}" if spec.output_format else "")


def _probe(gating: Gating, spec: GatingSpec) -> list[Tensor]:
    return [as_seen(gating(*probe_rows(gating.target, 2, 16, spec.channels)))]


GATING = Operation("gating", (TritonGating,), Gating, _describe, _probe)
