"""The elementwise work of a residual of several gated streams: the sum and norm, and the merge."""

from torch import Tensor

from moeserve_kernels.gated_streams.reference import GatedStreams, GatedStreamsSpec, Update
from moeserve_kernels.gated_streams.triton_streams import TritonGatedStreams
from moeserve_kernels.operation import Operation, probe_rows
from moeserve_kernels.rows import as_seen

__all__ = ["GATED_STREAMS", "GatedStreams", "GatedStreamsSpec", "Update"]


def _describe(spec: GatedStreamsSpec) -> str:
    return "x".join(map(str, spec.weight.shape)) + (f" to {spec.output_format}" if spec.output_format else "")


def _probe(kernel: GatedStreams, spec: GatedStreamsSpec) -> list[Tensor]:
    count, channels = spec.weight.shape
    streams, other = probe_rows(kernel.target, 2, 4, count, channels)
    merged = kernel.merge(streams.flatten(1), other.flatten(1))
    alone = kernel.normalize(streams)
    added = kernel.normalize(streams, Update(other[:, 0].contiguous(), other[:, :, 1].contiguous()))
    return [as_seen(rows) for rows in (merged, alone, added, streams)]


GATED_STREAMS = Operation("gated streams", (TritonGatedStreams,), GatedStreams, _describe, _probe)
