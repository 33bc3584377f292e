"""N-gram tables: rows gathered from host memory, and their gate into a residual of several streams."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.residual.ngram_embedding.reference import NgramGate, NgramGateSpec, NgramLookup
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable
from moeserve_kernels.ops.residual.ngram_embedding.triton_ngrams import TritonNgramGate, TritonNgramLookup

__all__ = ["NGRAM_GATE", "NGRAM_LOOKUP", "HostTable", "NgramGate", "NgramGateSpec", "NgramLookup"]


def _describe_table(table: HostTable) -> str:
    return f"{table.rows}x{table.channels} {table.format} in host memory"


def _probe_lookup(lookup: NgramLookup, table: HostTable) -> list[Tensor]:
    rows = torch.arange(15, device=lookup.target.device) * (table.rows - 1) // 14
    return [lookup(rows.view(5, 3)).float()]


def _probe_gate(gate: NgramGate, spec: NgramGateSpec) -> list[Tensor]:
    count, channels = spec.weight.shape
    streams = probe_rows(gate.target, 5, count, channels)
    gate(streams, probe_rows(gate.target, 5, (count + 1) * channels, seed=1))
    return [streams.float()]


NGRAM_LOOKUP = Operation("n-gram lookup", (TritonNgramLookup,), NgramLookup, _describe_table, _probe_lookup)
NGRAM_GATE = Operation(
    "n-gram gate",
    (TritonNgramGate,),
    NgramGate,
    lambda spec: "x".join(map(str, spec.weight.shape)),
    _probe_gate,
)
