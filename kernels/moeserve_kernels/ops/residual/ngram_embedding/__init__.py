"""N-gram tables: rows gathered from host memory, and their gate into a residual of several streams."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.attention.common.planner import count_differences
from moeserve_kernels.ops.residual.ngram_embedding.reference import (
    NgramGate,
    NgramGateSpec,
    NgramHash,
    NgramHashSpec,
    NgramLookup,
)
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable
from moeserve_kernels.ops.residual.ngram_embedding.triton_ngrams import (
    TritonNgramGate,
    TritonNgramHash,
    TritonNgramLookup,
)

__all__ = [
    "NGRAM_GATE",
    "NGRAM_HASH",
    "NGRAM_LOOKUP",
    "HostTable",
    "NgramGate",
    "NgramGateSpec",
    "NgramHashSpec",
    "NgramLookup",
]


def _describe_hash(spec: NgramHashSpec) -> str:
    return f"{spec.primes.shape[1]} heads, up to {len(spec.multipliers)} tokens"


def _probe_hash(hash: NgramHash, spec: NgramHashSpec) -> list[Tensor]:
    """Two texts with an end token in each, and tokens of every reach."""
    tokens = torch.arange(24, dtype=torch.int32, device=hash.target.device)
    history = (tokens * 7919 % (200_000 if spec.classes is None else len(spec.classes))).view(2, 12)
    history[:, 5] = spec.missing
    positions = tokens % 12
    rows = hash(history, tokens // 12, positions, torch.where(tokens > 19, tokens - 21, positions))
    return [rows]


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


NGRAM_HASH = Operation(
    "n-gram hash", (TritonNgramHash,), NgramHash, _describe_hash, _probe_hash, count_differences
)
NGRAM_LOOKUP = Operation("n-gram lookup", (TritonNgramLookup,), NgramLookup, _describe_table, _probe_lookup)
NGRAM_GATE = Operation(
    "n-gram gate",
    (TritonNgramGate,),
    NgramGate,
    lambda spec: "x".join(map(str, spec.weight.shape)),
    _probe_gate,
)
