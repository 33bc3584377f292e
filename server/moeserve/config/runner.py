"""How a rank runs the model, and how it spends its memory."""

from typing import Annotated, Literal

from moeserve.config.section import Section, flag


class DraftSettings(Section):
    method: str = "mtp"
    num_speculative_tokens: int = 1
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4


class RunnerSettings(Section):
    device: Annotated[Literal["auto", "cuda", "cpu"], flag("`auto` takes the GPU if there is one")] = "auto"
    enforce_eager: Annotated[bool, flag("run without CUDA graphs")] = False
    deterministic: Annotated[bool, flag("make each reply independent of what shares its batch")] = False
    moe_backend: Annotated[str, flag("force one implementation of the experts")] = "auto"
    attention_backend: Annotated[str, flag("force one implementation of attention")] = "auto"
    speculative_config: Annotated[DraftSettings | None, flag("JSON that turns drafts on")] = None


class CacheSettings(Section):
    gpu_memory_utilization: Annotated[float, flag("the share of GPU memory to use", gt=0, le=1)] = 0.92
    kv_cache_memory_bytes: Annotated[int | None, flag("the cache's size, in place of that share")] = None
    num_gpu_blocks_override: Annotated[int | None, flag("the cache's size in pages")] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], flag("the type of cached keys")] = "auto"
    block_size: Annotated[int | None, flag("tokens in a cache page")] = None
