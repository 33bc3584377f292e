"""From settings to a built model."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from moeserve.checkpoint.config import CheckpointConfig, read_config
from moeserve.checkpoint.dummy import DummyWeights
from moeserve.checkpoint.hub import Progress, fetch_metadata, fetch_weights
from moeserve.checkpoint.source import WeightSource
from moeserve.checkpoint.stored import StoredWeights
from moeserve.config.model import ModelSettings
from moeserve.errors import StartupError
from moeserve.layers.builder import Builder
from moeserve.layers.caches import Pool
from moeserve.models.base import DraftHead, Model, ModelConfig
from moeserve.models.deepseek_v3 import DeepseekV2, DeepseekV3
from moeserve.models.granite_moe import GraniteMoe
from moeserve.models.qwen3_moe import Qwen3Moe
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.selection import NoKernelError, Selector
from moeserve_kernels.target import Target

# By the config's model_type.
FAMILIES: dict[str, type[Model]] = {
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "granitemoe": GraniteMoe,
    "kimi_k2": DeepseekV3,
    "qwen3_moe": Qwen3Moe,
}

DEFAULT_PAGE_SIZE = 16


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    config: ModelConfig
    pools: list[Pool]
    draft_head: DraftHead | None
    page_size: int
    max_length: int


def load_model(
    settings: ModelSettings,
    selector: Selector,
    meshes: Meshes | None = None,
    *,
    page_size: int | None = None,
    fp8_cache: bool = False,
    max_drafts: int = 0,
    draft_head: bool = False,
    progress: Progress | None = None,
) -> LoadedModel:
    """Build this rank's share of the model on the selector's device."""
    folder = fetch_metadata(settings.model, settings.revision, settings.download_dir)
    checkpoint = read_config(folder, settings.hf_overrides)
    family = family_of(checkpoint)
    config = checkpoint.typed(family.config_class)
    max_length = checkpoint.context_length(settings.max_model_len)
    page_size = _page_size(page_size, family)
    with _weights(settings, checkpoint, selector.target, progress) as source:
        build = Builder(
            source,
            selector,
            meshes or Meshes(),
            page_size,
            max_length + max_drafts + 1,
            fp8_cache,
            max_drafts,
        )
        try:
            model = family(config, build)
            head = model.build_draft_head(build) if draft_head else None
        except NoKernelError as error:
            raise StartupError(str(error)) from None
    if draft_head and head is None:
        raise StartupError(
            f"This {checkpoint.model_type} model has no draft head: use the ngram method instead."
        )
    return LoadedModel(model, config, build.pools, head, page_size, max_length)


def family_of(checkpoint: CheckpointConfig) -> type[Model]:
    if checkpoint.model_type not in FAMILIES:
        raise StartupError(
            f"Models of type {checkpoint.model_type} are not supported: the types that are "
            f"are {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[checkpoint.model_type]


def _page_size(requested: int | None, family: type[Model]) -> int:
    if requested is None:
        return max(DEFAULT_PAGE_SIZE, family.page_multiple)
    if requested < 1 or requested % family.page_multiple:
        raise StartupError(
            f"--block-size must be a positive multiple of {family.page_multiple} for this model."
        )
    return requested


@contextmanager
def _weights(
    settings: ModelSettings, checkpoint: CheckpointConfig, target: Target, progress: Progress | None
) -> Iterator[WeightSource]:
    quantization = checkpoint.quantization.with_flag(settings.quantization)
    aliases = getattr(family_of(checkpoint), "tensor_aliases", ())
    if settings.load_format == "dummy":
        yield DummyWeights(quantization, target, aliases, settings.seed)
        return
    folder: Path = fetch_weights(settings.model, settings.revision, settings.download_dir, progress)
    with closing(StoredWeights(folder, quantization, target, aliases, progress)) as source:
        yield source
        source.finish()
