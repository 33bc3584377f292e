"""Routed experts on the CPU: a few GEMMs for each expert, and all else for many experts at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, as_seen, in_format, plain
from moeserve_kernels.formats.weights import DenseWeight, Weight
from moeserve_kernels.ops.gemm.cpu import activate
from moeserve_kernels.ops.gemm.reference import input_format
from moeserve_kernels.ops.moe.experts.reference import Experts, ExpertsSpec, Shared
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.runtime.cpu import CpuKernel, Matmul, prepare_matmul, stays_bfloat16, widening_refusal
from moeserve_kernels.runtime.onednn import PackedWeight, on_padded_rows

# Experts are taken together until they have this many rows: few calls, and activations that stay in cache.
ROWS_AT_ONCE = 96


class _SortingExperts(CpuKernel[ExpertsSpec], Experts, ABC):
    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._channels = spec.down.shape[1]
        if not spec.movable:
            del self.spec  # or the weights would be held twice

    @abstractmethod
    def _seen(self, rows: Activations) -> Tensor:
        """The rows as the GEMMs take them."""

    @abstractmethod
    def _each(self, experts: Sequence[int], x: Tensor) -> Tensor:
        """Each expert's float32 output for the one row."""

    @abstractmethod
    def _in_turn(self, counts: dict[int, int], x: Tensor) -> Tensor:
        """Float32 outputs for rows of which each expert, in turn, takes its count."""

    def __call__(self, rows: Activations, routing: Routing, shared: Shared | None = None) -> Tensor:
        x = self._seen(rows)
        total = self._one_token(x, routing) if len(x) == 1 else self._sorted_by_expert(x, routing)
        return (total if shared is None else total.add_(shared())).to(self.target.dtype)

    def _one_token(self, x: Tensor, routing: Routing) -> Tensor:
        """Sorting, gathering and scattering would add a tenth to its time."""
        choices = [
            choice
            for choice in zip(*routing.experts.tolist(), *routing.weights.tolist(), strict=True)
            if choice[0] >= 0
        ]
        if not choices:
            return torch.zeros(1, self._channels)
        experts, weights = zip(*choices, strict=True)
        return torch.tensor([weights]) @ self._each(experts, x)

    def _sorted_by_expert(self, x: Tensor, routing: Routing) -> Tensor:
        experts, choices = routing.experts.flatten().sort(stable=True)
        tokens, weights = choices // routing.experts.shape[1], routing.weights.flatten()[choices, None]
        total = torch.zeros(len(x), self._channels)
        for run, counts in _runs(experts):
            outputs = self._in_turn(counts, x.index_select(0, tokens[run]))
            total.index_add_(0, tokens[run], outputs.mul_(weights[run]))
        return total


class CpuExperts(_SortingExperts):
    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        # Rounded to BF16 before the activation, gate and up would add more error than the self-check allows.
        self._gate_up = _prepare_each([spec.gate, spec.up], target, may_round=False)
        self._down = _prepare_each([spec.down], target, may_round=True)
        self._limit, self._hidden_format = spec.limit, input_format(spec.down, target)

    @classmethod
    def refusal(cls, spec: ExpertsSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or widening_refusal([spec.gate, spec.up, spec.down], target)

    def reload(self, expert: int) -> None:
        spec = self.spec
        self._gate_up[expert] = prepare_matmul([spec.gate[expert], spec.up[expert]], self.target, False)
        self._down[expert] = prepare_matmul([spec.down[expert]], self.target, True)

    def _seen(self, rows: Activations) -> Tensor:
        return as_seen(in_format(rows, self.input_format))

    def _each(self, experts: Sequence[int], x: Tensor) -> Tensor:
        hidden = activate(torch.cat([self._gate_up[e](x) for e in experts]), self._limit, self._hidden_format)
        return torch.cat([self._down[e](row) for e, row in zip(experts, hidden.split(1), strict=True)])

    def _in_turn(self, counts: dict[int, int], x: Tensor) -> Tensor:
        gate_up = _multiply(self._gate_up, counts, x)
        return _multiply(self._down, counts, activate(gate_up, self._limit, self._hidden_format))


class CpuBf16Experts(_SortingExperts):
    """With BF16 instructions. SwiGLU is fused into the GEMMs, so it sees their float32 sums."""

    name = "cpu-bf16"

    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._mlps = [
            _fused_mlp(spec.gate[expert], spec.up[expert], spec.down[expert])
            for expert in range(spec.gate.shape[0])
        ]

    @classmethod
    def refusal(cls, spec: ExpertsSpec, target: Target) -> str | None:
        if reason := super().refusal(spec, target):
            return reason
        if not stays_bfloat16([spec.gate, spec.up, spec.down], target):
            return "needs BF16 weights, activations and instructions"
        return None if spec.limit is None else "cannot clamp"

    def reload(self, expert: int) -> None:
        self._mlps[expert] = _fused_mlp(self.spec.gate[expert], self.spec.up[expert], self.spec.down[expert])

    def _seen(self, rows: Activations) -> Tensor:
        return plain(rows).bfloat16()

    def _each(self, experts: Sequence[int], x: Tensor) -> Tensor:
        return torch.cat([self._mlps[expert](x) for expert in experts]).float()

    def _in_turn(self, counts: dict[int, int], x: Tensor) -> Tensor:
        return _multiply(self._mlps, counts, x).float()


def _fused_mlp(*weights: Weight) -> Callable[[Tensor], Tensor]:
    gate, up, down = (PackedWeight(weight.values) for weight in weights if isinstance(weight, DenseWeight))
    return on_padded_rows(lambda x: down(up.times(x, gate(x, "swish"))))


def _prepare_each(stacks: Sequence[Weight], target: Target, may_round: bool) -> list[Matmul]:
    def prepare(expert: int) -> Matmul:
        return prepare_matmul([stack[expert] for stack in stacks], target, may_round)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing one weight uses only one core
        return list(pool.map(prepare, range(stacks[0].shape[0])))


def _runs(sorted_experts: Tensor) -> Iterator[tuple[slice, dict[int, int]]]:
    """Stretches of the sorted top-k ids, each with the number of rows of every expert in it."""
    start, *totals = torch.bincount(sorted_experts + 1, minlength=1).tolist()  # first, ids that go nowhere
    stop, counts = start, {}
    for expert, count in enumerate(totals):
        if count:
            counts[expert] = count
            stop += count
        if stop - start >= ROWS_AT_ONCE or expert == len(totals) - 1:
            yield slice(start, stop), counts
            start, counts = stop, {}


def _multiply(matmuls: Sequence[Matmul], counts: dict[int, int], x: Tensor) -> Tensor:
    parts = x.split_with_sizes(list(counts.values()))
    outputs = [matmuls[expert](part) for expert, part in zip(counts, parts, strict=True)]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
