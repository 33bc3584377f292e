"""The sigmoid gate of a shared expert that runs apart from the routed ones."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.moe.shared_gate.reference import SharedGate, SharedGateSpec
from moeserve_kernels.ops.moe.shared_gate.triton_gate import TritonSharedGate

__all__ = ["SHARED_GATE", "SharedGate", "SharedGateSpec"]


def _probe(gate: SharedGate, spec: SharedGateSpec) -> list[Tensor]:
    return [gate(*probe_rows(gate.target, 2, 16, len(spec.weight))).float()]


SHARED_GATE = Operation(
    "shared gate", (TritonSharedGate,), SharedGate, lambda spec: str(len(spec.weight)), _probe
)
