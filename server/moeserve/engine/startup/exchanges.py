"""Estimates the memory that a rank's exchanges take, beyond a lone rank's working memory."""

from dataclasses import dataclass
from typing import NamedTuple

from moeserve.config import Settings
from moeserve.engine.runner.graphs import MIXED_TOKENS
from moeserve.engine.startup.sizing import GPU_LIMITS
from moeserve.parallel.dispatch import EXPERT_ROWS_AT_ONCE
from moeserve.parallel.links import ALL_REDUCE_ROWS, dispatch_rows
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.moe.experts import Experts, ExpertsSpec
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import TokenLayout
from moeserve_kernels.ops.peer.window import MOST_RANKS
from moeserve_kernels.runtime.cuda.launch import hopper_refusal


class ExpertSizes(NamedTuple):
    top_k: int
    channels: int
    format: Fp8Format | None
    scratch_bytes: int  # for each row that they are given, whichever experts it names


@dataclass
class ExchangeSelector(Selector):
    """Also notes the sizes of the first experts that pass through it."""

    experts: ExpertSizes | None = None

    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        kernel = super().build(operation, spec)
        if isinstance(spec, ExpertsSpec) and isinstance(kernel, Experts) and not self.experts:
            *_, width, channels = spec.gate.shape
            scratch = spec.top_k * (2 * channels + width * (1 if kernel.input_format else 2))
            self.experts = ExpertSizes(spec.top_k, channels, kernel.input_format, scratch)
        return kernel

    def exchange_bytes(self, settings: Settings, tensor_size: int, expert_size: int) -> int:
        """The windows, NCCL's packets, and the experts' scratch memory for other ranks' tokens."""
        parallel, total = settings.parallel, 0
        by_peers = not (parallel.disable_custom_all_reduce or hopper_refusal(self.target))
        if by_peers and 1 < tensor_size <= MOST_RANKS:
            total += PeerAllReduce.window_bytes(tensor_size, ALL_REDUCE_ROWS)
        if not self.experts or expert_size <= tensor_size:
            return total
        step = settings.scheduler.max_num_batched_tokens or GPU_LIMITS[1]
        nodes = max(parallel.nnodes if expert_size == parallel.world_size else 1, expert_size // MOST_RANKS)
        ranks, sent = expert_size // nodes, -(-step // tensor_size)
        window = TokenLayout(ranks, dispatch_rows(ranks, nodes * sent), *self.experts[:3])
        # NCCL's packets and replies are each held as they leave and as they arrive.
        by_nccl = 2 * sent * (window.value_bytes + 2 * window.channels)
        if nodes > 1:
            total += nodes * by_nccl
        if by_peers and parallel.expert_dispatch == "auto" and ranks > 1:
            total += window.window_bytes
            in_graphs = min(window.rows, -(-MIXED_TOKENS[-1] // tensor_size)) if nodes == 1 else 0
            rows = ranks * (window.rows + in_graphs)  # graphs have a pool of their own
        else:
            total += expert_size * by_nccl
            rows = min(expert_size * sent, EXPERT_ROWS_AT_ONCE)
        return total + max(rows - step, 0) * self.experts.scratch_bytes
