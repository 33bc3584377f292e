"""Routed experts on the CPU: two products for each expert, and all else for many experts at once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from moeserve_kernels.cpu import CpuKernel, Product, prepare_product, widening_refusal
from moeserve_kernels.gemm.cpu import activate
from moeserve_kernels.gemm.reference import input_format
from moeserve_kernels.moe.reference import Experts, ExpertsSpec, Shared
from moeserve_kernels.routing import Routing
from moeserve_kernels.rows import Rows, as_seen, in_format
from moeserve_kernels.target import Target
from moeserve_kernels.weights import Weight

# Experts are taken together until they have this many rows: few calls, and activations that stay in cache.
ROWS_AT_ONCE = 96


class CpuExperts(CpuKernel[ExpertsSpec], Experts):
    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        # Rounded to BF16 before the activation, gate and up would add more error than the self-check allows.
        self._gate_up = _prepare_each([spec.gate, spec.up], target, may_round=False)
        self._down = _prepare_each([spec.down], target, may_round=True)
        self._limit, self._hidden_format = spec.limit, input_format(spec.down, target)
        self._channels = spec.down.shape[1]
        del self.spec  # or the weights would be held twice

    @classmethod
    def refusal(cls, spec: ExpertsSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or widening_refusal([spec.gate, spec.up, spec.down], target)

    def __call__(self, rows: Rows, routing: Routing, shared: Shared | None = None) -> Tensor:
        x = as_seen(in_format(rows, self.input_format))
        total = self._one_token(x, routing) if len(x) == 1 else self._sorted_by_expert(x, routing)
        return (total if shared is None else total.add_(shared())).to(self.target.dtype)

    def _one_token(self, x: Tensor, routing: Routing) -> Tensor:
        """Sorting, gathering and scattering would add a tenth to its time."""
        picks = [
            pick
            for pick in zip(*routing.experts.tolist(), *routing.weights.tolist(), strict=True)
            if pick[0] >= 0
        ]
        if not picks:
            return torch.zeros(1, self._channels)
        experts, weights = zip(*picks, strict=True)
        hidden = activate(torch.cat([self._gate_up[e](x) for e in experts]), self._limit, self._hidden_format)
        outputs = [self._down[e](row) for e, row in zip(experts, hidden.split(1), strict=True)]
        return torch.tensor([weights]) @ torch.cat(outputs)

    def _sorted_by_expert(self, x: Tensor, routing: Routing) -> Tensor:
        experts, picks = routing.experts.flatten().sort(stable=True)
        tokens, weights = picks // routing.experts.shape[1], routing.weights.flatten()[picks, None]
        total = torch.zeros(len(x), self._channels)
        for run, counts in _runs(experts):
            gate_up = _multiply(self._gate_up, counts, x.index_select(0, tokens[run]))
            outputs = _multiply(self._down, counts, activate(gate_up, self._limit, self._hidden_format))
            total.index_add_(0, tokens[run], outputs.mul_(weights[run]))
        return total


def _prepare_each(stacks: Sequence[Weight], target: Target, may_round: bool) -> list[Product]:
    def prepare(expert: int) -> Product:
        return prepare_product([stack[expert] for stack in stacks], target, may_round)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing one weight uses only one core
        return list(pool.map(prepare, range(stacks[0].shape[0])))


def _runs(sorted_experts: Tensor) -> Iterator[tuple[slice, dict[int, int]]]:
    """Stretches of the sorted picks, each with the number of rows of every expert in it."""
    start, *totals = torch.bincount(sorted_experts + 1, minlength=1).tolist()  # first, picks that go nowhere
    stop, counts = start, {}
    for expert, count in enumerate(totals):
        if count:
            counts[expert] = count
            stop += count
        if stop - start >= ROWS_AT_ONCE or expert == len(totals) - 1:
            yield slice(start, stop), counts
            start, counts = stop, {}


def _multiply(products: Sequence[Product], counts: dict[int, int], x: Tensor) -> Tensor:
    parts = x.split_with_sizes(list(counts.values()))
    outputs = [products[expert](part) for expert, part in zip(counts, parts, strict=True)]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
