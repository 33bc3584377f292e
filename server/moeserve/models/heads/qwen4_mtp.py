"""The multi-token-prediction head of Qwen3.8-Flash-Next."""

from typing import TYPE_CHECKING

from torch import Tensor

from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer
from moeserve.layers.linear import linear
from moeserve.layers.norm import rms_norm
from moeserve.models.heads.streams import StreamsMtpHead
from moeserve_kernels.formats.activations import plain

if TYPE_CHECKING:
    from moeserve.models.qwen4 import Qwen4


class Qwen4MtpHead(StreamsMtpHead):
    """One layer of sparse attention. The streams are normalised together, and projected one by one."""

    def __init__(self, model: "Qwen4", root: Builder, layer: DecoderLayer) -> None:
        config, build = model.config, root / "mtp"
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.output = model.head.for_single_drafts(root)
        self.fc_embedding, self.fc_hidden = (
            linear(build, build.weight(name, hidden_size, hidden_size))
            for name in ("fc_embedding", "fc_hidden")
        )
        self.token_norm = rms_norm(build / "pre_fc_norm_embedding", hidden_size, eps, offset=1)
        self.hidden_norm = rms_norm(
            build / "pre_fc_norm_hidden", config.hc_count * hidden_size, eps, offset=1
        )
        self.decoder = model.stack(build, [layer])

    def joined(self, streams: Tensor, embedded: Tensor) -> Tensor:
        token = self.fc_embedding(self.token_norm(embedded))
        normed = plain(self.hidden_norm(streams.flatten(1))).view(-1, streams.shape[2])
        return self.fc_hidden(normed).view(streams.shape) + token[:, None]
