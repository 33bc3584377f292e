"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Decoder
from moeserve.layers.residual.prenorm import PreNorm
from moeserve.layers.rope import RopeConfig
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.vision.tower import Tower, VisionSettings

# Tensor aliases for a text model that is stored inside a multimodal one.
INSIDE_MULTIMODAL = (
    (r"^(model\.)?language_model\.(?=lm_head\.)", ""),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
)


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of config.json that every family has. A family's subclass adds its own."""

    supports_partial_rope: ClassVar[bool] = False  # the family reads `partial_rotary_factor`

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig = RopeConfig()

    def __post_init__(self) -> None:
        if self.rope_parameters.partial_rotary_factor != 1 and not self.supports_partial_rope:
            raise ValueError("partial_rotary_factor must be 1")

    @property
    def prenorm(self) -> PreNorm:
        return PreNorm(self.hidden_size, self.rms_norm_eps)


class DraftHead(ABC):
    """A checkpoint's multi-token-prediction head. It declares caches of its own."""

    reads_streams: ClassVar[bool] = False  # its hidden state is the unmerged residual, and not the final norm

    @abstractmethod
    def __call__(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        """From the hidden state at each position and the *next* token's embedding, the next hidden state."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 scores for the token after that one."""

    def fill(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> None:
        """Write its caches as a call would, for a step after which nothing is drafted."""
        self(hidden, embedded, batch)


class BlockDraftHead(ABC):
    """A head that drafts a block of tokens in one pass. It declares caches of its own."""

    taps: Sequence[int]  # the model's layers whose outputs it reads
    placeholder: int  # the token that stands for one yet to be drafted

    @abstractmethod
    def fill(self, taps: Sequence[Tensor], batch: Batch) -> None:
        """Write its caches for tokens that the model has computed."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The hidden states of decodes that each hold their newest token and then placeholders."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 scores for the token after each of those."""

    @abstractmethod
    def bias(self, logits: Tensor, previous: Tensor) -> Tensor:
        """One position's logits with their bias, given the token that was sampled just before it."""

    @abstractmethod
    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """The logit of each draft's being right if all before it are. None if the head cannot say."""


class Model(ABC):
    config_class: ClassVar[type[ModelConfig]]
    page_multiple: ClassVar[int] = 1  # a page's tokens must be a multiple of this
    # Regexes that turn other spellings of a tensor's name into the one that the layers ask for.
    tensor_aliases: ClassVar[Sequence[tuple[str, str]]] = ()

    embed: Embedding
    decoder: Decoder
    head: OutputHead

    @abstractmethod
    def __init__(self, config: Any, build: Builder) -> None: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size], the same on every tensor-parallel rank."""
        return self.head(hidden)

    def build_tower(self, build: Builder, settings: VisionSettings) -> Tower | None:
        """Load the checkpoint's vision tower, if it has one and this family's is supported."""
        return None

    def build_draft_head(self, build: Builder) -> DraftHead | BlockDraftHead | None:
        """Load the checkpoint's own head, if this family's is supported."""
        return None
