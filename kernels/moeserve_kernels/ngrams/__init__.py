"""N-gram tables: rows gathered from host memory, and their gate into a residual of several streams."""

import torch
from torch import Tensor

from moeserve_kernels.ngrams.reference import Gate, GateSpec, Lookup
from moeserve_kernels.ngrams.table import HostTable
from moeserve_kernels.ngrams.triton_ngrams import TritonGate, TritonLookup
from moeserve_kernels.operation import Operation, probe_rows

__all__ = ["GATE", "LOOKUP", "Gate", "GateSpec", "HostTable", "Lookup"]


def _describe_table(table: HostTable) -> str:
    rows, channels = table.rows, table.values.shape[1]
    return f"{rows}x{channels} {str(table.values.dtype).removeprefix('torch.')} in host memory"


def _probe_lookup(lookup: Lookup, table: HostTable) -> list[Tensor]:
    rows = torch.arange(15, device=lookup.target.device) * (table.rows - 1) // 14
    return [lookup(rows.view(5, 3)).float()]


def _probe_gate(gate: Gate, spec: GateSpec) -> list[Tensor]:
    count, channels = spec.weight.shape
    streams = probe_rows(gate.target, 5, count, channels)
    gate(streams, probe_rows(gate.target, 5, (count + 1) * channels, seed=1))
    return [streams.float()]


LOOKUP = Operation("n-gram lookup", (TritonLookup,), Lookup, _describe_table, _probe_lookup)
GATE = Operation(
    "n-gram gate", (TritonGate,), Gate, lambda spec: "x".join(map(str, spec.weight.shape)), _probe_gate
)
