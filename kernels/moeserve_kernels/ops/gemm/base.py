"""A weight laid out for one kernel, and the linear layers and MLPs that it can run."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from moeserve_kernels.core.buckets import BUCKETS, bucket
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations, Fp8Format, plain
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.gemm.reference import (
    GroupedLinear,
    GroupedLinearSpec,
    Linear,
    LinearSpec,
    Mlp,
    MlpSpec,
    grouped_input_format,
    input_format,
)
from moeserve_kernels.tuning.schema import gemm_name, table_key

T = TypeVar("T")


class GemmLoad(NamedTuple):
    """What a tile is chosen for. Tokens are rounded up to a bucket, so warm-up reaches every tile."""

    tokens: int
    rows: float  # of output: the tokens, or as many of their top-k ids as are expected to be local


class ExpertGroups(NamedTuple):
    """Which expert makes each output row. Row token * top_k + i belongs to that token's i-th expert."""

    experts: Tensor  # [tokens, top_k] int32, distinct within a token; -1 is no expert
    live_share: float = 1.0  # the mean share of top-k ids that name a local expert
    counts: Tensor | None = None  # [experts] int32
    members: Tensor | None = None  # [experts, tokens] int32: each expert's rows, the first `counts` valid


def load_of(tokens: int, groups: ExpertGroups | None) -> GemmLoad:
    if groups is None:
        return GemmLoad(bucket(tokens), bucket(tokens))
    tokens, top_k = groups.experts.shape
    return GemmLoad(bucket(tokens), bucket(tokens) * top_k * groups.live_share)


class Gemm(ABC, Generic[T]):
    """rows @ weight.T, or with `up` the SwiGLU of two GEMMs. Stacked weights need `ExpertGroups`.

    With `input_groups` it is block-diagonal, as `GroupedLinearSpec` describes.
    """

    name: ClassVar[str]
    group_multiple: ClassVar[int]  # of the outputs of an input group, so that no tile spans two

    def __init__(
        self,
        weight: Weight,
        target: Target,
        up: Weight | None = None,
        limit: float | None = None,
        input_groups: int = 1,
    ) -> None:
        self.target, self.limit, self.gated = target, limit, up is not None
        *stack, self.outputs, self.inputs = weight.shape
        self.experts = stack[0] if stack else 1
        self.input_groups = input_groups
        self.input_format = (input_format if input_groups == 1 else grouped_input_format)(weight, target)
        self.tiles: dict[GemmLoad, T] = {}
        self._stored_name = gemm_name(self.name, weight, self.gated)

    @classmethod
    @abstractmethod
    def refusal(cls, weight: Weight, target: Target) -> str | None: ...

    @abstractmethod
    def __call__(
        self, rows: Activations, groups: ExpertGroups | None = None, feeds: Fp8Format | None = None
    ) -> Activations:
        """The result is in the format `feeds` if the kernel can fuse that. Rows of no expert are garbage."""

    @abstractmethod
    def stored(self) -> list[Tensor]:
        """The weights as they are laid out. In each, one expert's part follows another's."""

    @abstractmethod
    def default_tile(self, load: GemmLoad) -> T:
        """The cost model's choice."""

    @abstractmethod
    def candidate_tiles(self, load: GemmLoad) -> list[T]:
        """What a tuner should try."""

    def allowed_tiles(self, load: GemmLoad) -> list[T]:
        """All that a table may name. The default is among them, since a tuner may keep it on one side."""
        return [*self.candidate_tiles(load), self.default_tile(load)]

    def tuning_key(self, load: GemmLoad) -> str:
        return table_key(self._stored_name, load.rows / load.tokens)

    def tile(self, load: GemmLoad) -> T:
        if load not in self.tiles:
            tuned = None
            if not self.target.deterministic:
                tuning, key = self.target.tuning, self.tuning_key(load)
                if self.experts > 1:  # the tuner leaves dense GEMMs alone
                    tuning.report_if_untuned(key)
                tuned = tuning.tile(key, load.tokens, self.allowed_tiles(load))
            self.tiles[load] = self.default_tile(load) if tuned is None else tuned
        return self.tiles[load]

    def needs_members(self, groups: ExpertGroups) -> bool:
        """Whether `ExpertGroups` must be sorted by expert."""
        return True

    def _buffer(self, tokens: int, groups: ExpertGroups | None, format: Fp8Format | None) -> ActivationBuffer:
        rows = groups.experts.numel() if groups else tokens
        return ActivationBuffer((rows, self.outputs), self.target.device, format, keep_plain=False)


def mlp_refusal(gemm: type[Gemm[Any]], spec: MlpSpec, target: Target) -> str | None:
    if spec.gate.format != spec.up.format:
        return "needs gate and up in one format"
    return gemm.refusal(spec.gate, target) or gemm.refusal(spec.down, target)


class GemmLinear(Linear):
    capturable = True
    largest_probe = BUCKETS[-1]
    gemm_class: ClassVar[type[Gemm[Any]]]

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        self.target = target
        self.gemm = self.gemm_class(spec.weight, target)
        self.input_format = self.gemm.input_format
        self.output_dtype = torch.float32 if spec.float32_output else target.dtype

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        return cls.gemm_class.refusal(spec.weight, target)

    def __call__(self, rows: Activations) -> Tensor:
        return plain(self.gemm(rows)).to(self.output_dtype)


class GemmGroupedLinear(GroupedLinear):
    capturable = True
    largest_probe = BUCKETS[-1]
    gemm_class: ClassVar[type[Gemm[Any]]]

    def __init__(self, spec: GroupedLinearSpec, target: Target) -> None:
        self.target, self._feeds = target, spec.output_format
        self.gemm = self.gemm_class(spec.weight, target, input_groups=spec.groups)
        self.input_format = self.gemm.input_format

    @classmethod
    def refusal(cls, spec: GroupedLinearSpec, target: Target) -> str | None:
        if reason := cls.gemm_class.refusal(spec.weight, target):
            return reason
        multiple = cls.gemm_class.group_multiple
        uneven = spec.weight.shape[0] % (spec.groups * multiple)
        return f"needs each group's outputs in multiples of {multiple}" if uneven else None

    def __call__(self, rows: Activations) -> Activations:
        return self.gemm(rows, feeds=self._feeds)


class GemmMlp(Mlp):
    capturable = True
    largest_probe = BUCKETS[-1]
    gemm_class: ClassVar[type[Gemm[Any]]]

    def __init__(self, spec: MlpSpec, target: Target) -> None:
        self.target = target
        self.gate_up = self.gemm_class(spec.gate, target, spec.up, spec.limit)
        self.down = self.gemm_class(spec.down, target)
        self.input_format = self.gate_up.input_format

    @classmethod
    def refusal(cls, spec: MlpSpec, target: Target) -> str | None:
        return mlp_refusal(cls.gemm_class, spec, target)

    def __call__(self, rows: Activations) -> Tensor:
        return plain(self.down(self.gate_up(rows, feeds=self.down.input_format)))
