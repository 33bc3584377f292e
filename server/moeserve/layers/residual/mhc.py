"""DeepSeek's manifold-constrained hyper-connections (mHC): several streams, mixed at every boundary."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderBlock, Residual, Sublayer
from moeserve.layers.side_stream import defer_beside
from moeserve_kernels.formats.activations import Activations, Fp8Format
from moeserve_kernels.ops.residual.mhc import MHC, Mhc, MhcSpec
from moeserve_kernels.ops.residual.norm import NormSpec

# In graphs of up to this many tokens, the kernels that make a mix are too short to fill the GPU.
FEW_TOKENS = 512


@dataclass(frozen=True)
class MhcConnection:
    mhc: Mhc
    final: bool = False  # no sublayer follows, so it makes no mix

    def __call__(self, residual: Residual, output: Tensor | None) -> Activations:
        """Only the next connection needs the mix, so a graph makes it beside the sublayer."""
        streams = residual.streams
        if residual.mix is None:  # a lagging model's first sublayer reads stream 0
            tokens, count, _ = streams.shape
            residual.mix = streams.new_zeros(tokens, 2 + count, count, dtype=torch.float32)
            residual.mix[:, 0, 0].fill_(1)
        normed, make_mix = self.mhc.read(streams, output, residual.mix)
        if self.final:
            return normed
        if streams.is_cuda and len(streams) <= FEW_TOKENS and torch.cuda.is_current_stream_capturing():
            finish = defer_beside(make_mix, streams.device, "mhc")

            def join() -> None:
                residual.mix, residual.join = finish(), lambda: None

            residual.join = join
        else:
            residual.mix = make_mix()
        return normed

    def add(self, residual: Residual, output: Tensor) -> None:
        assert residual.mix is not None
        self.mhc.add(residual.streams, output, residual.mix)


@dataclass(frozen=True)
class MhcRule:
    streams: int
    hidden_size: int
    norm_eps: float
    eps: float
    sinkhorn_rounds: int
    lagging: bool  # a sublayer reads the streams by the mix that was made for the one before

    def block(self, build: Builder, name: str, sublayer: Sublayer) -> DecoderBlock:
        """The three kinds of logit have one scale each."""
        n = self.streams
        weight = build.tensor(f"hc_{name}_fn", (2 + n) * n, n * self.hidden_size)
        scale, bias = build.tensor(f"hc_{name}_scale", 3), build.tensor(f"hc_{name}_base", len(weight))
        scales = torch.cat([part.expand(size) for part, size in zip(scale, (n, n, n * n), strict=True)])
        mhc = self._kernel(build / f"{name}_norm", weight, scales, bias, sublayer.input_format)
        return DecoderBlock(MhcConnection(mhc), sublayer)

    def final(self, build: Builder) -> MhcConnection:
        """The last connection only reads the streams, so under `lagging` it has no weights."""
        n = self.streams
        if self.lagging:
            weight = torch.zeros(0, n * self.hidden_size, device=build.target.device)
            scale = bias = weight[:, 0]
        else:
            weight = build.tensor("hc_head_fn", n, n * self.hidden_size)
            scale, bias = build.tensor("hc_head_scale", 1).expand(n), build.tensor("hc_head_base", n)
        return MhcConnection(self._kernel(build / "norm", weight, scale, bias, None), final=True)

    def _kernel(
        self, norm: Builder, weight: Tensor, scale: Tensor, bias: Tensor, feeds: Fp8Format | None
    ) -> Mhc:
        short = (2 + self.streams) * self.streams - len(weight)
        padded = pad(weight, (0, 0, 0, short)), pad(scale, (0, short)), pad(bias, (0, short))
        gains = NormSpec(norm.tensor("weight", self.hidden_size), self.norm_eps, feeds)
        spec = MhcSpec(self.streams, *padded, gains, self.eps, self.sinkhorn_rounds, self.lagging)
        return norm.kernel(MHC, spec)
