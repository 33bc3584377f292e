"""From settings to a built model."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from msgspec.structs import replace

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.config import read_config
from moeserve.checkpoint.dummy import DummyWeights
from moeserve.checkpoint.headers import are_unquantized, list_tensors
from moeserve.checkpoint.hub import Progress, fetch_metadata, fetch_weights
from moeserve.checkpoint.json_file import read_json
from moeserve.checkpoint.quantization import WHILE_LOADING, Quantization
from moeserve.checkpoint.shards import has_weights, require_weights, weight_map
from moeserve.checkpoint.source import WeightSource
from moeserve.checkpoint.stored import StoredWeights
from moeserve.config import Settings
from moeserve.config.model import ModelSettings
from moeserve.errors import StartupError, noting
from moeserve.layers.builder import Builder
from moeserve.layers.caches import Pool
from moeserve.loader.splits import check_split
from moeserve.models.base import BlockDraftHead, DraftHead, Model, ModelConfig
from moeserve.models.families import family_of
from moeserve.models.vision.tower import Tower, VisionSettings
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.selection import NoKernelError, Selector
from moeserve_kernels.core.target import Target

GPU_PAGE_SIZE = 64
CPU_PAGE_SIZE = 16


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    config: ModelConfig
    pools: list[Pool]
    draft_head: DraftHead | BlockDraftHead | None
    page_size: int
    max_length: int
    tower: Tower | None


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
    if settings.load_format != "dummy":
        folder = fetch_weights(settings.model, settings.revision, settings.download_dir, progress)
        settings = replace(settings, model=str(folder))
    loader, meshes = ModelLoader(settings, page_size, fp8_cache, max_drafts, draft_head), meshes or Meshes()
    if meshes.tensor.size > 1 and loader.quantization.rules:
        loader.check_split(meshes.tensor.size, meshes.expert.size)
    with loader.weights(selector.target, progress) as source:
        return loader.build(source, selector, meshes)


class ModelLoader:
    """A model with everything settled but its device and its share. It can be built many times."""

    def __init__(
        self,
        settings: ModelSettings,
        page_size: int | None = None,
        fp8_cache: bool = False,
        max_drafts: int = 0,
        draft_head: bool = False,
    ) -> None:
        self.folder = fetch_metadata(settings.model, settings.revision, settings.download_dir)
        self.checkpoint = read_config(self.folder, settings.hf_overrides)
        self.family = family_of(self.checkpoint.model_type)
        self._settings, self._page_size, self._fp8_cache = settings, page_size, fp8_cache
        self._max_drafts, self._draft_head = max_drafts, draft_head
        problems: list[str] = []
        with noting(problems):
            self.config = self.checkpoint.typed(self.family.config_class)
        with noting(problems):
            self.quantization = self._declared_quantization().with_flag(settings.quantization)
        with noting(problems):
            self.max_length = self.checkpoint.context_length(settings.max_model_len)
        if page_size is not None and (page_size < 1 or page_size % self.family.page_multiple):
            problems.append(f"--block-size must be a positive multiple of {self.family.page_multiple}.")
        if problems:
            raise StartupError.listing(problems)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        drafts = settings.runner.speculative_config
        return cls(
            settings.model,
            settings.cache.block_size,
            settings.cache.kv_cache_dtype != "auto",
            drafts.num_speculative_tokens if drafts else 0,
            settings.runner.needs_draft_head,
        )

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.checkpoint.values

    @cached_property
    def catalog(self) -> Catalog | None:
        """None where the config is all there is to go by."""
        if self._settings.load_format == "dummy":
            return None
        listed = list_tensors(self._settings.model, self.folder)
        return None if listed is None else Catalog(self.folder, self.family.tensor_aliases, listed)

    def _declared_quantization(self) -> Quantization:
        """A BF16 copy often keeps its quantised original's config."""
        declared, flag = self.checkpoint.quantization, (self._settings.quantization or "").lower()
        if flag not in WHILE_LOADING or declared.method == "none":
            return declared
        names = self.catalog.tensors if self.catalog else weight_map(self.folder)
        return Quantization() if are_unquantized(names) else declared

    @cached_property
    def _config_as_stored(self) -> ModelConfig:
        """An output head that was trained apart from the embedding is used, whatever the config says."""
        if not self.config.tie_word_embeddings or self.catalog is None:
            return self.config
        head, table = self.catalog.module("lm_head"), self.catalog.module("model.embed_tokens")
        own = bool(head.parts) and not (has_weights(self.folder) and head.values.equals(table.values))
        return replace(self.config, tie_word_embeddings=not own)

    @contextmanager
    def weights(self, target: Target, progress: Progress | None = None) -> Iterator[WeightSource]:
        """On leaving, every tensor must have been read or skipped."""
        if self.catalog is None:
            if self._settings.load_format != "dummy" and target.device.type != "meta":
                require_weights(self.folder)
            yield DummyWeights(
                self.quantization, target, self.family.tensor_aliases, self._settings.seed or 0
            )
            return
        with closing(StoredWeights(self.catalog, self.quantization, target, progress)) as source:
            yield source
            source.finish()

    def build(
        self, source: WeightSource, selector: Selector, meshes: Meshes, layers_on_demand: bool = False
    ) -> LoadedModel:
        usual = GPU_PAGE_SIZE if selector.target.is_gpu else CPU_PAGE_SIZE
        page_size = self._page_size or max(usual, self.family.page_multiple)
        # A head may draft ahead of a step whose own drafts already ran past the end.
        positions = self.max_length + 2 * self._max_drafts + 1
        build = Builder(
            source,
            selector,
            meshes,
            page_size,
            positions,
            self._fp8_cache,
            self._max_drafts,
            layers_on_demand=layers_on_demand,
        )
        try:
            model = self.family(self._config_as_stored, build)
            head = model.build_draft_head(build) if self._draft_head else None
            vision = None if layers_on_demand else self._vision_settings()
            tower = model.build_tower(build, vision) if vision else None
        except NoKernelError as error:
            raise StartupError(str(error)) from None
        if self._draft_head and head is None:
            raise StartupError(
                f"There is no draft head that can be used for this {self.checkpoint.model_type} checkpoint: "
                "use the ngram method instead."
            )
        return LoadedModel(model, self.config, build.pools, head, page_size, self.max_length, tower)

    def _vision_settings(self) -> VisionSettings | None:
        config = self.checkpoint.values
        if (
            not self._settings.max_images
            or "vision_config" not in config
            or config.get("language_model_only")
        ):
            return None
        processor = read_json(self.folder / "processor_config.json").get("image_processor")
        processor = processor or read_json(self.folder / "preprocessor_config.json")
        return VisionSettings(config, processor, self._settings.mm_processor_kwargs)

    def check_split(self, tensor_size: int, expert_size: int) -> None:
        """Build the first rank's share with no storage, which checks every tensor and every cut."""
        preview = Target(torch.device("meta"))

        def build(meshes: Meshes) -> None:
            with self.weights(preview) as source:
                self.build(source, Selector(preview), meshes)

        check_split(build, tensor_size, expert_size, self.config.num_attention_heads)
