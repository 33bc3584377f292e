"""Turns a module's own tensors into a weight. Their names, types and shapes decide the format."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.checkpoint.cuts import Cut
from moeserve.checkpoint.finite import require_finite
from moeserve.checkpoint.headers import Stored
from moeserve.checkpoint.quantization import Quantization
from moeserve.checkpoint.reader import Reader
from moeserve.errors import StartupError
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight

HOST = torch.device("cpu")
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
BYTES = (torch.uint8, torch.int8)

# What each tool calls a module's tensors.
VALUES = ("weight", "weight_packed")
SCALES = ("weight_scale_inv", "weight_scale", "scale", "scale_inv")  # all multiply, whatever the name says
GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
INPUT_SCALES = ("input_scale", "input_global_scale")
DIVISORS = ("weight_global_scale", "input_global_scale")
# Symmetric formats leave these at zero, and the config is checked to be symmetric.
ZERO_POINTS = ("weight_zero_point", "input_zero_point")
PARTS = (*VALUES, *SCALES, *GLOBAL_SCALES, *INPUT_SCALES, *ZERO_POINTS)


@dataclass(slots=True)
class Module:
    name: str
    parts: dict[str, Stored]

    def find(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self.parts), None)

    @property
    def values(self) -> Stored:
        if part := self.find(VALUES):
            return self.parts[part]
        raise StartupError(f"The checkpoint lacks the tensor {self.name}.weight.")

    def parts_in_use(self) -> list[Stored]:
        """Those that its format has a use for. Any other is left over, and stops the load."""
        names = [self.find(INPUT_SCALES)]
        if self.values.dtype not in FLOATS:
            names += [self.find(SCALES), *ZERO_POINTS]
        if self.values.dtype in BYTES:
            names.append(self.find(GLOBAL_SCALES))
        return [self.values, *(self.parts[name] for name in names if name in self.parts)]


@dataclass(frozen=True)
class WeightDecoder:
    """Reads the same cut of modules that share a format, such as a layer's experts, as one stacked weight."""

    reader: Reader
    quantization: Quantization
    target: Target

    def read(self, modules: Sequence[Module], cut: Cut) -> Weight:
        values = alike(modules, VALUES)
        if values[0].dtype in FLOATS:
            expect_shape(values[0], cut.whole)
            data = self._on_device(values, cut.rows, cut.columns)
            # The CPU's kernels choose their own type, and BF16 widens without loss.
            as_stored = data.is_cpu and data.dtype == torch.bfloat16
            return DenseWeight(data if as_stored else data.to(self.target.dtype))
        if values[0].dtype == FP8:
            return self._fp8(modules, values, cut)
        if values[0].dtype in BYTES:
            return self._fp4(modules, values, cut)
        raise StartupError(f"{values[0]} is in a format that is not supported: use BF16, FP8 or FP4 weights.")

    def _fp8(self, modules: Sequence[Module], values: list[Stored], cut: Cut) -> Fp8Weight:
        expect_shape(values[0], cut.whole)
        scales = alike(modules, SCALES)
        if block := self._block(scales[0], cut.whole):
            grid, block = self._block_scales(scales, block, cut, modules[0].name)
        else:
            grid, block = self._row_scales(scales, cut)[..., None], (1, len(cut.columns))
        data = self._on_device(values, cut.rows, cut.columns)
        return Fp8Weight(data, grid.to(data.device, non_blocking=True), block, self.quantization.power_of_two)

    def _block(self, scales: Stored, shape: tuple[int, int]) -> tuple[int, int] | None:
        """The block size that the scales fit; None for one scale in all or one for each output."""
        blocks = self.quantization.fp8_blocks or [(128, 128)]
        for block in blocks:
            rows, columns = _grid(shape, block)
            squeezed = scales.numel == rows * columns == 1 and self.quantization.fp8_blocks
            if squeezed or scales.shape in ((rows, columns), (rows, 1, columns, 1)):
                return block
        if scales.shape in ((), (1,), (shape[0],), (shape[0], 1)):
            return None
        if scales.numel == 1 and not self.quantization.fp8_blocks:
            return None
        raise StartupError(f"{scales} should have the shape {list(_grid(shape, blocks[0]))}.")

    def _block_scales(
        self, scales: list[Stored], block: tuple[int, int], cut: Cut, name: str
    ) -> tuple[Tensor, tuple[int, int]]:
        if len(scales[0].shape) != 2:
            scales = [one.reshaped(*_grid(cut.whole, block)) for one in scales]
        first, inside = divmod(cut.rows.start, block[0])
        rows = range(first, -(-cut.rows.stop // block[0]))
        grid = self._multipliers(scales, rows, cut.column_groups(block[1], name))
        if not inside:
            return grid, block
        by_row = grid.repeat_interleave(block[0], dim=1)[:, inside : inside + len(cut.rows)]
        return by_row.contiguous(), (1, block[1])

    def _row_scales(self, scales: list[Stored], cut: Cut, divisors: bool = False) -> Tensor:
        """[modules, rows], from scales that each cover an equal run of rows: all, half, or one."""
        count = scales[0].numel
        if not count or cut.whole[0] % count:
            raise StartupError(
                f"{scales[0]} should hold one scale, or one for each of {cut.whole[0]} outputs."
            )
        runs = self._multipliers([one.reshaped(1, count) for one in scales], range(1), range(count), divisors)
        return runs[:, 0, torch.arange(cut.rows.start, cut.rows.stop) // (cut.whole[0] // count)]

    def _multipliers(
        self, scales: list[Stored], rows: range, columns: range, divisors: bool = False
    ) -> Tensor:
        """Scales in float32 on the host, where checking them does not wait for the GPU."""
        if self.target.device.type == "meta":
            return torch.ones(len(scales), len(rows), len(columns))
        raw = self.reader.stack(scales, rows, columns, HOST)
        grid = torch.exp2(raw.view(torch.uint8).float() - 127) if raw.dtype in BYTES else raw.float()
        grid = grid.reciprocal() if divisors else grid
        require_finite(grid, scales)
        return grid

    def _fp4(self, modules: Sequence[Module], values: list[Stored], cut: Cut) -> Fp4Weight:
        outputs, inputs = cut.whole
        expect_shape(values[0], (outputs, inputs // 2))
        scales = alike(modules, SCALES)
        group = 16 if scales[0].dtype == FP8 else 32
        if group == 32 and scales[0].dtype not in BYTES:
            raise StartupError(f"{scales[0]} should hold E4M3 scales for NVFP4, or E8M0 ones for MXFP4.")
        expect_shape(scales[0], (outputs, -(-inputs // group)))
        grid = self._on_device(scales, cut.rows, cut.column_groups(group, modules[0].name), group == 32)
        pairs = range(cut.columns.start // 2, cut.columns.stop // 2)
        packed = self._on_device(values, cut.rows, pairs).view(torch.uint8)
        if group == 32 and not modules[0].find(GLOBAL_SCALES):
            ones, fp8_inputs = torch.ones(grid.shape[:2], device=grid.device), self.quantization.fp8_for_mxfp4
            return Fp4Weight(packed, grid.view(torch.uint8), ones, power_of_two_inputs=fp8_inputs)
        divisors = modules[0].find(GLOBAL_SCALES) in DIVISORS
        row_scales = self._row_scales(alike(modules, GLOBAL_SCALES), cut, divisors)
        return Fp4Weight(packed, grid, row_scales.to(grid.device, non_blocking=True))

    def input_scale(self, modules: Sequence[Module]) -> float | None:
        """The static scale for FP4 inputs that suits all the modules. Uncalibrated experts have no say."""
        part = modules[0].find(INPUT_SCALES)
        if part is None:
            return None
        if self.target.device.type == "meta":
            return 1.0
        stored = [module.parts[part] for module in modules if part in module.parts]
        shape, dtype = (1, stored[0].numel), stored[0].dtype
        stored = [one.reshaped(*shape) for one in stored if one.numel == shape[1] and one.dtype == dtype]
        scales = self.reader.stack(stored, range(1), range(shape[1]), HOST).float()
        scales = scales.reciprocal() if part in DIVISORS else scales
        calibrated = scales[scales.isfinite() & (scales > 0)]
        return float(calibrated.max()) if len(calibrated) else None

    def _on_device(
        self, matrices: list[Stored], rows: range, columns: range, exponents: bool = False
    ) -> Tensor:
        data = self.reader.stack(matrices, rows, columns, self.target.device)
        require_finite(data, matrices, exponents)
        return data


def alike(modules: Sequence[Module], names: Sequence[str], shapes: bool = True) -> list[Stored]:
    """The same part of every module, checked to have one type and, with `shapes`, one shape."""
    part = modules[0].find(names)
    if lacking := next((module for module in modules if part not in module.parts), None):
        wanted = " or ".join(f"{lacking.name}.{name}" for name in ([part] if part else names[:2]))
        raise StartupError(f"The checkpoint lacks the tensor {wanted}.")
    first, *rest = found = [module.parts[str(part)] for module in modules]
    if odd := next(
        (one for one in rest if one.dtype != first.dtype or (shapes and one.shape != first.shape)), None
    ):
        raise StartupError(
            f"{odd} differs from {first}, but a layer's experts, or a table's shards, must share one format."
        )
    return found


def expect_shape(stored: Stored, shape: tuple[int, int]) -> None:
    if stored.shape != shape:
        raise StartupError(f"{stored} should have the shape {list(shape)} according to the config.")


def _grid(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])
