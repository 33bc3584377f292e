"""The weight source that reads safetensors files."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from moeserve.checkpoint.catalog import Catalog, Ledger
from moeserve.checkpoint.cuts import Cut
from moeserve.checkpoint.experts import Projection, find_experts
from moeserve.checkpoint.finite import require_finite
from moeserve.checkpoint.formats import FLOATS, HOST, SCALES, Module, WeightDecoder
from moeserve.checkpoint.hub import Progress
from moeserve.checkpoint.quantization import DENSE, NVFP4, Quantization
from moeserve.checkpoint.quantizing import quantized_stack
from moeserve.checkpoint.reader import Reader
from moeserve.checkpoint.source import ALL
from moeserve.checkpoint.tables import mapped_table
from moeserve.errors import StartupError
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import Fp4Weight, Weight
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable

KEY_SCALES = ("k_scale", "k_proj.k_scale", "kv_a_proj_with_mqa.k_scale", "attn.k_scale", "kv_scale")
VALUE_SCALES = ("v_scale", "v_proj.v_scale", "kv_a_proj_with_mqa.v_scale", "attn.v_scale", "kv_scale")


class StoredWeights:
    def __init__(
        self, catalog: Catalog, quantization: Quantization, target: Target, progress: Progress | None = None
    ) -> None:
        self._catalog, self._target = catalog, target
        self.tokenizer_file: Path | None = catalog.folder / "tokenizer.json"
        self._ledger = Ledger(catalog, progress)
        self._reader = Reader()
        self._decoder = WeightDecoder(self._reader, quantization, target)
        self._declared, self._quantizes = quantization.schemes(catalog.rename), quantization.while_loading

    def has(self, name: str) -> bool:
        return name in self._catalog.tensors or (
            name.endswith(".weight") and f"{name}_packed" in self._catalog.tensors
        )

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype, rows: slice = ALL) -> Tensor:
        stored, module = self._catalog.tensors.get(name), self._catalog.module(name.removesuffix(".weight"))
        if len(shape) == 2 and dtype in FLOATS and module.find(SCALES) and module.values.dtype not in FLOATS:
            return self.linear(module.name, (shape[0], shape[1]), rows).dequantize().to(dtype)
        if stored is None:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        if stored.shape != tuple(shape) and not stored.numel == math.prod(shape) == 1:
            raise StartupError(f"{stored} should have the shape {list(shape)} according to the config.")
        if dtype in FLOATS and stored.dtype not in FLOATS:
            raise StartupError(f"{stored} should hold unquantised values, or have a scale beside it.")
        self._ledger.use([stored])
        length, width = shape[0] if shape else 1, math.prod(shape[1:])
        taken = range(length)[rows]
        data = self._reader.stack([stored.reshaped(length, width)], taken, range(width), self._target.device)
        require_finite(data, [stored])
        return data.view((len(taken), *shape[1:]) if shape else ()).to(dtype)

    def linear(self, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL) -> Weight:
        module = self._catalog.module(name)
        return self._stack([module], [0], Cut.of(shape, rows, columns))[0]

    def experts(
        self, name: str, count: int, shape: tuple[int, int], experts: Sequence[int], rows: slice = ALL
    ) -> tuple[Weight, Weight, Weight]:
        gate, up, down = find_experts(self._catalog, name, count, shape)
        share = range(shape[0])[rows]

        def widening(projection: Projection) -> Weight:
            taken = slice(projection.first_row + share.start, projection.first_row + share.stop)
            return self._stack(projection.modules, experts, Cut.of(projection.shape, taken, ALL))

        return widening(gate), widening(up), self._stack(down.modules, experts, Cut.of(down.shape, ALL, rows))

    def host_table(self, name: str, shape: tuple[int, int]) -> HostTable:
        module = self._catalog.module(name)
        numbered = (self._catalog.module(f"{name}.shard_{number}") for number in itertools.count())
        shards = list(itertools.takewhile(lambda shard: shard.parts, numbered)) or [module]
        self._ledger.use([stored for shard in shards for stored in shard.parts_in_use()])
        scale = None if shards[0].values.dtype in FLOATS else self._table_scale(module)
        return mapped_table(shards, shape, scale, self._target.device.type == "meta")

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return self._cache_scale(attention, KEY_SCALES), self._cache_scale(attention, VALUE_SCALES)

    def skip(self, pattern: str) -> None:
        self._ledger.skip(pattern)

    def finish(self) -> None:
        """Refuse a checkpoint with tensors that were neither read nor skipped."""
        self._ledger.settle()

    def close(self) -> None:
        self._reader.close()

    def _stack(self, modules: list[Module], chosen: Sequence[int], cut: Cut) -> Weight:
        """The chosen modules' weights. The others are some other rank's to read."""
        self._ledger.use([stored for module in modules for stored in module.parts_in_use()])
        mine = [modules[index] for index in chosen]
        scheme = self._declared(modules[0].name)
        if self._quantizes and scheme != DENSE and modules[0].values.dtype in FLOATS:
            return quantized_stack(
                lambda run: self._decoder.read(mine[run], cut).dequantize(),
                (len(mine), *cut.shape),
                scheme,
                self._target,
            )
        weight = self._decoder.read(mine, cut)
        if isinstance(weight, Fp4Weight) and scheme != NVFP4:  # which is declared to take unquantised inputs
            # Over all experts, so that every rank quantises a token alike.
            return replace(weight, input_scale=self._decoder.input_scale(modules))
        return weight

    def _table_scale(self, module: Module) -> float | None:
        """The one number that multiplies a whole table, if it has one."""
        stored = module.parts.get("weight_scale_2") or module.parts.get("weight_scale")
        if stored is None or stored.numel != 1 or stored.dtype not in FLOATS:
            return None
        self._ledger.use([stored])
        if self._target.device.type == "meta":
            return 1.0
        scale = float(self._reader.stack([stored.reshaped(1, 1)], range(1), range(1), HOST))
        if not 0 < scale < math.inf:
            raise StartupError(f"{stored} should be positive and finite, not {scale}.")
        return scale

    def _cache_scale(self, attention: str, names: Sequence[str]) -> float:
        found = (self._catalog.tensors.get(f"{attention}.{name}") for name in names)
        if (stored := next(filter(None, found), None)) is None or self._target.device.type == "meta":
            return 1.0
        flat = stored.reshaped(1, stored.numel)
        # Of one scale for each head, the largest clips nothing. An uncalibrated one is zero or less.
        scale = float(self._reader.stack([flat], range(1), range(flat.numel), HOST).float().max())
        return scale if 0 < scale < math.inf else 1.0
