"""Multi-token prediction under hyper-connections."""

from abc import abstractmethod

from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.decoder import Decoder, Residual
from moeserve.layers.vocabulary import OutputHead
from moeserve.models.base import DraftHead
from moeserve_kernels.formats.activations import plain


class StreamsMtpHead(DraftHead):
    """Its hidden state is all the streams, which are merged only for the logits."""

    reads_streams = True
    decoder: Decoder
    output: OutputHead

    @abstractmethod
    def joined(self, streams: Tensor, embedded: Tensor) -> Tensor:
        """The layer's input: the streams, each with the next token added."""

    def __call__(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        return self.decoder(self.joined(hidden, embedded), batch).streams

    def fill(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> None:
        self.decoder.fill(self.joined(hidden, embedded), batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(plain(self.decoder.final(Residual(hidden), None)))
