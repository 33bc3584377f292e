"""The multi-token-prediction head of DeepSeek V4's first release."""

from typing import TYPE_CHECKING

from torch import Tensor

from moeserve.layers.attention.compressed_sparse import CompressedSparseAttention
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Decoder
from moeserve.layers.linear import linear
from moeserve.layers.norm import rms_norm
from moeserve.models.heads.streams import StreamsMtpHead

if TYPE_CHECKING:
    from moeserve.models.deepseek_v4 import DeepseekV4


class DeepseekV4MtpHead(StreamsMtpHead):
    """One layer with only a window. Each stream is normalised by itself."""

    def __init__(self, model: "DeepseekV4", root: Builder) -> None:
        config, build = model.config, root / "mtp.0"
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.output = model.head.for_drafts(root)
        self.e_proj, self.h_proj = (
            linear(build, build.weight(name, hidden_size, hidden_size)) for name in ("e_proj", "h_proj")
        )
        self.enorm = rms_norm(build / "enorm", hidden_size, eps, self.e_proj.input_format)
        self.hnorm = rms_norm(build / "hnorm", hidden_size, eps, self.h_proj.input_format)
        row = model.row(config.head_dim, model.window_format, stretched=False)
        attention = CompressedSparseAttention(build / "attn", hidden_size, model.heads, row, eps, None)
        layer = model.around(build, attention, config)
        self.decoder = Decoder([layer], model.mhc.final(build), build.meshes.tensor, config.hc_mult)

    def joined(self, streams: Tensor, embedded: Tensor) -> Tensor:
        token = self.e_proj(self.enorm(embedded))
        return self.h_proj(self.hnorm(streams.flatten(0, 1))).view(streams.shape) + token[:, None]
