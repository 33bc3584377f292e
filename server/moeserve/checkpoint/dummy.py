"""The weight source that needs only a config: random weights, in the formats that the config declares."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from moeserve.checkpoint.catalog import Aliases, renamer
from moeserve.checkpoint.cuts import Cut
from moeserve.checkpoint.quantization import Quantization
from moeserve.checkpoint.quantizing import FP4_GROUPS, quantized_stack
from moeserve.checkpoint.source import ALL
from moeserve.checkpoint.tables import random_table
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import Fp4Weight, Weight
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable

# Suits inputs that peak at about 20, since the largest NVFP4 value is 6 * 448 times this.
INPUT_SCALE = 2.0**-7


class DummyWeights:
    """A tensor depends only on its name and the seed, so every parallel layout holds the same model."""

    tokenizer_file: Path | None = None

    def __init__(
        self, quantization: Quantization, target: Target, aliases: Aliases = (), seed: int = 0
    ) -> None:
        self._scheme_of = quantization.schemes(renamer(aliases))
        self._cuts_matter = not quantization.while_loading
        self._fp8_for_mxfp4 = quantization.fp8_for_mxfp4
        self._target = target
        self._seed = seed

    def has(self, name: str) -> bool:
        """It makes whatever it is asked for, so the config decides what a model has."""
        return True

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype, rows: slice = ALL) -> Tensor:
        kept = (len(range(shape[0])[rows]), *shape[1:]) if shape else ()
        device = self._target.device
        if device.type == "meta":
            return torch.empty(kept, dtype=dtype, device=device)
        if not dtype.is_floating_point:  # small and distinct within a row, as indices must be
            return torch.arange(kept[-1], dtype=dtype, device=device).expand(kept).contiguous()
        values = self._random(name, shape)
        if len(shape) < 2:  # norm weights lie around 1, and biases around 0
            values = values * 0.1 + name.endswith("weight")
        return (values[rows] if shape else values).to(dtype, copy=kept != tuple(shape))

    def linear(self, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL) -> Weight:
        return self._stack([name], Cut.of(shape, rows, columns))[0]

    def experts(
        self, name: str, count: int, shape: tuple[int, int], experts: Sequence[int], rows: slice = ALL
    ) -> tuple[Weight, Weight, Weight]:
        def stack(projection: str, cut: Cut) -> Weight:
            return self._stack([f"{name}.{expert}.{projection}" for expert in experts], cut)

        widening, narrowing = Cut.of(shape, rows, ALL), Cut.of((shape[1], shape[0]), ALL, rows)
        return stack("gate_proj", widening), stack("up_proj", widening), stack("down_proj", narrowing)

    def host_table(self, name: str, shape: tuple[int, int]) -> HostTable:
        preview = self._target.device.type == "meta"
        return random_table(shape, self._scheme_of(name), self._generator(name, "cpu"), preview)

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def skip(self, pattern: str) -> None:
        """There are no files to account for."""

    def _stack(self, names: list[str], cut: Cut) -> Weight:
        scheme = self._scheme_of(names[0])
        if self._cuts_matter:  # refuse the layouts that the real files would
            cut.column_groups(scheme.block[1] if scheme.block else FP4_GROUPS.get(scheme.kind, 1), names[0])
        share = slice(cut.rows.start, cut.rows.stop), slice(cut.columns.start, cut.columns.stop)

        def dense(run: slice) -> Tensor:
            return torch.stack([self._random(name, cut.whole)[share] for name in names[run]])

        weight = quantized_stack(dense, (len(names), *cut.shape), scheme, self._target)
        if isinstance(weight, Fp4Weight) and scheme.calibrated:
            return replace(weight, input_scale=INPUT_SCALE)
        if isinstance(weight, Fp4Weight) and scheme.kind == "mxfp4":
            return replace(weight, power_of_two_inputs=self._fp8_for_mxfp4)
        return weight

    def _random(self, name: str, shape: Sequence[int]) -> Tensor:
        """Uniform values that keep a GEMM's outputs about as large as its inputs."""
        values, bound = (
            torch.empty(tuple(shape), device=self._target.device),
            math.sqrt(3 / math.prod(shape[1:])),
        )
        return values.uniform_(-bound, bound, generator=self._generator(name, values.device))

    def _generator(self, name: str, device: torch.device | str) -> torch.Generator:
        return torch.Generator(device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
