"""Chooses between Hopper's two kernels for listed rows."""

from collections.abc import Sequence

from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import CacheFormat
from moeserve_kernels.ops.attention.mla.gluon_attend import GLUON_ATTENDER
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import MqaDecode


class HopperAttender:
    """Called as an `Attender`. wgmma is quicker once there are heads and tokens enough to fill the card."""

    def __init__(self, formats: Sequence[CacheFormat], target: Target) -> None:
        self.format, self.decode = formats[0], MqaDecode(formats, target)

    def __call__(
        self, queries: Tensor, keys: Keys, scale: float, output: Tensor, totals: Tensor, target: Target,
        sinks: Tensor | None = None, first_token: int = 0,
    ) -> None:  # fmt: skip
        tokens, heads, _ = queries.shape
        if self.decode.is_quickest(tokens, heads) and keys.cache.format == self.format and keys.width == 1:
            own = keys.of_tokens(slice(first_token, first_token + tokens))
            self.decode(queries, own, scale, [output], lses=totals, sinks=sinks)
        else:
            GLUON_ATTENDER(queries, keys, scale, output, totals, target, sinks, first_token)
